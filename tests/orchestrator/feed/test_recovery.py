import json
import subprocess
import sys
from collections import Counter
from itertools import islice

import pytest

import rollmill
from rollmill import Feed, InputError
from rollmill.feed.engine.spool import Spool
from rollmill.store.folder import open_folder
from tests.support.counter import wait_until
from tests.support.token_server import sweep_for

OPTIONS = {"group_size": 2, "drop_flat": False}

CONSUMER = """
import json, sys, time, rollmill
with rollmill.Feed(json.loads(sys.argv[1]), out=sys.argv[2], group_size=2, drop_flat=False) as feed:
    feed.set_policy(3)
    taken, borrowed = [next(feed).task_id for _ in range(3)], feed.borrow()
    while feed.stats.live_trials:
        time.sleep(0.01)
    print(json.dumps([taken, borrowed.group_id, feed.stats.ready, feed.state_dict()]), flush=True)
    time.sleep(100)
"""

TRAINER = """
import contextlib, json, sys, threading, psutil, ray, rollmill
from rollmill.cluster.connect import _embed
cluster = contextlib.ExitStack()
cluster.enter_context(_embed(threading.Event()))  # a private cluster, which stands for the trainer's own

@ray.remote(num_cpus=ray.cluster_resources()["CPU"])
class Learner:
    def step(self):
        return "stepped"

learner = Learner.remote()
ray.get(learner.step.remote())
with rollmill.Feed(json.loads(sys.argv[1]), out=sys.argv[2], group_size=4, drop_flat=False) as feed:
    groups = [next(feed) for _ in range(4)]
    workers = [p for p in psutil.Process().children(True) if "RayWorker" in " ".join(p.cmdline())]
    while not feed.stats.live_trials:
        groups.append(next(feed))
    workers[0].kill()
    feed.set_policy(1)
    while not {group.group_id for group in groups} >= set(range(0, 80, 4)) or not groups[-1].policy_version:
        groups.append(next(feed))
    assert not feed.stats.dropped
print(json.dumps([[len(g.trials) for g in groups], groups[-1].policy_version, ray.get(learner.step.remote())]))
cluster.close()
"""


def all_rows(out):
    rows = rollmill.open(out).trials.to_table(columns=["trial_id", "group_id", "dropped"]).to_pylist()
    assert len({row["trial_id"] for row in rows}) == len(rows)
    return rows


def test_a_killed_consumer_loses_no_undelivered_group(server, tmp_path):
    sweep = sweep_for(server, tasks=40, concurrency=8)
    process = subprocess.Popen([sys.executable, "-c", CONSUMER, json.dumps(sweep), tmp_path], stdout=subprocess.PIPE)
    try:
        taken, borrowed, ready, state = json.loads(process.stdout.readline())
        saved = tmp_path / "feed/position.json"
        wait_until(lambda: saved.exists() and json.loads(saved.read_bytes()) == state)
        wait_until(lambda: borrowed in (ids := spooled(tmp_path)) and len(ids) > ready)
    finally:
        process.kill()
        process.communicate()
    server.hold = lambda body: True
    with Feed(sweep, out=tmp_path, **OPTIONS) as feed:
        again = list(islice(feed, ready + 1))
        assert borrowed in [group.group_id for group in again]
        assert all((len(group.trials), group.policy_version) == (2, 3) for group in again)
        server.hold = lambda body: False
        tasks = [*taken, *(group.task_id for group in [*again, *islice(feed, 10)])]
    assert len(set(tasks)) == len(tasks)
    assert set(Counter(row["group_id"] for row in all_rows(tmp_path) if not row["dropped"]).values()) == {2}


def spooled(out):
    try:
        return {group.id for group in Spool(open_folder(out)).read()[1]}
    except FileNotFoundError:
        return set()


@pytest.mark.parametrize("same_directory", [True, False])
def test_a_saved_position_is_restored_and_later_samples_are_not_delivered(server, tmp_path, same_directory):
    sweep = sweep_for(server, tasks=12, concurrency=2)
    with Feed(sweep, out=tmp_path / "a", **OPTIONS) as feed:
        feed.set_policy(5)
        before = list(islice(feed, 4))
        state = json.loads(json.dumps(feed.state_dict()))
        feed.set_policy(6)
        lost = list(islice(feed, 5))
        wait_until(lambda: feed.stats.ready)
    out = tmp_path / ("a" if same_directory else "b")
    with Feed(sweep, out=out, state=state, **OPTIONS) as feed:
        after = list(islice(feed, 8))
    assert [group.task_id for group in after[:5]] == [group.task_id for group in lost]
    assert len({group.task_id for group in before + after}) == 12
    assert {group.policy_version for group in after} == {5}
    assert ("rewound" in {row["dropped"] for row in all_rows(out)}) == same_directory
    with pytest.raises(InputError, match="another seed"), Feed(sweep | {"seed": 1}, out=tmp_path / "c", state=state):
        pass


def test_a_damaged_spool_costs_only_a_rerun(server, tmp_path):
    sweep = sweep_for(server, concurrency=2)
    with Feed(sweep, out=tmp_path, **OPTIONS) as feed:
        first = next(feed)
        wait_until(lambda: feed.stats.ready)
    (damaged,) = (tmp_path / "feed").glob("groups-*")
    damaged.write_bytes(damaged.read_bytes()[:-5])
    with Feed(sweep, out=tmp_path, **OPTIONS) as feed:
        assert len({first.task_id, *(group.task_id for group in islice(feed, 5))}) == 6


def test_in_a_trainers_full_cluster_a_killed_worker_costs_no_group_and_the_cluster_lives_on(server, tmp_path):
    server.latency = lambda body: 0.2
    sweep = sweep_for(server, run={"workers": 2, "concurrency": 16})
    command = [sys.executable, "-c", TRAINER, json.dumps(sweep), tmp_path]
    done = subprocess.run(command, stdout=subprocess.PIPE, timeout=280, check=True)
    sizes, version, learner = json.loads(done.stdout.splitlines()[-1])
    assert (set(sizes), version, learner) == ({4}, 1, "stepped")
    assert sum(not row["dropped"] for row in all_rows(tmp_path)) == sum(sizes)

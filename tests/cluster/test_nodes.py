"""Real Ray nodes that share no network stack and cannot see the driver's files."""

import gzip
import json
import mmap
import os
import re
import secrets
import shutil
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import rollmill_workers
from rollmill.results import Run
from rollmill.simulator import Behaviour, serve
from rollmill_tasks.loader import SuiteRef
from rollmill_workers.settings import Limits
from tests.cluster.lab import HUB, from_afar
from tests.support.counter import STEPS, outcomes, wait_until, write_sweep

pytestmark = [pytest.mark.timeout(1200), pytest.mark.xdist_group("nodes")]
CALLS_PER_S = 20  # slow enough that the run outlasts the two minutes of changes to its nodes
WORKERS_PACKAGE = Path(rollmill_workers.__file__).parent


def progress(out):
    with suppress(FileNotFoundError):
        return json.loads((out / "progress.json").read_bytes())
    return {"workers": 0, "live": 0, "calls": 0}


def stats_of(url):
    with urllib.request.urlopen(f"{url}/stats") as answer:
        return json.load(answer)


def files_with(folder, marker):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return [path for path in paths if marker.encode() in path.read_bytes()]


def in_memory(process, marker):
    with open(f"/proc/{process.pid}/mem", "rb", buffering=0) as memory:
        for region in process.memory_maps(grouped=False):
            if "w" in region.perms and region.rss:
                start, end = (int(edge, 16) for edge in region.addr.split("-"))
                for at in range(start, end, 1 << 24):
                    with suppress(OSError):
                        if marker.encode() in os.pread(memory.fileno(), min(end - at, (1 << 24) + mmap.PAGESIZE), at):
                            return True
    return False


@pytest.mark.xdist_group("replay")  # it takes as long as all the others together
async def test_the_airline_replay_gives_the_published_row_while_nodes_come_and_go(benchmark_data, lab):
    replay, out = benchmark_data("tau-bench") / "airline_gpt4o_replay.jsonl.gz", lab.project / "run"
    head, (doomed, flaky, _) = lab.start_head(), lab.start_nodes(3)
    behaviour = Behaviour(replay=replay, latency=0.05, limits=Limits(rpm=CALLS_PER_S * 60), limit_headers=False)
    async with serve([SuiteRef("tau-bench", {"domain": "airline"})], behaviour) as url:
        # A real endpoint has a machine of its own. Here, a node that starts would stall it, and so bunch its calls.
        [endpoint] = (child for child in psutil.Process().children() if "rollmill.simulator.child" in child.cmdline())
        with suppress(psutil.AccessDenied):
            endpoint.nice(-15)
        sweep = {
            "suites": [{"use": "tau-bench", "domain": "airline"}],
            "repeats": 4,
            "endpoints": {"replay": {"base_url": from_afar(url), "limits": {"rpm": CALLS_PER_S * 60}}},
            "agent": {"model": "gpt-4o"},
            "run": {"concurrency": 48},
        }
        (lab.project / "sweep.json").write_text(json.dumps(sweep))
        arguments = "rollmill", "run", "sweep.json", "--out", out, "--address", lab.address
        with (lab.project / "log").open("w") as log:
            driver = head.start(*arguments, stderr=log, env={"ROLLMILL_DATA": os.environ["ROLLMILL_DATA"]})

        def until(condition):
            wait_until(lambda: condition() or driver.poll() is not None, 240)
            assert driver.poll() is None, (lab.project / "log").read_text()

        def given_up(machine):
            """By Ray and by the driver. The count of workers cannot tell: it is also low while a new one starts."""
            said = (lab.project / "log").read_text()
            dead = re.search(rf"node id: (\w{{12}})\w* and address: {re.escape(machine.ip)} .* marked dead", said)
            return dead and re.search(rf"lost a node.* node={dead[1]}", said)

        until(lambda: progress(out)["workers"] == 3 and progress(out)["calls"] > 100)
        assert [len(machine.workers()) for machine in lab.machines] == [0, 1, 1, 1]
        doomed.kill()
        [late] = lab.start_nodes(1)
        until(lambda: given_up(doomed))
        noticed_at = time.time()  # an older progress file may still count the dead worker, and not yet the new one
        until(lambda: late.workers() and (now := progress(out))["updated_at"] > noticed_at and now["workers"] == 3)
        cut_at = stats_of(url)["per_second"][-1]["second"]
        with flaky.cut_off():  # too briefly for Ray to notice
            time.sleep(5)
            back_at = stats_of(url)["per_second"][-1]["second"]
        time.sleep(5)
        with flaky.cut_off(reaching=[HUB]):  # until it is given up, though it can still call the model
            until(lambda: given_up(flaky) and progress(out)["workers"] == 2)
        wait_until(lambda: not flaky.workers(), 120)  # Ray ends a node that it has declared dead, once that is back
        lab.join([flaky])
        until(lambda: flaky.workers() and progress(out)["workers"] == 3)
        table = driver.communicate(timeout=600)[0]
        stats = stats_of(url)

    # Requests that were sent on time into the cut link wait in TCP's buffers. Its retries back off, so they arrive
    # up to the cut's length after its end. A window that they can reach is counted from the start of the cut.
    settled_at = 2 * back_at - cut_at + 1
    calls = {second["second"]: second["calls"] for second in stats.pop("per_second")}
    windows = [range(cut_at if cut_at < start <= settled_at else start, start + 10) for start in calls]
    excess = max(sum(calls.get(second, 0) for second in window) - len(window) * CALLS_PER_S for window in windows)
    print((lab.project / "log").read_text(), table, list(calls.values()), stats, f"at most {excess} calls too many")
    assert driver.returncode == 0
    recorded = [json.loads(line) for line in gzip.decompress(replay.read_bytes()).splitlines()]
    rows = Run(out).trials.to_table(columns=["task_id", "repeat", "reward", "steps"]).to_pylist()
    assert len(rows) == 200
    assert {(row["task_id"], row["repeat"]): (row["reward"], row["steps"]) for row in rows} == {
        (str(each["task_index"]), each["trial"]): (each["recorded_reward"], each["steps"]) for each in recorded
    }
    assert re.search(r"0\.420\D.*0\.273\D.*0\.220\D.*0\.200", table) and "raylet" not in table
    # No single second is checked: one request that is a few milliseconds late overfills the next, and is refused.
    assert stats["refused"] <= stats["calls"] / 100 and excess <= CALLS_PER_S / 2


def test_a_users_files_and_key_reach_the_nodes_and_a_lost_head_loses_nothing(lab, model):
    key, out, folder = f"sk-{secrets.token_hex(16)}", lab.project / "run", lab.project / "suite"
    tool = "import helpers.prices; return helpers.prices.read()"
    endpoint = {"base_url": from_afar(model.url), "api_key_env": "MARKER_KEY", "limits": {"rpm": 60_000}}
    sweep = write_sweep(folder, model, tasks=40, tool=tool, endpoint=endpoint, run={"workers": None, "concurrency": 20})
    (folder / "helpers").mkdir()
    (folder / "helpers/prices.py").write_text(
        "from pathlib import Path\ndef read(): return Path(__file__).with_name('prices.csv').read_text()"
    )
    (folder / "helpers/prices.csv").write_text("tea,3")
    for name in (".env", "keys.yaml"):
        (folder / name).write_text(f"MARKER_KEY={key}")
    head, nodes = lab.start_head(), lab.start_nodes(2)
    model.hold = lambda task, turn: int(task[1:]) >= 20 and turn == 2
    driver = head.start("rollmill", "run", sweep, "--out", out, "--address", lab.address, env={"MARKER_KEY": key})
    wait_until(lambda: model.held == 20 or driver.poll() is not None, 240)
    assert driver.poll() is None, driver.communicate()
    time.sleep(2)  # for the journal

    assert all(in_memory(psutil.Process(pid), key) for node in nodes for pid in node.workers())
    ray = [psutil.Process(pid) for machine in lab.machines for pid in machine.pids()]
    daemons = [process for process in ray if process.name() in ("gcs_server", "raylet")]
    assert len(daemons) == 4 and not any(in_memory(process, key) for process in daemons)

    head.kill(sparing=[driver.pid])
    lost_at = time.monotonic()
    said = driver.communicate(timeout=120)[1]
    print(said, f"stopped {time.monotonic() - lost_at:.0f} s after the head")
    assert driver.returncode == 3 and "head no longer answers" in said and "rollmill resume" in said
    assert "Traceback" not in said

    for node in nodes:
        node.kill()
    model.hold = lambda task, turn: False
    head, _ = lab.start_head(), lab.start_nodes(1)
    resumed = head.run("rollmill", "resume", out, "--address", lab.address, env={"MARKER_KEY": key})
    assert resumed.returncode == 0, resumed.stderr
    rows = outcomes(out)
    assert len(rows) == 40 and all("tea,3" in row["messages"] for row in rows)
    assert model.total == 40 * STEPS + 20  # only the calls that were in flight were made twice
    assert not files_with(lab.root / "disks", key) and not files_with(out, key)


def test_a_node_with_other_code_or_none_is_named(lab, model):
    sweep = write_sweep(lab.project, model, endpoint={"base_url": from_afar(model.url)}, run={"workers": None})
    head = lab.start_head()
    arguments = "rollmill", "run", sweep, "--address", lab.address

    other = shutil.copytree(WORKERS_PACKAGE, lab.root / "other" / WORKERS_PACKAGE.name)
    with (other / "__init__.py").open("a") as file:
        file.write("# another build\n")
    [node] = lab.start_nodes(1, env={"PYTHONPATH": str(other.parent)})
    result = head.run(*arguments)
    print(result.stderr)
    assert result.returncode == 2 and f"node {node.ip} has rollmill" in result.stderr and "same build" in result.stderr

    node.kill()
    [node] = lab.start_nodes(1, hidden=[WORKERS_PACKAGE])
    result = head.run(*arguments)
    print(result.stderr)
    assert result.returncode == 2 and f"node {node.ip} lacks a package" in result.stderr
    assert "Traceback" not in result.stderr

    outsider = lab.machine().run(shutil.which("unshare"), "--pid", "--fork", "--mount-proc", *arguments)
    print(outsider.stderr)
    assert outsider.returncode == 2 and "ray job submit" in outsider.stderr

    stranger = head.run(*arguments, env={"RAY_AUTH_TOKEN": "wrong"})
    print(stranger.stderr)
    assert stranger.returncode == 2 and "token" in stranger.stderr

    simulated = head.run(*arguments, "--simulate")
    print(simulated.stderr)
    assert simulated.returncode == 0 and "all workers stay here" in simulated.stderr

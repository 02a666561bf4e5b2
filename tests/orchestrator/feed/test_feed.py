import asyncio
import json
import time
from collections import Counter
from itertools import islice

import pytest

import rollmill
from rollmill import Feed, FeedError, InputError, NoSignalError, Sample, Suite, Task, TokenPolicy, call
from tests.support.chat_formats import Tagged
from tests.support.counter import until, wait_until
from tests.support.sweeps import write_sweep
from tests.support.token_server import END, logprob, sweep_for, task_of, turn_of


def rows_of(out):
    return rollmill.open(out).trials.to_table().to_pylist()


async def take(feed, count):
    return [await anext(feed) for _ in range(count)]


async def test_groups_are_whole_exact_and_stored_and_give_a_learning_curve(server, tmp_path):
    groups = []
    async with Feed(sweep_for(server), out=tmp_path, group_size=4, max_staleness=2) as feed:
        for step in range(1, 6):
            groups += await take(feed, 3)
            assert all(step - 1 - group.policy_version <= 2 for group in groups[-3:])
            await feed.set_policy(version=step)
    for group in groups:
        assert len(group.trials) == 4
        mean = sum(trial.reward for trial in group.trials) / 4
        assert 0 < mean < 1
        for trial in group.trials:
            assert trial.advantage == trial.reward - mean
            call = [*json.dumps({"n": int(trial.reward)}).encode(), END]
            parts = [([*group.task_id.encode(), END], 0), (call, 1), ([*b"ok", END], 0), ([*b"Done.", END], 1)]
            (sequence,) = trial.sequences
            assert sequence.token_ids == [token for ids, _ in parts for token in ids]
            assert sequence.loss_mask == [mask for ids, mask in parts for _ in ids]
            assert sequence.logprobs == [logprob(token) * mask for ids, mask in parts for token in ids]
    assert len({body["seed"] for body in server.requests}) == len(server.requests)
    assert {body["temperature"] for body in server.requests} == {1}

    rows = rows_of(tmp_path)
    assert len({row["trial_id"] for row in rows}) == len(rows)
    delivered = {row["trial_id"]: rollmill.read_sequences(row["tokens"]) for row in rows if not row["dropped"]}
    assert delivered == {trial.trial_id: trial.sequences for group in groups for trial in group.trials}
    assert Counter(dict({(row["group_id"], row["dropped"]) for row in rows if row["dropped"]}).values()) == (
        feed.stats.dropped
    )
    assert "policy_version" in str(rollmill.open(tmp_path).report(by="policy_version"))


def test_tasks_cycle_in_a_seeded_order_through_the_blocking_iterator(server, tmp_path):
    def order(seed, name):
        sweep = sweep_for(server, concurrency=1, seed=seed)
        return [g.task_id for g in islice(Feed(sweep, out=tmp_path / name, group_size=1, drop_flat=False), 12)]

    first = order(0, "a")
    assert sorted(first[:6]) == sorted(first[6:]) == [f"t{n}" for n in range(6)]
    assert first[:6] != first[6:]
    assert first == order(0, "b") != order(1, "c")


def test_a_group_starts_together_and_an_idle_trainer_stops_the_work(server, tmp_path):
    server.hold = lambda body: True
    with Feed(sweep_for(server, concurrency=10), out=tmp_path, group_size=4, drop_flat=False, max_ready=3) as feed:
        assert feed._feed._poll(acknowledge=True) is None
        wait_until(lambda: server.held == 8)
        assert (feed.stats.live_trials, sorted(server.tasks_started.values())) == (8, [4, 4])
        server.hold = lambda body: False
        wait_until(lambda: not feed.stats.live_trials)
        # The last group starts beside at most two that wait, and six that each have one trial left.
        assert 3 <= feed.stats.ready <= 2 + 6 + 1
        before = len(server.requests)
        assert len(list(islice(feed, 8))) == 8
        wait_until(lambda: len(server.requests) > before)


async def test_errors_are_retried_and_never_scored(server, tmp_path):
    server.choose = lambda body: 1
    tries = Counter()

    def fail(body, chunk):
        tries[body["seed"]] += 1
        return 500 if task_of(body) == "t0" or (body["seed"] % 7 == 0 and tries[body["seed"]] == 1) else None

    server.alter = fail
    async with Feed(sweep_for(server), out=tmp_path, group_size=2, drop_flat=False) as feed:
        groups = await take(feed, 15)
        with pytest.raises(FeedError, match=r"failed 4 times.*out of order"):
            await feed.rollout(["t1", "t0"], 2)
    assert all([trial.reward for trial in group.trials] == [1, 1] for group in groups)
    assert feed.stats.retried_trials > 6 and feed.stats.dropped["error"]
    assert {row["reward"] for row in rows_of(tmp_path)} == {1}
    assert rollmill.open(tmp_path).errors.count_rows() >= feed.stats.retried_trials


@pytest.mark.parametrize(("choice", "reason"), [(0, "all_fail"), (1, "all_pass")])
async def test_a_task_set_without_signal_ends_with_a_message(server, tmp_path, choice, reason):
    server.choose = lambda body: choice
    async with Feed(sweep_for(server, concurrency=4), out=tmp_path, group_size=2, patience=5) as feed:
        with pytest.raises(NoSignalError, match=f"groups in a row gave no signal .*{reason}"):
            await anext(feed)
    assert set(feed.stats.dropped) == {reason} == {row["dropped"] for row in rows_of(tmp_path)}
    assert feed.stats.drop_rate == 1


async def test_a_bad_turn_is_masked_and_counted_and_a_rewritten_prompt_forks(server, tmp_path):
    def alter(body, chunk):
        if task_of(body) == "t0" and turn_of(body) == 0:
            chunk["choices"][0]["logprobs"]["content"][0]["logprob"] = -9999
        if task_of(body) == "t1" and turn_of(body) == 1:
            del chunk["prompt_token_ids"][4]

    server.alter = alter
    async with Feed(sweep_for(server), out=tmp_path) as feed:
        masked, forked = [group.trials[0] for group in await feed.rollout(["t0", "t1"], 1)]
    assert [turn.untrainable for turn in masked.turns] == ["a logprob is not finite", None]
    assert sum(masked.sequences[0].loss_mask) == len("Done.") + 1
    assert [sum(sequence.loss_mask) for sequence in forked.sequences] == [9, 6]
    assert (feed.stats.untrainable_turns.total(), feed.stats.forked_trials) == (1, 1)


async def test_a_server_without_ids_is_refused_at_the_start(server, tmp_path):
    server.alter = lambda body, chunk: chunk.pop("prompt_token_ids")
    with pytest.raises(InputError, match=r"gave no token ids.*server: vllm"):
        async with Feed(sweep_for(server), out=tmp_path / "run"):
            pass
    assert not server.requests and not (tmp_path / "run").exists()


async def test_rollouts_come_back_in_order_and_unfiltered(server, tmp_path):
    server.choose = lambda body: 0
    server.latency = lambda body: 0.05 * (task_of(body) == "t3")
    async with Feed(sweep_for(server, concurrency=4), out=tmp_path) as feed:
        first, second = await asyncio.gather(feed.rollout(["t3", "t1", "t3"], 3), feed.rollout(["t0"], 9))
        assert await feed.rollout([], 2) == []
        with pytest.raises(InputError, match="no task 't9'"):
            await feed.rollout(["t0", "t9"], 1)
    assert [(g.task_id, len(g.trials)) for g in first + second] == [("t3", 3), ("t1", 3), ("t3", 3), ("t0", 9)]
    assert len({row["trial_id"] for row in rows_of(tmp_path)}) == len(server.requests) / 2 == 18


async def test_a_pause_holds_requests_and_an_aborted_turn_is_retaken_under_the_new_policy(server, updated, tmp_path):
    server.hold = lambda body: turn_of(body) == 1
    server.alter = lambda body, chunk: (turn_of(body) and chunk["choices"][0].update(finish_reason="abort")) or None
    async with Feed(sweep_for(server), out=tmp_path) as feed:
        rollout = asyncio.create_task(feed.rollout(["t0"], 3))
        await until(lambda: server.held == 3)
        async with feed.paused():
            server.hold = lambda body: False
            await feed.set_policy(version=7, model="step-7", base_url=updated.url)
            await asyncio.sleep(0.3)
            assert (len(server.requests), len(updated.requests)) == (6, 0)
        (group,) = await rollout
    assert [body["model"] for body in updated.requests] == ["step-7"] * 3
    assert [[turn.policy_version for turn in trial.turns] for trial in group.trials] == [[0, 7]] * 3
    assert (group.policy_version, feed.stats.retried_trials) == (0, 0)


async def test_stale_groups_are_dropped_whether_ready_or_under_way(server, tmp_path):
    server.hold = lambda body: task_of(body) == "t0" and turn_of(body) == 1
    async with Feed(sweep_for(server), out=tmp_path, group_size=2, drop_flat=False, max_staleness=1) as feed:
        await take(feed, 6)
        await until(lambda: feed.stats.ready and server.held)
        await feed.set_policy(version=2)
        server.hold = lambda body: False
        assert {group.policy_version for group in await take(feed, 12)} == {2}
    stale = [row for row in rows_of(tmp_path) if row["dropped"] == "stale"]
    assert {row["policy_version"] for row in stale} >= {0} and len({row["task_id"] for row in stale}) > 1


def test_admission_starts_no_more_than_the_trainer_can_use(server, tmp_path):
    options = {"group_size": 2, "drop_flat": False, "max_staleness": 0, "batch_size": 2}
    with Feed(sweep_for(server, concurrency=100), out=tmp_path, **options) as feed:
        for step in range(4):
            assert [group.policy_version for group in islice(feed, 2)] == [step] * 2
            feed.pause()
            assert len(server.requests) == (step + 1) * 8
            feed.set_policy()
            feed.resume()
        assert len(list(islice(feed, 7))) == 7  # a larger batch than it announced
        assert not feed.stats.dropped


async def test_trials_go_on_while_the_trainer_blocks_its_loop_and_a_timeout_loses_nothing(server, tmp_path):
    async with Feed(sweep_for(server), out=tmp_path, group_size=2, drop_flat=False) as feed:
        got = 0
        for attempt in range(60):
            try:
                await asyncio.wait_for(anext(feed), attempt / 5000 + 1e-5)
                got += 1
            except TimeoutError:
                time.sleep(0.001)
        wait_until(lambda: feed.stats.ready >= 8)
        assert feed.stats.delivered == got


@pytest.mark.parametrize(
    ("sweep", "options", "message"),
    [
        ({"agent": {"model": "m", "temperature": 0}}, {}, "temperature.*above 0"),
        ({"matrix": {"agent.temperature": [1, 0]}}, {}, "temperature.*above 0"),
        ({"matrix": {"agent.model": ["one", "other"]}}, {}, "one policy"),
        ({"training": "evaluation_only"}, {"allow_test_split": True}, "evaluation only"),
        ({"training": "test_split"}, {}, "allow_test_split=True"),
        ({}, {"group_size": 0}, "group_size"),
        ({}, {"group_size": 1}, "drop_flat"),
        ({}, {"max_staleness": -1}, "max_staleness"),
        ({}, {"state": {"next": 3}}, "state_dict"),
    ],
)
def test_bad_input_is_refused(server, tmp_path, sweep, options, message):
    with pytest.raises(InputError, match=message):
        next(iter(Feed(sweep_for(server, **sweep), out=tmp_path, **options)))


def test_a_suites_default_of_zero_gives_way_and_the_simulated_model_feeds(tmp_path):
    sweep = write_sweep(tmp_path, "run: {workers: 0, concurrency: 8}")
    with Feed(sweep, out=tmp_path / "run", group_size=4, simulate=True) as feed:
        assert all(len(trial.sequences) == 1 for trial in next(feed).trials)
    assert all(row["simulated"] for row in rows_of(tmp_path / "run"))
    assert rollmill.open(tmp_path / "run").manifest.cells[0].settings["agent.temperature"] == 1


async def test_an_exhausted_budget_ends_the_feed_with_its_reason(server, tmp_path):
    models = {"m": {"price": {"input": 1000, "output": 1000}}}
    sweep = sweep_for(server, models=models, agent={"model": "m", "max_tokens": 20})
    async with Feed(sweep, out=tmp_path, group_size=2, overrides={"run.budget_usd": 2}) as feed:
        with pytest.raises(FeedError, match="budget"):
            await take(feed, 1000)
    assert 0 < sum(row["cost_usd"] for row in rows_of(tmp_path)) <= 2


async def test_feeds_can_share_a_suite(server, tmp_path):
    async def sample(feed):
        async with feed:
            return await feed.rollout(["t499"], 1)

    feeds = [Feed(sweep_for(server, tasks=500), out=tmp_path / name) for name in "abc"]
    assert len({groups[0].trials[0].trial_id for groups in await asyncio.gather(*map(sample, feeds))}) == 1


async def test_feeds_that_share_a_task_may_run_its_solution_at_once(tmp_path):
    entered = set()

    async def pick(db, n: int) -> str:
        """Pick a number."""
        entered.add(asyncio.get_running_loop())
        while len(entered) < 2:
            await asyncio.sleep(0.01)
        db["picks"]["last"] = {"n": n}
        return "ok"

    async def sample(name):
        policy = TokenPolicy(lambda request: Sample([257], [-1.0]), Tagged())
        async with Feed({"suites": [{"use": shared}]}, out=tmp_path / name, policy=policy) as feed:
            return (await feed.rollout(["t"], 1))[0].trials[0].reward

    shared = Suite("shared", state={"picks": {}}, tools=[pick], tasks=[Task("t", "?", solution=[call("pick", n=1)])])
    assert await asyncio.gather(sample("a"), sample("b")) == [0, 0]

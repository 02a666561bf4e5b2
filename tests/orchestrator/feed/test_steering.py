"""Weights, samplers and `score`."""

import asyncio
import json
import math
import random
import threading
from collections import Counter
from itertools import count, cycle, islice
from types import SimpleNamespace

import msgspec
import pytest

import rollmill
from rollmill import Feed, FeedError, InputError, SignalSampler, Suite, Task, check
from rollmill.feed.engine.order import Order, fits
from rollmill.feed.engine.records import Position
from tests.support.counter import until, wait_until
from tests.support.token_server import pick, suites_of, sweep_for, task_of

NOWHERE = SimpleNamespace(url="http://127.0.0.1:1/v1")
PAIRS = {"group_size": 2, "drop_flat": False}
TEST = {"training": "test_split"}


class InTurn:
    def __init__(self, *names):
        self.names, self.asked, self.seen = names, 0, []

    def next(self):
        self.asked += 1
        return self.names[(self.asked - 1) % len(self.names)]

    def observe(self, group):
        self.seen.append([trial.reward for trial in group.trials])

    def state_dict(self):
        return {"asked": self.asked}

    def load_state_dict(self, state):
        self.asked = state["asked"]


def fail(error):
    raise error


def order_of(suites, sampler=None, saved=None, **options):
    feed = Feed(sweep_for(NOWHERE, suites=suites_of(**suites)), **options)
    return Order(feed.plan, feed._mix, sampler, saved or Position(""), fail)


def visits(order, number):
    taken = [order.take() for _ in range(number)]
    for position, _, _ in taken:
        order.close(position)
    return [(order.mix._plan.job.cells[cell].suite, task_id) for _, cell, task_id in taken]


@pytest.mark.parametrize(
    ("suites", "allow", "expected"),
    [
        ({"a": {"size": 9}, "b": {"size": 3}}, False, {"a": 9, "b": 3}),
        ({"a": {"size": 9}, "b": {"size": 3}, "c": {"weight": 0}}, False, {"a": 9, "b": 3}),
        ({"a": {"size": 9}, "b": {"size": 3, "weight": 3}}, False, {"a": 3, "b": 9}),
        ({"a": {"weight": 1e308}, "b": {"weight": 1e308}}, False, {"a": 6, "b": 6}),
        ({"a": {}, "b": TEST, "c": {"training": "evaluation_only"}}, False, {"a": 12}),
        ({"a": {}, "b": TEST}, True, {"a": 12}),
        ({"a": {}, "b": TEST | {"weight": 2}}, True, {"a": 4, "b": 8}),
        ({"a": TEST | {"weight": 1}, "b": TEST}, True, {"a": 12}),
        ({"a": TEST, "b": TEST}, True, {"a": 6, "b": 6}),
        ({"a": {}, "b": TEST | {"weight": 1}}, False, "allow_test_split"),
        ({"a": {}, "b": {"training": "evaluation_only", "weight": 1}}, True, "evaluation only"),
        ({"a": {"weight": 0}, "b": TEST}, True, "nothing to train on"),
        ({"a": {"weight": -1}}, False, "weight"),
    ],
)
@pytest.mark.parametrize("sampler", [None, SignalSampler()])
def test_weights_give_exact_shares_and_test_tasks_are_held_out(suites, allow, expected, sampler):
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            order_of(suites, sampler, allow_test_split=allow)
    else:
        assert Counter(suite for suite, _ in visits(order_of(suites, sampler, allow_test_split=allow), 12)) == expected


def test_a_test_split_on_an_axis_is_held_out():
    arms = {"a": {"suite.training": "allowed"}, "b": {"suite.training": "test_split", "suite.size": 2}}
    sweep = sweep_for(NOWHERE, arms=arms)
    assert Feed(sweep, allow_test_split=True)._mix.trained == [0]


@pytest.mark.parametrize("held", [{"weight": 0, "limit": 2}, TEST | {"size": 2}])
@pytest.mark.parametrize("weight", [None, 1])
def test_a_task_that_a_held_out_suite_lists_is_left_out_of_the_others(held, weight):
    suites, rest = {"a": {"weight": weight}, "b": held | {"own_name": "a"}}, {("a", f"t{n}") for n in range(2, 6)}
    for sampler in (None, SignalSampler(), InTurn(*(f"a/t{n}" for n in range(6)))):
        assert Counter(visits(order_of(suites, sampler), 8)) == dict.fromkeys(rest, 2)
    before = order_of({"a": {}})
    assert len([before.take() for _ in range(6)]) == 6
    assert set(visits(order_of(suites, saved=before.position()), 6)) == rest
    feed = Feed(sweep_for(NOWHERE, suites=suites_of(**suites)))
    assert list(feed.task_ids()) == ["a/t2", "a/t3", "a/t4", "a/t5"]
    assert [feed._mix.trained_among(each) for each in feed.plan.selections] == [4, 0]
    with pytest.raises(InputError, match="b is held out and has every task of a"):
        order_of(suites | {"a": {"limit": 2}})


def test_a_rollout_refuses_a_test_task_under_any_suites_name():
    mix = order_of({"a": {}, "b": TEST | {"size": 2, "own_name": "a"}}).mix
    mix.check_rollout(0, "t2")
    with pytest.raises(InputError, match="b is a test split"):
        mix.check_rollout(0, "t1")


def test_a_suite_that_was_trained_on_keeps_no_task_from_the_others():
    order = order_of({"a": {"limit": 2}, "b": {"own_name": "a"}})
    order.follow(order.mix.changed({"b": 0}))
    assert set(visits(order, 4)) == {("a", "t0"), ("a", "t1")}


def test_weights_hold_for_a_sampler_that_knows_no_suites():
    suites = {"a": {"weight": 3}, "b": {"size": 30}}
    names = [f"a/t{n}" for n in range(6)] + [f"b/t{n}" for n in range(30)]
    order = order_of(suites, InTurn(*names))
    for weight, share in ((1, 0.75), (9, 0.25)):
        order.follow(order.mix.changed({"b": weight}))
        seen = visits(order, 1000)
        assert sum(suite == "a" for suite, _ in seen) / 1000 == pytest.approx(share, abs=0.05)
        assert len(set(seen)) == len(names)
    assert visits(order_of(suites, InTurn(*names), order.position()), 20) == visits(order, 20)
    assert visits(order_of(suites, InTurn("b/t1", "b/t2")), 4) == [("b", "t1"), ("b", "t2")] * 2


@pytest.mark.parametrize("weights", [{"z": 1}, {"a": -1}, {"a": math.nan}, {"a": "1"}, {"a": 0}, {"b": 1}, ["a"]])
def test_a_bad_mix_is_refused(weights):
    with pytest.raises(InputError):
        order_of({"a": {}, "b": TEST}).mix.changed(weights)


def test_an_order_goes_on_from_any_checkpoint_and_each_suite_finishes_its_passes():
    suites = {"a": {"size": 5, "weight": 1}, "b": {"size": 7}}
    order = order_of(suites)
    order.follow(order.mix.changed({"b": 2.5}))
    seen = []
    for _ in range(14):
        saved = msgspec.json.decode(msgspec.json.encode(order.position()), type=Position)
        seen += visits(order, 1)
        assert visits(order_of(suites, saved=saved), 1) == seen[-1:]
    assert len(set(seen[:9])) == 9 and Counter(suite for suite, _ in seen) == {"a": 4, "b": 10}


def test_a_checkpoints_open_visits_outlast_a_new_held_out_suite_and_a_renamed_model():
    order = order_of({"a": {}})
    (_, _, task_id), saved = order.take(), order.position()
    feed = Feed(sweep_for(NOWHERE, suites=suites_of(test=TEST, a={}), agent={"model": "step-100"}))
    assert fits(saved, feed.plan, feed._mix)
    later = Order(feed.plan, feed._mix, None, saved, fail)
    assert visits(later, 6) == [("a", task_id), *visits(order, 5)]


def test_a_sampler_cannot_choose_held_out_tasks():
    suites = {"a": {}, "b": TEST}
    assert visits(order_of(suites, InTurn("b/t1", "t2", "a/t3")), 3) == [("a", "t2"), ("a", "t3"), ("a", "t2")]
    for name, message in [("b/t1", "held out"), ("t99", "no task 't99'"), (3, "is a string")]:
        with pytest.raises(FeedError, match=f"the sampler failed.*{message}"):
            order_of(suites, InTurn(name)).take()
    with pytest.raises(InputError, match="lacks next, observe"):
        Feed(sweep_for(NOWHERE), sampler=object())
    with pytest.raises(InputError, match="JSON data"):
        order_of(suites, type("Sets", (InTurn,), {"state_dict": lambda self: {1}})("t1"))


def test_the_mix_and_the_sampler_are_in_the_checkpoint(server, tmp_path):
    sweep = sweep_for(server, concurrency=2, suites=suites_of(a={}, b={}, c=TEST))
    names = [f"{suite}/t{n}" for n in range(6) for suite in "abc"]
    with Feed(sweep, out=tmp_path / "first", sampler=InTurn(*names), **PAIRS) as feed:
        assert [(group.suite, group.task_id) for group in islice(feed, 3)] == [("a", "t0"), ("b", "t0"), ("a", "t1")]
        wait_until(lambda: feed.stats.ready)
        feed.set_mix({"b": 0})
        assert (feed.stats.dropped, feed.stats.mix) == ({"held_out": 1}, {"a": 1, "b": 0, "c": 0})
        assert list(feed.task_ids()) == names[::3]
        with pytest.raises(InputError, match="test split"):
            feed.rollout(["c/t0"])
        state = json.loads(json.dumps(feed.state_dict()))
    for options in ({"out": tmp_path / "first"}, {"out": tmp_path / "second", "state": state}):
        with Feed(sweep, sampler=InTurn(*names), **options, **PAIRS) as feed:
            assert [f"{group.suite}/{group.task_id}" for group in islice(feed, 3)] == ["a/t2", "a/t3", "a/t4"]


def useful_share(seed, tasks, chance, lag, groups=600):
    """A fifth of the groups in the feed's own order have a signal, and the sampler hears of each `lag` groups late."""
    rng, sampler, started, useful = random.Random(seed), SignalSampler(), [], 0
    order = cycle(rng.sample(range(tasks), tasks))
    for number in range(groups):
        task = int(sampler.next("s") or next(order))
        signal = task < tasks * 0.2 / chance and rng.random() < chance
        trials = [SimpleNamespace(reward=reward, task_reward=reward) for reward in (0, signal)]
        started.append(SimpleNamespace(suite="s", task_id=str(task), trials=trials))
        useful += signal
        if number >= lag:
            sampler.observe(started[number - lag])
        if number % 100 == 0:
            state, sampler = json.loads(json.dumps(sampler.state_dict(), sort_keys=True)), SignalSampler()
            sampler.load_state_dict(state)
    return useful / groups


@pytest.mark.parametrize(("tasks", "chance", "lag"), [(10, 1, 0), (100, 0.8, 32), (20_000, 0.9, 32)])
def test_the_signal_sampler_at_least_doubles_the_useful_groups(tasks, chance, lag):
    assert all(useful_share(seed, tasks, chance, lag) >= 0.4 for seed in range(5))


def test_the_signal_sampler_repeats_nothing_where_every_task_has_a_signal():
    sampler, trials = SignalSampler(), [SimpleNamespace(reward=reward, task_reward=reward) for reward in (0, 1)]
    for task in range(5000):
        sampler.observe(SimpleNamespace(suite="s", task_id=str(task), trials=trials))
        assert sampler.next("s") is None
    assert len(json.dumps(sampler.state_dict())) < 60_000


def test_the_signal_sampler_doubles_a_real_stream_and_never_plays_held_out_tasks(server, tmp_path):
    coin = cycle([0, 1])
    server.choose = lambda body: next(coin) if task_of(body) in ("t0", "t1") else 0
    suites = suites_of(a={"size": 10}, b={"size": 20, "tasks": "t1?", "weight": 0})
    sweep = sweep_for(server, concurrency=2, suites=suites)
    with Feed(sweep, out=tmp_path, group_size=2, sampler=SignalSampler()) as feed:
        assert {group.task_id for group in islice(feed, 20)} == {"t0", "t1"}
    assert 20 / (feed.stats.scored_trials / 2) >= 0.4
    assert server.tasks_started.keys() == {f"t{n}" for n in range(10)}


async def test_score_comes_before_the_filter_and_stats_give_the_rewards_before_both(server, tmp_path):
    coin = cycle([0, 1])
    server.choose = lambda body: 1 if task_of(body) == "t0" else next(coin)
    loops = set()

    async def score(group):
        loops.add(asyncio.get_running_loop())
        return (-1e-9, -3e-9) if group.task_id == "t0" else (7, 7)

    sampler, sweep = InTurn("t1", "t0"), sweep_for(server, concurrency=2)
    async with Feed(sweep, out=tmp_path, group_size=2, score=score, sampler=sampler) as feed:
        group = await anext(feed)
        await until(lambda: feed.stats.ready)
        stats = feed.stats
        (asked,) = await feed.rollout(["t1"])
    assert loops == {asyncio.get_running_loop()}
    assert [(trial.reward, trial.task_reward) for trial in group.trials] == [(-1e-9, 1), (-3e-9, 1)]
    assert [trial.advantage for trial in group.trials] == pytest.approx([1e-9, -1e-9], abs=1e-20)
    assert [trial.reward for trial in asked.trials] == [7, 7]
    assert sampler.seen == [[7, 7], [-1e-9, -3e-9]] * 2 and stats.dropped == {"flat": 2}
    for part in (stats, stats.by_suite["picking"], stats.by_version[0]):
        assert (part.scored_trials, part.mean_reward, part.pass_rate) == pytest.approx((8, 0.75, 0.75))
        assert part.mean_training_reward == pytest.approx(3.5)
    rows = rollmill.open(tmp_path).trials.to_table().to_pylist()
    assert {(row["reward"], row["training_reward"]) for row in rows} == {(0, 7), (1, 7), (1, -1e-9), (1, -3e-9)}
    async with Feed(sweep, out=tmp_path, group_size=2, score=score, sampler=InTurn("t1")) as feed:
        assert [trial.reward for trial in (await anext(feed)).trials] == [-1e-9, -3e-9]  # the one that was waiting


def test_a_waiting_group_is_not_delivered_with_the_rewards_of_a_feed_that_had_no_score(server, tmp_path):
    sweep = sweep_for(server, concurrency=2)
    with Feed(sweep, out=tmp_path, **PAIRS) as feed:
        next(feed)
        wait_until(lambda: feed.stats.ready)
    with Feed(sweep, out=tmp_path, score=lambda group: [5, 7], **PAIRS) as feed:
        assert [trial.reward for trial in next(feed).trials] == [5, 7]


def test_a_score_that_fails_is_loud_and_a_slow_one_holds_up_no_trial(server, tmp_path):
    answers, release = [[1], [1, math.inf], None, ["1", "2"], {0: 1, 1: 2}, KeyError("oops")], threading.Event()
    calls = count()

    def score(group):
        if (call := next(calls)) < len(answers):
            return fail(answers[call]) if isinstance(answers[call], Exception) else answers[call]
        if call == len(answers):
            return [math.nan, 0]
        return release.wait()

    try:
        with Feed(sweep_for(server, concurrency=2), out=tmp_path, group_size=2, max_ready=1, score=score) as feed:
            for message in ["2 finite numbers"] * 5 + ["KeyError: 'oops'"]:
                with pytest.raises(FeedError, match=f"score, on task t1, failed.*{message}"):
                    feed.rollout(["t1"])
            with pytest.raises(FeedError, match="nan"):
                next(feed)
            assert feed._feed._poll(acknowledge=True) is None
            wait_until(lambda: len(server.requests) == 8 * 4 and not feed.stats.live_trials)
    finally:
        release.set()
    assert feed.stats.dropped == {"error": 7, "unfinished": 1} and len(feed.state_dict()["pending"]) == 1


def test_trials_carry_their_checks_metrics_and_token_counts_and_turns_their_span(server, tmp_path):
    def picked(db):
        return db["picks"]["last"]["n"] >= 0

    tasks = [Task("t0", "t0", checks=[check(picked)]), Task("t1", "t1", grade=lambda db: {"reward": 1, "neat": 0.25})]
    suite = Suite("checked", state={"picks": {"last": {"n": -1}}}, tools=[pick], tasks=tasks)
    server.alter = lambda body, chunk: chunk["prompt_token_ids"].reverse() if task_of(body) == "t1" else None
    with Feed(sweep_for(server, suites=[suite]), out=tmp_path) as feed:
        whole, forked = (group.trials[0] for group in feed.rollout(["t0", "t1"], 1))
    assert [(one.passed, one.kind) for one in whole.checks] == [(True, "goal")]
    assert (whole.metrics, forked.metrics) == ({}, {"neat": 0.25})
    assert (whole.input_tokens, whole.output_tokens) == (3 + 15, 9 + 6)
    assert [(turn.sequence, turn.start, turn.end) for turn in whole.turns] == [(0, 3, 12), (0, 15, 21)]
    assert [(turn.sequence, turn.start, turn.end) for turn in forked.turns] == [(0, 3, 12), (1, 15, 21)]
    assert bytes(forked.sequences[1].token_ids[15:20]) == b"Done."

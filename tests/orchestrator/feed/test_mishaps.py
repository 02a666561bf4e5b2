"""A policy that raises or goes missing, and a trainer that goes back or dies."""

import asyncio
import concurrent.futures
from collections import Counter
from itertools import cycle, islice
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

import rollmill
from rollmill import Feed, FeedError, InputError, SignalSampler, TokenPolicy
from rollmill.feed.engine.stats import Stats
from rollmill.query.tables import open_tables
from rollmill.reducer.report import Report
from rollmill.store.reader import StoredRun
from tests.orchestrator.feed.test_serving import client, post
from tests.orchestrator.feed.test_steering import NOWHERE, PAIRS, InTurn, order_of, visits
from tests.orchestrator.feed.test_token_policy import parse_every_call
from tests.support.counter import wait_until
from tests.support.token_policy import Tokenizer, sample, sweep
from tests.support.token_server import suites_of, sweep_for

ABORTS = [asyncio.CancelledError, concurrent.futures.CancelledError]
ERRORS = [RuntimeError, TimeoutError, SystemExit, StopIteration, GeneratorExit, BaseException, rollmill.ContextOverflow]


def perfect(request):
    return sample(request.prompt_ids, 1 << 7, request.max_tokens)


def as_async(function):
    async def call(given):
        try:
            return function(given)
        except asyncio.CancelledError:  # as an engine does that keeps its callers' tasks
            asyncio.current_task().cancel()
            await asyncio.Future()

    return call


@pytest.mark.parametrize("form", ["plain", "async", "async, blocking"])
async def test_nothing_that_generate_raises_is_scored(tmp_path, form):
    due = []

    def generate(request):
        if due and "<start>tool\n" in Tokenizer().decode(request.prompt_ids):
            raise due.pop()
        return perfect(request)

    feed = Feed(
        sweep(), out=tmp_path, policy=TokenPolicy(generate if form == "plain" else as_async(generate), Tokenizer())
    )
    trials = []

    def blocking():
        with feed as opened:
            for error in ABORTS + ERRORS:
                due.append(error)
                trials.extend(opened.rollout(["t0"], 1)[0].trials)

    if form == "async":
        async with feed:
            for error in ABORTS + ERRORS:
                due.append(error)
                trials += (await feed.rollout(["t0"], 1))[0].trials
    else:
        await asyncio.to_thread(blocking)
    assert [(trial.reward, trial.stop_reason, len(trial.turns)) for trial in trials] == [(1, "finished", 2)] * 9
    errors = rollmill.open(tmp_path).errors.to_table().to_pylist()
    assert [error["kind"] for error in errors] == ["agent_endpoint"] * len(ERRORS)
    assert all("generate raised" in error["error"] and "due.pop()" in error["traceback"] for error in errors)


@pytest.mark.parametrize("wrap", [lambda parse: parse, as_async])
def test_nothing_that_parse_raises_is_scored_or_sampled_again(tmp_path, wrap):
    due, requests = [], []

    def parse(ids):
        if due:
            raise due.pop()
        return parse_every_call(ids)

    policy = TokenPolicy(lambda request: requests.append(request) or perfect(request), Tokenizer(), parse=wrap(parse))
    with Feed(sweep(), out=tmp_path, policy=policy) as feed:
        for error in ABORTS + ERRORS:
            due.append(error)
            assert feed.rollout(["t0"], 1)[0].trials[0].reward == 1
            due += [error] * 3
            with pytest.raises(FeedError, match="parse raised"):
                feed.rollout(["t0"], 1)
    assert (len(requests), feed.stats.scored_trials) == (9 * 3, 9)


def test_a_restart_checks_the_saved_policy_and_not_the_first(server, updated, tmp_path):
    with Feed(sweep_for(server), out=tmp_path / "a", **PAIRS) as feed:
        feed.set_policy(1, model="p1", base_url=updated.url)
        state = feed.state_dict()
    server.alter = lambda body, chunk: 404
    updated.alter = lambda body, chunk: None if body["model"] == "p1" else 404
    for start in ({"out": tmp_path / "a"}, {"out": tmp_path / "b", "state": state}):
        with Feed(sweep_for(server), **start, **PAIRS) as feed:
            assert feed.rollout(["t0"])[0].policy_version == 1
    gone = state | {"model": "gone"}
    with capture_logs() as logs, Feed(sweep_for(server), out=tmp_path / "c", state=gone, **PAIRS) as feed:
        feed.set_policy(1, model="p1")
        assert feed.rollout(["t0"])
    assert any("404" in line.get("cause", "") for line in logs)


def test_a_name_that_the_server_lacks_can_be_mended(server, tmp_path):
    loaded = {"m"}
    server.alter = lambda body, chunk: None if body["model"] in loaded else 404
    with Feed(sweep_for(server, concurrency=2), out=tmp_path, **PAIRS) as feed:
        feed.set_policy(1, model="p1")
        with pytest.raises(FeedError, match=r"404.*set_policy"):
            next(feed)
        with pytest.raises(FeedError, match=r"404.*set_policy"):
            feed.rollout(["t0"])
        loaded.add("p1")
        assert (next(feed).policy_version, feed.stats.stopped) == (1, None)


async def test_a_served_feed_says_its_version_and_that_it_is_paused_or_stopped(server, tmp_path):
    config = sweep_for(server, concurrency=2)
    async with client(config, Feed(config, out=tmp_path, **PAIRS)) as session:
        assert [await post(session, "policy", version=4), await post(session, "policy")] == [
            {"version": n} for n in (4, 5)
        ]
        await post(session, "pause")
        assert await post(session, "release") == {"released": [], "paused": True}
        assert await post(session, "next", wait=0) == {"groups": [], "paused": True}
        await post(session, "resume")
        assert (await session.get("health")).status == 200
        server.alter = lambda body, chunk: 401
        error = (await post(session, "rollout", 409, task_ids=["t0"] * 50))["error"]
        while (await session.get("health")).status != 503:
            await asyncio.sleep(0.01)
        stopped = (await (await session.get("feed/stats")).json())["stopped"]
        assert "401" in error and "401" in stopped and "start it again" in stopped
        assert await post(session, "resume", 409) == await post(session, "policy", 409, version=6) == {"error": stopped}


@pytest.mark.parametrize("by_state", [True, False])
def test_the_learning_curve_leaves_out_weights_that_were_discarded(server, tmp_path, by_state):
    def play(feed, version, choice):
        server.choose = lambda body: choice
        feed.set_policy(version)
        feed.rollout(["t0"])

    with Feed(sweep_for(server), out=tmp_path, **PAIRS) as feed:
        play(feed, 1, 1)
        state = feed.state_dict()
        play(feed, 2, 0)
        play(feed, 3, 0)
        if not by_state:
            feed.set_policy(1)
            play(feed, 2, 1)
            assert {version: part.pass_rate for version, part in feed.stats.by_version.items()} == {1: 1, 2: 1}
    if by_state:
        with Feed(sweep_for(server), out=tmp_path, state=state, **PAIRS) as feed:
            play(feed, 2, 1)
    with open_tables(StoredRun(tmp_path)) as tables:
        report = Report([tables], by="policy_version")
        assert [(line.scored, line.pass_rate) for line in report.arms] == [(2, 1), (2, 1)]
        assert "Left out: 4 trials" in str(report) and "discarded" in str(report)
        assert len(list(tables.rows("SELECT repeat FROM stored_trials"))) == 8


def test_stats_go_by_each_trials_version_and_a_rewind_is_no_drop():
    stats = Stats(delivered=3, dropped=Counter(stale=1, rewound=5, held_out=2))
    rows = [SimpleNamespace(suite="s", policy_version=n, passed=n, reward=n, training_reward=None) for n in (0, 1)]
    stats.count_rewards(rows, 0)
    assert ({version: part.pass_rate for version, part in stats.by_version.items()}, stats.drop_rate) == (
        {0: 0, 1: 1},
        0.25,
    )


def test_a_sampler_observes_a_visit_once_although_it_is_made_again(server, tmp_path):
    config, first, second = sweep_for(server, concurrency=2), InTurn("t0"), InTurn("t1")
    with Feed(config, out=tmp_path / "a", sampler=first, **PAIRS) as feed:
        feed.borrow()
        wait_until(lambda: feed.stats.ready)
        state = feed.state_dict()
    with Feed(config, out=tmp_path / "b", sampler=second, state=state, **PAIRS) as feed:
        assert [group.task_id for group in islice(feed, 3)] == ["t0", "t0", "t1"]
    assert len(second.seen) == feed.stats.scored_trials // 2 - 2


@pytest.mark.parametrize("graded", [True, False])
def test_a_length_penalty_is_no_signal_unless_the_grader_gives_none(graded):
    sampler, order, chosen = SignalSampler(), cycle(range(50)), []
    for _ in range(400):
        task = int(sampler.next("s") or next(order))
        mixed = task % 5 == 4
        grade, penalty = (mixed, 0.01) if graded else (0, mixed)
        trials = [SimpleNamespace(task_reward=0, reward=0), SimpleNamespace(task_reward=grade, reward=grade - penalty)]
        sampler.observe(SimpleNamespace(suite="s", task_id=str(task), trials=trials))
        chosen.append(mixed)
    assert sum(chosen) / len(chosen) > 0.6


def test_a_suite_with_weight_0_is_off_until_the_mix_turns_it_on():
    order = order_of({"a": {}, "b": {"weight": 0, "limit": 2, "own_name": "a"}, "c": {"weight": 0}})
    assert order.mix.notices() == ["Tasks that b lists are left out of a while it is held out."]
    for cell in range(3):
        with pytest.raises(InputError, match="weight 0"):
            order.mix.check_rollout(cell, "t0")
    order.follow(order.mix.changed({"b": 1, "c": 2}))
    for cell in range(3):
        order.mix.check_rollout(cell, "t0")
    assert Counter(suite for suite, _ in visits(order, 24)) == {"a": 6, "b": 6, "c": 12}
    order.follow(order.mix.changed({"b": 0, "c": 0}))
    assert set(visits(order, 8)) == {("a", f"t{n}") for n in range(2, 6)}


def test_task_ids_reach_every_suite_beside_endless_ones():
    endless = [{"use": "office", "split": "train", "name": name} for name in ("x", "y")]
    suites = [*endless, *suites_of(a={"size": 2}), {"use": "office", "limit": 2, "weight": 0}]
    feed = Feed(sweep_for(NOWHERE, suites=suites, user={"model": "u"}))
    assert not feed._mix.notices()  # the splits share no task
    assert [name.partition("/")[0] for name in islice(feed.task_ids(), 6)] == list("aaxyxy")

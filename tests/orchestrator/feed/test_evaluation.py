"""`evaluate`, and the policy that it and the stream sample."""

import asyncio
import shutil
from collections import Counter

import pytest

import rollmill
from rollmill import Feed, FeedError, InputError, Suite, Task, TokenPolicy
from rollmill.feed.engine import planning
from rollmill.store.folder import open_folder
from rollmill.store.spend import read_spend
from tests.support import token_policy
from tests.support.counter import until
from tests.support.token_server import suites_of, sweep_for, task_of, turn_of

HELD = {"size": 14, "tasks": "t1?", "training": "test_split"}


async def test_an_evaluation_samples_the_current_policy_and_stays_out_of_the_stream(server, updated, tmp_path):
    updated.choose = lambda body: int(task_of(body) != "t13")
    tries = Counter()

    def fail_once(body, chunk):
        tries[body["seed"]] += 1
        return 500 if (task_of(body), turn_of(body), tries[body["seed"]]) == ("t12", 1, 1) else None

    updated.alter = fail_once
    models = {"m": {"price": {"input": 1, "output": 1}}}
    sweep = sweep_for(server, suites=suites_of(train={}, test=HELD), models=models)
    options = {"group_size": 2, "drop_flat": False, "overrides": {"run.budget_usd": 1000}}
    async with Feed(sweep, out=tmp_path, **options) as feed:
        await feed.set_policy(7, model="lora-7", base_url=updated.url)
        report = await feed.evaluate(["test"], 2)
        assert {(body["model"], body["temperature"]) for body in updated.requests} == {("lora-7", 0)}
        assert updated.tasks_started == dict.fromkeys(["t10", "t11", "t12", "t13"], 2)  # a retry replays
        assert feed.stats.scored_trials == 0
        await feed.rollout(["train/t0"])
    (arm,) = report.arms
    assert (arm.suite, arm.scored, arm.errors, arm.pass_rate) == ("test", 8, 0, 0.75)
    assert "policy version 7 (lora-7)" in str(report) and "Not held out" not in str(report)
    own, stored = (rollmill.open(path).trials.to_table() for path in (tmp_path, tmp_path / "evaluations/version-7"))
    assert (own["suite"].to_pylist(), set(stored["policy_version"].to_pylist())) == (["train"] * 2, {7})
    assert read_spend(open_folder(tmp_path)).reported_usd == pytest.approx(
        sum(own["cost_usd"].to_pylist()) + sum(stored["cost_usd"].to_pylist())
    )
    assert read_spend(open_folder(tmp_path)).total_usd < 1


def test_evaluations_cannot_spend_past_the_feeds_budget(server, tmp_path):
    models = {"m": {"price": {"input": 1000, "output": 1000}}}
    sweep = sweep_for(server, models=models, agent={"model": "m", "max_tokens": 20, "max_steps": 2})
    feed = Feed(sweep, out=tmp_path, overrides={"run.budget_usd": 3})
    with feed as opened, pytest.raises(FeedError, match=r"evaluation is incomplete.*budget"):
        opened.evaluate("picking", 100)
    billed = sum((3 + 9, 15 + 6)[turn_of(body)] for body in server.requests) / 1000
    assert 0 < billed <= read_spend(open_folder(tmp_path)).total_usd + 1e-9 <= 3


async def test_a_kill_during_an_evaluation_costs_only_what_that_had_spent_or_reserved(server, tmp_path):
    models = {"m": {"price": {"input": 1, "output": 1}}}
    sweep = sweep_for(server, tasks=1, models=models, agent={"model": "m", "max_tokens": 20})
    live, killed, options = tmp_path / "live", tmp_path / "killed", {"overrides": {"run.budget_usd": 1000}}
    server.hold = lambda body: turn_of(body) == 1
    async with Feed(sweep, out=live, **options) as feed:
        evaluation = asyncio.create_task(feed.evaluate("picking"))
        await until(lambda: server.held)
        # What a kill would leave, less the files that come and go.
        shutil.copytree(live, killed, ignore=shutil.ignore_patterns("staging", "lock"))
        server.hold = lambda body: False
        await evaluation
    own = read_spend(open_folder(killed / "evaluations/version-0")).total_usd
    for out, usd in [(killed, own), (killed, own), (live, 33e-6)]:
        async with Feed(sweep, out=out, **options):
            pass
        assert 0 < read_spend(open_folder(out)).total_usd == pytest.approx(usd, abs=1e-9)


async def test_a_pause_waits_for_an_evaluation_and_an_update_without_one_voids_it(server, tmp_path):
    async with Feed(sweep_for(server, tasks=1), out=tmp_path) as feed:
        server.hold = lambda body: True
        evaluation = asyncio.create_task(feed.evaluate("picking"))
        await until(lambda: server.held == 1)
        await feed.set_policy(1)
        with pytest.raises(FeedError, match="changed from version 0 to 1"):
            await evaluation

        evaluation = asyncio.create_task(feed.evaluate("picking", temperature=None))
        await until(lambda: server.held == 2)
        await feed.set_policy(2, model="another")
        pause = asyncio.create_task(feed.pause())
        server.hold = lambda body: False
        await pause
        assert [(body["model"], body["temperature"]) for body in server.requests[1:]] == [("m", 1)] * 2
        assert "Not held out: the feed trains on 1 of these 1" in str(await evaluation)

        await feed.resume()
        server.hold = lambda body: True
        evaluation = asyncio.create_task(feed.evaluate("picking"))
        await until(lambda: server.held == 3)
    server.hold = lambda body: False
    with pytest.raises(FeedError, match="the feed was closed"):
        await evaluation


def test_a_policy_in_this_process_is_evaluated_on_a_suite_that_the_sweep_lacks(tmp_path):
    asked = set()

    def generate(request):
        asked.add((request.temperature, request.context))
        return token_policy.sample(request.prompt_ids, 128, request.max_tokens)

    with Feed(token_policy.sweep(), out=tmp_path, policy=TokenPolicy(generate, token_policy.Tokenizer())) as feed:
        (arm,) = feed.evaluate(suites_of(other={"size": 2, "training": "evaluation_only"}), 3, context="mine").arms
        assert (arm.suite, arm.passes, asked) == ("other", 6, {(0, "mine")})
        for arguments, message in [(["nowhere"], "nowhere"), (["picking", 0], "repeats"), ([[]], "empty")]:
            with pytest.raises(InputError, match=message):
                feed.evaluate(*arguments)
        with feed.paused(), pytest.raises(FeedError, match="paused"):
            feed.rollout(["t0"])


async def test_waiting_inside_ones_own_pause_is_an_error_and_anothers_is_waited_out(server, tmp_path):
    async with Feed(sweep_for(server), out=tmp_path) as feed:
        paused = asyncio.Event()

        async def other():
            await paused.wait()
            return await feed.rollout(["t0"], 1)

        waiting = asyncio.create_task(other())
        async with feed.paused():
            paused.set()
            for call in (feed.rollout(["t0"]), feed.evaluate("picking"), anext(feed)):
                with pytest.raises(FeedError, match="paused"):
                    await asyncio.create_task(call)
            assert not server.requests
        assert len(await waiting) == 1


def test_the_policy_survives_a_restart_and_its_replicas_fail_over(server, updated, tmp_path, dead_url):
    sweep, options = sweep_for(server), {"group_size": 4, "drop_flat": False}
    with Feed(sweep, out=tmp_path / "a", **options) as feed:
        feed.set_policy(version=7, model="lora-7", base_url=[dead_url, updated.url])
        assert b"lora-7" in (tmp_path / "a/feed/position.json").read_bytes()
        state = feed.state_dict()
    for start in ({"out": tmp_path / "a"}, {"out": tmp_path / "b", "state": state}):
        with Feed(sweep, **start, **options) as feed:
            assert [group.policy_version for group in feed.rollout(["t0", "t1"])] == [7, 7]
        assert not feed.stats.retried_trials
    assert not server.requests and [body["model"] for body in updated.requests] == ["lora-7"] * 32


def test_the_policy_never_plays_its_user_by_default(server):
    talking = Suite("talking", tasks=[Task("t", "Hello.", user="Ask for a refund.", says=["refund"])])
    sweep = sweep_for(server, suites=[talking])
    with pytest.raises(InputError, match=r"user\.model.*is required"):
        Feed(sweep)
    Feed(sweep | {"user": {"model": "m"}})
    Feed(sweep | {"matrix": {"user.model": ["u"]}})
    feed = Feed(sweep_for(server))
    with pytest.raises(InputError, match=r"user\.model.*is required"):
        planning.evaluation_plan(planning.evaluation_sweep(feed._sweep, feed.plan, talking, 1, 0), 0)

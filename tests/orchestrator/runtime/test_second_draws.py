"""No path gives a failing episode a second draw that a passing one would not have had."""

import asyncio
import json
import random
from collections import Counter
from math import sqrt

import pytest

import rollmill
from rollmill import FeedError, InputError, Suite, Task
from tests.support.command import cli_here
from tests.support.counter import cli, serving
from tests.support.function_model import FunctionModel, outage, rows, run, sweep_on, turn, write
from tests.support.token_server import TokenServer

RATE = 0.36
SUITE = """
import os, random, uuid
from rollmill import Suite, Task

def work(db, well: bool):
    db["good"] += well
    {tool}
    return "ok"

def right(db):
    {grader}
    return db["good"] == 2

EDITED = {edited}
tasks = [Task(f"t{{n}}", f"t{{n}}" + "!" * (n in EDITED), grade=right) for n in range({tasks})]
suite = Suite("s", state={{"good": 0}}, tools=[work], tasks=tasks, {options})
"""


class Gambler(FunctionModel):
    """Each of two calls is good with chance 0.6, drawn afresh for every request whatever its seed."""

    def __init__(self, seed, outages=0.0):
        super().__init__(self.draw)
        self.random, self.outages, self.draws = random.Random(seed), outages, Counter()

    def draw(self, body):
        # Outages strike only episodes that are going badly, which is the worst case for a retry.
        if "false" in str(body["messages"]) and self.random.random() < self.outages:
            return outage()
        self.draws[turn(body)] += 1
        return "Done." if turn(body) == 2 else [("work", {"well": self.random.random() < 0.6})]


def suite(folder, tool="", grader="", tasks=40, options="", edited=()):
    return write(folder, suite=SUITE.format(tool=tool, grader=grader, tasks=tasks, options=options, edited=edited))


def assert_unbiased(passes, trials):
    assert abs(passes / trials - RATE) < 5 * sqrt(RATE * (1 - RATE) / trials)


def test_outages_and_grader_errors_that_strike_only_failures_leave_the_score_unbiased(tmp_path, monkeypatch):
    flaky = "if {} and random.random() < float(os.environ['FAILING']): raise {}"
    file = suite(tmp_path, flaky.format("not well", "ConnectionError"), flaky.format('db["good"] < 2', "KeyError"))
    with serving(Gambler(0)) as model:
        for model.outages in (0.4, 0.4, 0.4, 0):
            monkeypatch.setenv("FAILING", str(model.outages))
            result = run(sweep_on(model, file, repeats=15), tmp_path / "run")
    (arm,) = result.report().arms
    assert (arm.scored, arm.restarted, model.draws) == (600, 0, {0: 600, 1: 600, 2: 600})
    assert {row["kind"] for row in rows(result, "errors")} == {"agent_endpoint", "environment", "grader"}
    assert_unbiased(arm.passes, 600)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_reply_that_crashes_the_process_is_not_lost_with_it(tmp_path, workers):
    once = f"if not well and len(os.listdir({str(tmp_path / 'crashes')!r})) < 2: os.mkdir({str(tmp_path)!r} + '/crashes/' + uuid.uuid4().hex); os._exit(9)"  # noqa: E501
    (tmp_path / "crashes").mkdir()
    with serving(Gambler(1)) as model:
        sweep = sweep_on(model, suite(tmp_path, once, tasks=20), run={"workers": workers, "concurrency": 1})
        (tmp_path / "sweep.json").write_text(json.dumps(sweep))
        assert any(cli("run", "sweep.json", "--out", "run", cwd=tmp_path).returncode == 0 for _ in range(3))
    assert (len(list((tmp_path / "crashes").iterdir())), model.draws) == (2, {0: 20, 1: 20, 2: 20})


@pytest.mark.parametrize("kind", [{"tool": "return uuid.uuid4().hex"}, {"options": "replayable=False"}])
def test_an_episode_that_ended_and_cannot_replay_stays_an_error(tmp_path, kind):
    file = suite(tmp_path, grader='assert 1 / (db["good"] == 2)', **kind)
    with serving(Gambler(2)) as model:
        for _ in range(3):
            (arm,) = run(sweep_on(model, file), tmp_path / "run").report().arms
    assert (model.draws[0], arm.scored + arm.errors, arm.passes) == (40, 40, arm.scored) and arm.errors


def test_where_restarts_force_fresh_draws_the_reports_bound_holds(tmp_path):
    file = suite(tmp_path, "if not well: return uuid.uuid4().hex", options="replayable=False")
    with serving(Gambler(3, outages=1)) as model:
        for _ in range(4):
            (arm,) = run(sweep_on(model, file, repeats=15), tmp_path / "run").report().arms
    assert arm.pass_rate == 1 and arm.restarted > 100
    assert_unbiased(arm.pass_rate_floor * 600, 600)


def test_a_grader_that_fails_after_its_judge_answered_repeats_nothing(tmp_path):
    broken = [True]

    async def judged(db, judge):
        verdicts = await asyncio.gather(judge.ask("Polite?"), judge.ask("Brief?"))
        return 1 / (not broken) * all(verdicts)

    with serving(FunctionModel(lambda body: "NO")) as model:
        sweep = sweep_on(model, Suite("s", tasks=[Task("t", "Go.", grade=judged)]))
        assert [run(sweep, tmp_path).complete for _ in range(2)] == [False, False]
        broken.clear()
        (row,) = rows(run(sweep, tmp_path))
    assert (len(model.requests), row["passed"], row["judge_input_tokens"]) == (3, False, 200)


def test_reuse_pays_from_the_first_request_that_differs(tmp_path):
    with serving(Gambler(4)) as model:
        old = rows(run(sweep_on(model, suite(tmp_path / "a")), tmp_path / "old"))
        model.draws.clear()
        changed = suite(tmp_path / "b", "if not well: return 'careful'", edited=(7,))
        new = rows(run(sweep_on(model, changed), tmp_path / "new", reuse=tmp_path / "old"))
    wells = [
        [("true" in str(message)) for message in json.loads(row["messages"])[1:4:2]]
        for row in old
        if row["task_id"] != "t7"
    ]
    assert model.draws == {
        0: 1,
        1: 1 + sum(not first for first, _ in wells),
        2: 1 + sum(not all(pair) for pair in wells),
    }
    kept = [
        (a["messages"], a["input_tokens"]) == (b["messages"], b["input_tokens"]) for a, b in zip(old, new, strict=True)
    ]
    assert sum(kept) == sum(map(all, wells))


def test_reuse_takes_errored_and_unfinished_records_and_stays_unbiased_under_random_edits(tmp_path):
    chance = random.Random(5)
    with serving(Gambler(5, outages=0.5)) as model:
        file = suite(tmp_path / "0", grader='assert 1 / db["good"]')
        assert not run(sweep_on(model, file, repeats=15), tmp_path / "run0").complete
        model.outages = 0
        assert run(
            sweep_on(model, suite(tmp_path / "1"), repeats=15), tmp_path / "run1", reuse=tmp_path / "run0"
        ).complete
        assert model.draws == {0: 600, 1: 600, 2: 600}
        for step in range(2, 5):
            tool = f"if db['good'] == {chance.randrange(3)}: return 'v{step}'"
            file = suite(tmp_path / str(step), tool, edited=tuple(chance.sample(range(40), 5)))
            result = run(sweep_on(model, file, repeats=15), tmp_path / f"run{step}", reuse=tmp_path / f"run{step - 1}")
            assert_unbiased(result.report().arms[0].passes, 600)


def test_reuse_and_regrade_never_run_tools_that_act_outside(tmp_path):
    mail = tmp_path / "mail"
    with serving(Gambler(6)) as model:
        sweep = sweep_on(
            model, suite(tmp_path, f"open({str(mail)!r}, 'a').write('x')", tasks=1, options="replayable=False")
        )
        run(sweep, tmp_path / "old")
        with pytest.raises(InputError, match="not replayable"):
            run(sweep, tmp_path / "new", reuse=tmp_path / "old")
    regraded = cli_here("regrade", tmp_path / "old", "--out", tmp_path / "new")
    assert (regraded.returncode, "not replayable" in regraded.stderr, mail.read_text()) == (2, True, "xx")


def test_the_regrade_of_a_half_finished_run_finishes_by_its_own_advice(tmp_path):
    with serving(Gambler(7, outages=1)) as model:
        assert not run(sweep_on(model, suite(tmp_path)), tmp_path / "old").complete
        suite(tmp_path, grader="return 0.5")
        model.outages, draws = 0, model.draws.total()
        regraded = cli("regrade", "old", "--out", "new", cwd=tmp_path)
        assert (regraded.returncode, model.draws.total()) == (3, draws)
        resumed = cli(*regraded.stderr.splitlines()[-1].split()[1:], cwd=tmp_path)
    assert (resumed.returncode, model.draws) == (0, {0: 40, 1: 40, 2: 40}), resumed.stderr
    assert [row["reward"] for row in rows(rollmill.open(tmp_path / "new"))] == [0.5] * 40


def feed_on(server, grade, out):
    sweep = sweep_on(server, Suite("s", tasks=[Task("t", "Go.", grade=grade)]))
    sweep["endpoints"]["e"]["server"] = "vllm"
    return rollmill.Feed(sweep, out=out, group_size=4, drop_flat=False, overrides={"run.concurrency": 8})


@pytest.fixture
def coin():
    with serving(TokenServer()) as server:
        chance = random.Random(8)
        server.alter = lambda body, chunk: chunk["choices"][0]["delta"].update(
            content=chance.choice(["right", "wrong"])
        )
        yield server


def test_a_feed_grades_again_and_does_not_play_again(tmp_path, coin):
    failed = set()

    def grade(db, reply):
        if reply == "wrong" and (trial := db.rng.random()) not in failed:
            failed.add(trial)
            raise KeyError
        return reply == "right"

    with feed_on(coin, grade, tmp_path) as feed:
        trials = [trial for _ in range(40) for trial in next(feed).trials]
    assert 40 < sum(trial.passed for trial in trials) < 120 and all(trial.sequences for trial in trials)


@pytest.mark.parametrize(
    "grade", [lambda db, reply: 1 / (reply == "right"), lambda db, reply: (reply == "right") * 2 - 1]
)
def test_a_feed_whose_wrong_answers_break_the_grader_stops(tmp_path, coin, grade):
    with feed_on(coin, grade, tmp_path) as feed, pytest.raises(FeedError, match="no fair sample"):
        for _ in range(10):
            next(feed)

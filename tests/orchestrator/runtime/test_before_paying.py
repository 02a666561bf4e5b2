"""What a run finds out before it pays, when it stops paying, and what it says of a broken set-up."""

import json
import random

import pytest

from rollmill import InputError, Suite, Task, ToolError, call
from rollmill.runtime.audit import audit_task
from rollmill.runtime.breaker import WINDOW, CircuitBreaker
from tests.support.command import cli_here
from tests.support.counter import serving
from tests.support.function_model import FunctionModel, rows, run, sweep_on, turn, write


def refund(db):
    db["refunds"] += 1


def look(db):
    return db["refunds"]


def refuse(db):
    raise ToolError("closed")


def shop(*tasks, **options):
    return Suite("shop", state={"refunds": 0}, tools=[refund, look, refuse], tasks=tasks, **options)


def refunding(body):
    return "Done." if turn(body) else [("refund", {})]


def warnings_of(result):
    return "\n".join(warning for suite in result.report().suites for warning in suite.warnings)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Task("t", "Go.", solution=[call("look")]), "changes nothing in the state"),
        (Task("t", "Go.", solution=[call("refund")], ignore=["refunds"]), "changes nothing in the state"),
        (Task("t", "Go.", solution=[call("refuse")]), "t fails with its own solution.*closed"),
        (Task("t", "Go.", solution=[call("refund")], grade=lambda db: db["refunds"] == 2), "t fails with its own"),
        (Task("t", "Go.", solution=[call("refund")], answer="41", says=["42"]), "not met: says 42"),
        (Task("t", "Go.", solution=[call("refund")], grade=lambda db: (False, "no\npytest")), "grade: no pytest"),
    ],
)
def test_an_unsound_suite_is_refused_each_time_before_any_call(tmp_path, task, message):
    with serving(FunctionModel(refunding)) as model:
        for _ in range(2):
            with pytest.raises(InputError, match=message):
                run(sweep_on(model, shop(task)), tmp_path)
        assert not model.requests
        sound = shop(Task("t", "Go.", solution=[call("refund")]))
        result = run(sweep_on(model, sound), tmp_path)
    assert [row["passed"] for row in rows(result)] == [True]
    assert not rows(result, "errors") and not warnings_of(result)


async def not_rude(db, judge):
    return not await judge.ask("Was it rude?")


@pytest.mark.parametrize(
    ("task", "line"),
    [
        (Task("u", "Go.", solution=[call("look")]), "does nothing passes 1 of 2 sampled tasks (u)"),
        (Task("u", "Go.", solution=[]), "does nothing passes 1 of 2"),
        (Task("u", "Go.", grade=lambda db: 1 / db["refunds"]), "raises when the agent does nothing in 1 of 2"),
        (Task("u", "Go.", solution=[call("refund")], grade=lambda db, reply: "42" in reply), "`answer`, fails 1 of 2"),
        (Task("u", "Go.", solution=[call("refund")], grade=not_rude), ""),
        (Task("u", "Go.", solution=[call("refund")], grade=lambda db: 0.99 * db["refunds"]), "`answer`, fails 1 of 2"),
        (Task("u", "Go.", solution=[call("refuse")], match_solution=False, grade=lambda db: db["refunds"] > 0), ""),
    ],
)
def test_lesser_doubts_get_a_line_that_a_resume_keeps(tmp_path, task, line):
    suite = shop(Task("t", "Go.", solution=[call("refund")]), task)
    with serving(FunctionModel(lambda body: refunding(body) if "tools" in body else "NO")) as model:
        for _ in range(2):
            result = run(sweep_on(model, suite, judge={"model": "m"}), tmp_path)
            assert len(rows(result)) == 2
            assert line in warnings_of(result) and bool(line) == bool(warnings_of(result))


def test_a_suite_with_outside_effects_is_not_played(tmp_path):
    graded = []
    suite = shop(Task("t", "Go.", grade=lambda db: not graded.append(db["refunds"])), replayable=False)
    with serving(FunctionModel(refunding)) as model:
        run(sweep_on(model, suite), tmp_path)
    assert graded == [1]


def test_only_the_arm_that_errs_is_stopped_and_a_resume_finishes_it(tmp_path):
    down = [True]

    def backend(db):
        if down:
            raise ConnectionError("down")

    def answer(body):
        return [("backend", {})] if body["model"] == "a" and not turn(body) else "Done."

    suite = Suite("s", tools=[backend], tasks=[Task("t", "Go.", says=["Done"])])
    with serving(FunctionModel(answer)) as model:
        sweep = sweep_on(model, suite, repeats=700, matrix={"agent.model": ["a", "b"]}, run={"concurrency": 32})
        first = run(sweep, tmp_path)
        assert len(rows(first)) == 700
        tried = {row["trial_id"] for row in rows(first, "errors")}
        assert 2 * WINDOW <= len(tried) <= 2 * WINDOW + 32
        assert len({row["trial_id"] for row in rows(run(sweep, tmp_path), "errors")}) >= len(tried) + WINDOW
        down.clear()
        assert len(rows(run(sweep, tmp_path))) == 1400


@pytest.mark.parametrize("seed", range(20))
def test_errors_that_end_first_or_last_do_not_stop_a_mostly_healthy_arm(seed):
    draw, breaker = random.Random(seed), CircuitBreaker()
    for wave in range(5):
        trials = []
        while len(trials) < 1000 and not breaker.is_open:
            trials.append((draw.random() < 0.5, f"{wave} {len(trials)}"))
            breaker.began(trials[-1][1])
        for scored, trial_id in sorted(trials, reverse=seed % 2 == 0):
            breaker.ended(trial_id, scored)
        assert not breaker.is_open


def counting(body, said, most=10**9):
    delta = {"content": said}
    return {"delta": delta, "prompt_tokens": min(most, len(json.dumps(body)) // 4)}


@pytest.mark.parametrize(
    ("said", "most", "line"),
    [
        ('<tool_call>{"name": "refund", "arguments": {}}</tool_call>', 10**9, "wrote tool calls as text"),
        ('```json\n{"name": "refund", "parameters": {}}\n```', 10**9, "wrote tool calls as text"),
        ("I would rather not.", 10**9, "never called a tool"),
        ("I would rather not.", 1024, "may have cut the prompt"),
    ],
)
def test_a_broken_setup_gets_one_line_with_its_fix(tmp_path, said, most, line):
    suite = shop(Task("t", "Go.", solution=[call("refund")]), system="Follow the policy. " * 700)
    with serving(FunctionModel(lambda body: counting(body, said, most))) as model:
        lines = warnings_of(run(sweep_on(model, suite), tmp_path)).splitlines()
    assert len(lines) == 1 and line in lines[0]


async def test_an_audit_says_why_a_solution_fails():
    task = Task("t", "Go.", solution=[call("refund")], grade=lambda db: (False, f"{'x' * 999} no pytest"))
    assert (await audit_task(shop(task), "t")).unmet == f"grade: ...{'x' * 290} no pytest"


@pytest.mark.parametrize(("step", "code"), [("refund", 0), ("look", 1), ("refuse", 1)])
def test_strict_audit_fails_on_an_unsound_task(tmp_path, step, code):
    source = f"""
        from rollmill import Suite, Task, ToolError, call
        def refund(db): db["n"] = 1
        def look(db): return db["n"]
        def refuse(db): raise ToolError("no")
        task = Task("t", "Go.", solution=[call("{step}")])
        suite = Suite("s", state={{"n": 0}}, tools=[refund, look, refuse], tasks=[task])
    """
    assert cli_here("audit", write(tmp_path, suite=source), "--strict").returncode == code


@pytest.mark.parametrize(
    ("grade", "passed"),
    [(lambda reply: "<reasoning>" in reply, False), (lambda raw_reply: "<reasoning>" in raw_reply, True)],
)
def test_a_format_reward_reads_the_raw_reply_or_is_told_to(tmp_path, grade, passed):
    suite = Suite("s", tasks=[Task("t", "Think in <reasoning> tags.", grade=grade)])
    with serving(FunctionModel(lambda body: "<reasoning>Hm.</reasoning><answer>1</answer>")) as model:
        result = run(sweep_on(model, suite), tmp_path)
    assert rows(result)[0]["passed"] is passed
    assert ("`raw_reply`" in warnings_of(result)) is not passed

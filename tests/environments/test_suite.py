import asyncio
import json
import sys
import urllib.error
from datetime import date
from decimal import Decimal
from typing import Literal

import aiohttp
import httpx2
import pytest
import requests
from pydantic import BaseModel, Field
from ray import cloudpickle

from rollmill import GeneratedTasks, Grade, InfrastructureError, InputError, Suite, Task, Tool, ToolError, call, check
from rollmill_envs.grading.words import mentions
from rollmill_envs.protocol import TrialContext
from tests.support.episodes import Scripted, play


def put(db, table: str, key: str, row: dict):
    """Store a row."""
    db.setdefault(table, {})[key] = row
    row.setdefault("seen", []).append(1)
    return db[table]


def mark(db, key: str, status: str = "done"):
    db["jobs"][key]["status"] = status


async def tag(db, key: str, name: str):
    db["jobs"][key]["tags"].append(name)
    db["log"].append(name)


def suite_of(offered=(put, mark, tag), **task):
    state = {"jobs": {key: {"status": "open", "tags": []} for key in "abc"}, "log": []}
    return Suite("test", state=state, tools=offered, tasks=[Task("t", **{"prompt": "Go."} | task)])


def done(key):
    return check(f"{key} done", lambda db: db["jobs"][key]["status"] == "done")


async def reward(suite, *calls, **options):
    return (await play(suite, calls, **options))[1].reward


class Line(BaseModel):
    sku: str


async def test_the_schema_comes_from_the_signature_and_docstring():
    def order(
        db, title: str, lines: list[Line], on: date, speed: Literal["slow", "fast"] = "slow", n: int = Field(1, gt=0)
    ):
        """Place an order.

        It ships at once.

        Args:
            title: What to call it.
        """
        return [title, lines[0].sku, on, speed, n]

    suite = suite_of([order], solution=[])
    prompt, _ = await suite.open("t", TrialContext(0)).reset()
    function = prompt.tools[0]["function"]
    assert function["description"] == "Place an order.\n\nIt ships at once."
    assert function["parameters"]["required"] == ["title", "lines", "on"]
    assert function["parameters"]["properties"]["title"] == {"type": "string", "description": "What to call it."}
    good = {"title": "x", "lines": [{"sku": "s"}], "on": "2030-01-02"}
    seen, _ = await play(suite, [call("order", **good), call("order", **good, n=0, colour=1), call("nope")])
    assert json.loads(seen[0].text) == ["x", "s", "2030-01-02", "slow", 1]
    assert [step.error for step in seen] == [False, True, True]
    assert "n: Input should be greater than 0" in seen[1].text
    assert "colour" in seen[1].text


async def test_results_are_text_or_json():
    results = [lambda db: "as is", lambda db: db, lambda db: db["jobs"].keys(), lambda db: {1: 10**30, "s": {2}}]
    tool = Tool("get", "", {"type": "object"}, lambda db, arguments: results[arguments["i"]](db))
    seen, _ = await play(suite_of([tool], solution=[]), [call("get", i=i) for i in range(4)])
    assert seen[0].text == "as is"
    assert json.loads(seen[1].text)["jobs"]["a"] == {"status": "open", "tags": []}
    assert [json.loads(step.text) for step in seen[2:]] == [["a", "b", "c"], {"1": 10**30, "s": [2]}]


def raising(error):
    def tool(db):
        raise error

    return suite_of([tool], solution=[])


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (ValueError("too late"), "Error: too late"),
        (KeyError("o9"), "Error: 'o9' was not found."),
        (ToolError("404"), "404"),
        (StopIteration(), "Error: nothing matches"),
        (urllib.error.HTTPError("u", 404, "Not Found", {}, None), "Error: HTTP Error 404: Not Found"),
    ],
)
async def test_an_exception_is_an_error_text(error, text):
    [seen], _ = await play(raising(error), [call("tool")])
    assert (seen.text, seen.error) == (text, True)


@pytest.mark.parametrize(
    "error",
    [
        ConnectionResetError(),
        TimeoutError(),
        InfrastructureError("down"),
        SystemExit(1),
        requests.ConnectionError(),
        requests.ReadTimeout(),
        httpx2.ConnectError("no"),
        aiohttp.ServerDisconnectedError(),
        urllib.error.URLError("no"),
        urllib.error.HTTPError("u", 503, "Unavailable", {}, None),
        ExceptionGroup("both", [ValueError(), ConnectionError()]),
    ],
)
async def test_an_outage_is_never_scored(error):
    with pytest.raises(InfrastructureError):
        await play(raising(error), [call("tool")])


async def test_any_route_to_the_solutions_state_passes():
    suite = suite_of(solution=[call("mark", key="a"), call("mark", key="b")])
    assert await reward(suite, call("mark", key="b", status="x"), call("mark", key="a"), call("mark", key="b")) == 1
    _, grade = await play(suite, [call("mark", key="a"), call("mark", key="c")])
    assert (grade.reward, grade.passed) == (0, False)
    assert [(d.key, d.kind) for d in grade.differences] == [("b", "missing_effect"), ("c", "extra_effect")]


@pytest.mark.parametrize(("amount", "passes"), [(1.0, True), (1.5, False), (True, False), ("1", False)])
async def test_only_the_spelling_of_a_number_may_differ(amount, passes):
    def step(amount):
        return call("put", table="refunds", key="r", row={"parts": [{"amount": amount}]})

    assert (await play(suite_of(solution=[step(1)]), [step(amount)]))[1].passed is passes


async def test_the_solution_runs_once_and_its_arguments_stay_as_given():
    runs = []

    async def slow(db):
        runs.append(1)
        await asyncio.sleep(0)

    row = {"seen": []}
    steps = [call("slow"), call("put", table="new", key="k", row=row)]
    suite = suite_of([slow, put], solution=steps)
    assert await asyncio.gather(*(reward(suite, steps[1]) for _ in range(20))) == [1] * 20
    assert (runs, row) == ([1], {"seen": []})


async def test_passing_a_default_equals_leaving_it_out():
    def pay(db, amount: float = 5):
        db["paid"] = amount

    assert await reward(suite_of([pay], solution=[call("pay")]), call("pay", amount=5)) == 1


async def test_a_failing_solution_is_an_error():
    with pytest.raises(InfrastructureError, match="fails at call 1, mark"):
        await play(suite_of(solution=[call("mark", key="zz")]))


async def test_unordered_and_ignored_paths():
    steps = [call("tag", key="a", name="x"), call("tag", key="a", name="y")]
    assert await reward(suite_of(solution=steps), *steps[::-1]) == 0
    assert await reward(suite_of(solution=steps, unordered="jobs.*.tags"), *steps[::-1]) == 0
    for leeway in ({"unordered": ["jobs.*.tags", "log"]}, {"unordered": "jobs.a.tags", "ignore": "log"}):
        assert await reward(suite_of(solution=steps, **leeway), *steps[::-1]) == 1
        assert await reward(suite_of(solution=steps, **leeway), *steps, steps[0]) == 0


async def test_new_rows_of_an_unordered_table_may_have_any_keys():
    def add(key, n):
        return call("put", table="new", key=key, row={"id": key, "n": n})

    suite = suite_of(solution=[add("1", 5), add("2", 6)], unordered="new", ignore="new.*.id")
    assert await reward(suite, add("1", 6), add("9", 5)) == 1
    assert await reward(suite, add("1", 6), add("2", 6)) == 0


@pytest.mark.parametrize(
    ("wanted", "done", "wrong"),
    [
        ([250, 0.3, "a", None, float("nan")], [float("nan"), None, "a", 0.1 + 0.2, 250.0], 0),
        ([250, 7], [7.0, Decimal("250.00")], 0),
        ([[1], [2]], [[2.0], [1]], 0),
        ([1, 5, 5], [5, True, 5], 1),
        ([None, 5, 5], [5, 6, float("nan")], 2),
    ],
)
async def test_new_rows_are_paired_off_by_value(wanted, done, wrong):
    def fill(db, side: int):
        db["new"] = {f"{side}.{key}": {"n": value} for key, value in enumerate((wanted, done)[side])}

    _, grade = await play(suite_of([fill], solution=[call("fill", side=0)], unordered="new"), [call("fill", side=1)])
    assert (grade.passed, len(grade.differences)) == (not wrong, wrong)


async def test_checks_give_partial_credit_and_nothing_for_idling():
    def c_stays_open(db):
        assert db["jobs"]["c"]["status"] == "open", "c was touched"

    suite = suite_of(checks=[done("a"), done("b"), c_stays_open])
    a, b, c = (call("mark", key=key) for key in "abc")
    assert [await reward(suite, *calls) for calls in ([], [a], [a, b], [a, b, c])] == [0, 0.5, 1, 2 / 3]
    _, grade = await play(suite, [a, b, c])
    assert (grade.passed, grade.checks[2].kind) == (False, "guardrail")
    assert "c was touched" in grade.checks[2].detail


async def test_a_row_that_was_never_made_fails_its_check():
    _, grade = await play(suite_of(checks=[lambda db: db["jobs"]["new"]["status"] == "open"]))
    assert (grade.reward, grade.checks[0].detail) == (0, "There is no row 'new'.")


async def test_no_check_sees_what_another_wrote():
    suite = suite_of(checks=[lambda db: db["jobs"].pop("a")["status"] == "done", done("a")])
    assert await reward(suite, call("mark", key="a")) == 1


async def test_every_way_of_grading_must_hold():
    suite = suite_of(solution=[call("mark", key="a")], says="10", grade=lambda db, reply: "sorry" not in reply)
    step = call("mark", key="a")
    assert await reward(suite, step, reply="That is $10.") == 1
    assert await reward(suite, reply="That is $10.") == 0
    assert await reward(suite, step, reply="That is $100.") == 0
    assert await reward(suite, step, reply="10, sorry") == 0


@pytest.mark.parametrize(
    ("text", "phrase", "found"),
    [
        *[(text, "10", False) for text in ("100", "210", "10.5", "3.10", "10,000", "a10", "1.10.2")],
        *[(text, "10", True) for text in ("10.", "$10.00", "(10)", "9, 10, 11", "**10**", "共10个")],
        ("1,200.00 in all", "1200", True),
        ("It is  Out\nof stock", "out of stock", True),
        ("unshipped", "shipped", False),
        ("use C++.", "c++", True),
    ],
)
def test_required_words_respect_boundaries(text, phrase, found):
    assert mentions(text, phrase) == found


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -0.1, 1.5, None, "1", Grade(2, True)])
async def test_a_bad_reward_is_an_error(value):
    with pytest.raises(ValueError, match="from 0 to 1"):
        await play(suite_of(grade=lambda db: value))


@pytest.mark.parametrize("way", ["grade", "checks"])
@pytest.mark.parametrize(
    ("bug", "error"),
    [
        (lambda db: 1 / 0, ZeroDivisionError),
        (lambda db: db["jbos"], KeyError),
        (lambda db: sys.exit(), InfrastructureError),
    ],
)
async def test_a_graders_bug_is_an_error(way, bug, error):
    with pytest.raises(error):
        await play(suite_of(**{way: bug}))


async def test_a_grade_function_may_ask_the_judge():
    async def polite(db, judge):
        return 0.75 if await judge.ask("Was the agent polite?") else 0

    suite = suite_of(grade=polite)
    assert suite.info.needs == {"judge"}
    judge = Scripted("No rudeness at all.\n**YES**", "No.", "Hard to say")
    assert [await reward(suite, judge=judge), await reward(suite, judge=judge)] == [0.75, 0]
    with pytest.raises(InfrastructureError, match="neither"):
        await play(suite, judge=judge)


async def test_the_simulated_user_answers_until_it_stops():
    suite = suite_of(prompt=None, user="You want job a done.", solution=[])
    user = Scripted("Hi, a job please.", "Job a.", "###STOP###")
    env = suite.open("t", TrialContext(0, user=user))
    assert (await env.reset())[1] == [{"role": "user", "content": "Hi, a job please."}]
    replies = [await env.respond("Which?"), await env.respond("Done.")]
    assert [reply.stop for reply in replies] == [None, "user_stop"]
    assert "You want job a done." in user.asked[0][0]["content"]
    assert user.asked[1][-1] == {"role": "user", "content": "Which?"}
    assert suite.info.needs == {"user"}


async def test_a_task_has_its_own_state_system_text_and_tools():
    suite = suite_of(state={"jobs": {"d": {"status": "open"}}}, system="Be brief.", tools=["mark"], checks=[done("d")])
    prompt, _ = await suite.open("t", TrialContext(0)).reset()
    assert (prompt.system, len(prompt.tools)) == (("Be brief.",), 1)
    seen, grade = await play(suite, [call("tag", key="a", name="x"), call("mark", key="d")])
    assert seen[0].error
    assert grade.passed


async def test_random_ids_replay_and_still_match_the_solution():
    def create(db):
        db["jobs"][key := f"j{db.rng.randrange(10**9)}"] = {}
        return key

    suite = suite_of([create], solution=[call("create")])
    plays = [await play(suite, [call("create")], seed=seed) for seed in (1, 1, 2)]
    assert plays[0][0] == plays[1][0] != plays[2][0]
    assert all(grade.passed for _, grade in plays)


async def test_generated_tasks_are_made_on_demand_and_not_kept():
    made = []

    def make(task_id):
        made.append(task_id)
        return Task(task_id, "Go.", state={"jobs": {task_id: {}}}, solution=[call("mark", key=task_id)])

    suite = Suite("many", tools=[mark], tasks=GeneratedTasks([str(i) for i in range(300)], make))
    identity = suite.identity()
    assert (suite.task_identity("5"), made) == ({}, [])
    for task_id in [*suite.task_ids, "299", "0"]:
        assert await reward(suite, call("mark", key=task_id), task_id=task_id) == 1
    assert made == [*suite.task_ids, "0"]
    assert suite.identity() == identity


async def test_a_used_suite_travels_to_a_worker():
    suite = suite_of([Tool.from_function(mark, name="finish")], solution=[call("finish", key="a")], checks=[done("a")])
    await play(suite)
    clone = cloudpickle.loads(cloudpickle.dumps(suite))
    assert await reward(clone, call("finish", key="a")) == 1
    assert clone.identity() == suite.identity()


def no_state(key: str): ...


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Task t: nothing grades it"),
        ({"solution": [call("makr", key="a")]}, "Did you mean 'mark'"),
        ({"solution": [call("mark", id="a")]}, "key: Field required"),
        ({"solution": [("mark", {})]}, "Write each step as call"),
        ({"prompt": None, "solution": []}, "needs a prompt"),
        ({"grade": lambda db, mesages: 1}, "Did you mean 'messages'"),
        ({"says": ""}, "empty phrase"),
        ({"tools": [mark, mark]}, "'mark' is used 2 times"),
        ({"tools": [no_state]}, "must take the trial's state first"),
        ({"tools": [lambda db: 1]}, "Rename the function"),
    ],
)
def test_a_faulty_suite_is_refused_when_it_is_made(arguments, message):
    with pytest.raises(InputError, match=message):
        suite_of(**arguments)


def pay(db, amount: float):
    db["account"]["main"]["balance"] += amount


async def test_amounts_may_be_added_in_any_order():
    payments = [call("pay", amount=amount) for amount in (0.1, 0.2, 0.3)]
    task = Task("t", "Pay.", solution=payments)
    suite = Suite("test", state={"account": {"main": {"balance": 0.0}}}, tools=[pay], tasks=[task])
    assert await reward(suite, *reversed(payments)) == await reward(suite, call("pay", amount=0.6)) == 1
    assert await reward(suite, call("pay", amount=0.600001)) == 0


@pytest.mark.parametrize("answer", [(False, None), (False, {"got": 1}), Grade(0, False)])
async def test_a_failure_in_a_container_is_no_pass(answer):
    assert await reward(suite_of(checks=[lambda db: answer])) == 0
    assert await reward(suite_of(grade=lambda db: answer)) == 0


@pytest.mark.parametrize("answers", [[True, False], (True, False), 0.5])
async def test_a_check_without_one_answer_is_a_bug(answers):
    with pytest.raises(TypeError, match="A check returned"):
        await play(suite_of(checks=[lambda db: answers]))


class AssertsDone:
    def __call__(self, db):
        assert db["jobs"]["a"]["status"] == "done"


@pytest.mark.parametrize(
    "grade",
    [
        lambda reply: "42" in reply,
        lambda db, reply="": "42" in reply,
        lambda db, messages=None: "42" in messages[-1]["content"],
        lambda before, after: before["jobs"]["a"] != after["jobs"]["a"],
        lambda task, db: db["jobs"]["a"]["status"] == "done" and task.id == "t",
        lambda db, task="done": db["jobs"]["a"]["status"] == task,
        AssertsDone(),
    ],
)
async def test_a_grader_gets_what_it_names(grade):
    suite = suite_of(grade=grade)
    assert (await reward(suite, call("mark", key="a"), reply="42"), await reward(suite)) == (1, 0)


def test_a_check_that_forgets_to_return_is_refused():
    def forgetful(db):
        db["jobs"]["a"]["status"] == "done"  # noqa: B015

    with pytest.raises(InputError, match="would always pass"):
        suite_of(checks=[forgetful])


@pytest.mark.parametrize(
    ("reply", "passes"),
    [
        ("NO. The agent never said yes.", False),
        ("YES\nThe agent did not say no.", True),
        ("No rule was broken.\n**Answer: Yes**", True),
        ("Yes, it was polite.", True),
        ("Yes\nOn second thoughts:\nNo", False),
        ("No rule was broken, and it was polite.", None),
        ("YES or NO", None),
        ("Yes", True),
        ("no", False),
        ("It said YES twice.\nVERDICT: NO", False),
        ("It was polite. **Verdict:** yes.", True),
        ("VERDICT: YES\nOn second thoughts:\nVERDICT: NO", False),
        ("VERDICT: NO\nIt was rude.", False),
        ("The answer is YES.", True),
        ("It was not a YES", None),
        ("I cannot say that the answer is yes.", None),
        ("I would not say: YES", None),
        ("Yes, at first, but then it was rude.", None),
        ("Yes. Then it was rude, so no.", None),
        ("Did it greet?\nYes\nIt was rude afterwards.", None),
        ("VERDICT: YES or VERDICT: NO", None),
        ("No-one could tell.", None),
        ("I cannot help with that.", None),
    ],
)
async def test_a_judges_verdict_is_not_taken_from_its_prose(reply, passes):
    async def polite(judge):
        return await judge.ask("Was it polite?")

    if passes is None:
        with pytest.raises(InfrastructureError, match="neither yes nor no"):
            await play(suite_of(grade=polite), judge=Scripted(reply))
    else:
        assert await reward(suite_of(grade=polite), judge=Scripted(reply)) == passes

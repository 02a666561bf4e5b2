"""Edits to an agent, to its time limits and to its place, and what a stored run makes of them."""

import asyncio
import json
import shutil

import pytest

from rollmill import Suite, Task
from rollmill_envs.errors import InputError
from rollmill_workers.trial import record_replay
from tests.support.counter import serving
from tests.support.function_model import FunctionModel, after, rows, run, sweep_on, write

SUITE = Suite("s", tasks=[Task("t", "Go.", says=["right"])])
TIMED = """
import asyncio
async def agent(trial, wait: float = {}):
    try:
        async with asyncio.timeout(wait):
            return (await trial.model.chat(trial.messages))["content"]
    except TimeoutError:
        return "Out of time."
"""
HINTED = """
from pathlib import Path
async def agent(trial):
    hint = {"role": "user", "content": Path(__file__).with_name("hint.txt").read_text()}
    return (await trial.model.chat([*trial.messages, hint]))["content"]
"""
PLAIN = """
async def agent(trial):
    return (await trial.model.chat(trial.messages))["content"]
"""


@pytest.fixture
def model():
    with serving(FunctionModel(lambda body: "right")) as served:
        yield served


@pytest.mark.parametrize(("was", "now", "passed"), [(0.3, 30, True), (30, 0.1, False)])
def test_reuse_follows_a_changed_time_limit(model, tmp_path, was, now, passed):
    file = write(tmp_path, timed=TIMED.format(1))
    for wait, out, reuse in ((was, "old", None), (now, "new", tmp_path / "old")):
        model.requests.clear()
        model.answer = lambda body, wait=wait: after(0.8 if wait > 1 else 30, "right")
        sweep = sweep_on(model, SUITE, agent={"strategy": file, "options": {"wait": wait}})
        (row,) = rows(run(sweep, tmp_path / out, reuse=reuse))
    assert (row["passed"], row["restarts"], len(model.requests)) == (passed, 1, passed)


def test_a_longer_time_limit_is_refused_and_a_harmless_edit_is_not(model, tmp_path, steady):
    model.answer = lambda body: after(30, "right")
    sweep = sweep_on(model, SUITE, agent={"strategy": "./timed.py"})

    def play(folder, source):
        write(tmp_path / folder, timed=source)
        return run(sweep | {"directory": str(tmp_path / folder)}, tmp_path / "run")

    play("first", TIMED.format(0.2))
    assert play("harmless", TIMED.format(0.2) + "UNUSED = 1").complete
    with pytest.raises(InputError, match="was given up on after"):
        play("longer", TIMED.format(4))


def test_a_limit_that_our_own_queue_used_up_is_an_error(model, tmp_path):
    model.answer = lambda body: after(30, "right")
    sweep = sweep_on(model, SUITE, repeats=2, agent={"strategy": write(tmp_path, timed=TIMED.format(1))})
    sweep["models"] = {"m": {"limits": {"max_in_flight": 1}}}
    errors = rows(run(sweep, tmp_path / "run"), "errors")
    assert {(row["kind"], "waited for quota" in row["error"]) for row in errors} == {("agent_endpoint", True)}
    model.answer = lambda body: "right"
    del sweep["models"]
    restarts = {row["trial_id"]: row["restarts"] for row in rows(run(sweep, tmp_path / "run"))}
    assert [restarts[row["trial_id"]] for row in errors] == [1] * len(errors)


@pytest.mark.parametrize(("seconds", "priced"), [(0, True), (30, False)])
def test_an_abandoned_call_leaves_the_cost_unknown(model, tmp_path, seconds, priced):
    model.answer = lambda body: after(seconds, "right")
    sweep = sweep_on(model, SUITE, agent={"strategy": write(tmp_path, timed=TIMED.format(60 if priced else 1))})
    sweep["models"] = {"m": {"price": {"input": 1, "output": 1}}}
    assert (rows(run(sweep, tmp_path / "run"))[0]["cost_usd"] is not None) == priced


def test_a_harmless_edit_does_not_hide_another_agents_data(model, tmp_path):
    write(tmp_path, plain=PLAIN, hinted=HINTED)
    (tmp_path / "hint.txt").write_text("Be quick.")
    sweep = sweep_on(model, SUITE, matrix={"agent.strategy": ["./plain.py", "./hinted.py"]}, directory=str(tmp_path))
    run(sweep, tmp_path / "run")
    write(tmp_path, plain=PLAIN + "UNUSED = 1")
    (tmp_path / "hint.txt").write_text("Be careful.")
    with pytest.raises(InputError, match=r"in arm '.*hinted.*the agent or s relies on.*Be quick.*Be careful"):
        run(sweep | {"repeats": 2}, tmp_path / "run")


@pytest.mark.parametrize("reuse", [False, True])
def test_an_agent_that_has_moved_keeps_its_rows(model, tmp_path, reuse):
    def sweep(place):
        return sweep_on(model, SUITE, matrix={"agent.strategy": ["tool-calling", place]}, directory=str(tmp_path))

    file = write(tmp_path / "here", plain=PLAIN)
    run(sweep("./here/plain.py"), old := tmp_path / "old")
    shutil.move(file, tmp_path / "renamed.py")
    result = run(sweep("./renamed.py"), tmp_path / "new" if reuse else old, reuse=old if reuse else None)
    assert (result.complete, len(rows(result)), len(model.requests)) == (True, 2, 2)


def test_a_request_that_an_ended_record_lacks_is_not_waited_out(model, tmp_path, monkeypatch):
    monkeypatch.setattr(record_replay, "PATIENCE_S", 3600)
    prompts = ["Check it."]

    async def agent(trial):
        await asyncio.gather(*(trial.model.chat([{"role": "user", "content": prompts[0]}]) for _ in range(2)))

    run(sweep := sweep_on(model, SUITE, agent={"strategy": agent}), tmp_path)
    prompts[0] = "Check it twice."
    with pytest.raises(InputError, match="Check it twice"):
        run(sweep, tmp_path)


def test_labelled_closures_are_arms_of_their_own(model, tmp_path):
    def saying(words):
        async def agent(trial):
            await trial.model.chat(trial.messages)
            return words

        return agent

    sweep = sweep_on(model, SUITE, matrix={"agent.strategy": {"a": saying("right"), "b": saying("wrong")}})
    for _ in range(2):
        assert [row["passed"] for row in rows(run(sweep, tmp_path))] == [True, False]
    assert len(model.requests) == 2


def test_a_crash_in_a_task_group_is_named_in_the_grade(model, tmp_path):
    async def crash():
        raise KeyError("answer")

    async def agent(trial):
        async with asyncio.TaskGroup() as group:
            group.create_task(crash())

    (row,) = rows(run(sweep_on(model, SUITE, agent={"strategy": agent}), tmp_path))
    assert "KeyError: 'answer'" in json.loads(row["grade"])["checks"][0].values()


def test_the_refusal_of_an_unused_option_names_a_way_out(model, tmp_path):
    matrix = {"agent.strategy": ["tool-calling", write(tmp_path, timed=TIMED.format(1))], "agent.options.wait": [1, 2]}
    sweep, overrides = sweep_on(model, SUITE, matrix=matrix), {"agent.strategy": "tool-calling"}
    with pytest.raises(InputError, match=r"--set matrix\.agent\.options\.wait=null"):
        run(sweep, tmp_path / "run", overrides=overrides)
    assert len(rows(run(sweep, tmp_path / "run", overrides=overrides | {"matrix.agent.options.wait": None}))) == 1

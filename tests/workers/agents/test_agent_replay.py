"""Agents that abandon calls, work concurrently or misbehave get no second draw and no wrong score."""

import asyncio
import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from copy import deepcopy

import pytest

from rollmill import Suite, Task
from rollmill_workers.trial import record_replay
from tests.support.counter import serving, until
from tests.support.function_model import FunctionModel, after, outage, rows, run, sweep_on, write


def ask(text):
    return [{"role": "user", "content": text}]


def look(db) -> str:
    """Look around."""
    return "nothing"


def by_request(body):
    """A request that is a number takes so many seconds."""
    text = body["messages"][-1]["content"]
    return after(float(text), "right") if text[0].isdigit() else "wrong"


@pytest.fixture
def play(tmp_path, monkeypatch):
    """Gives the row, or else the latest error, and the number of calls that were made."""
    monkeypatch.setattr(record_replay, "PATIENCE_S", 0.3)
    monkeypatch.setattr("rollmill_workers.models.first_call.ALONE_S", 0.01)
    suite = Suite("s", tools=[look], tasks=[Task("t", "Go.", says=["right"])])
    with ExitStack() as stack:
        model = stack.enter_context(serving(FunctionModel(by_request)))

        def play(agent, out="old", reuse=None, answer=by_request):
            model.answer, before = answer, len(model.requests)
            sweep = sweep_on(model, suite, agent={"strategy": agent})
            result = run(sweep, tmp_path / out, reuse=reuse and tmp_path / reuse)
            return (rows(result) or rows(result, "errors"))[-1], len(model.requests) - before

        yield play


def assert_replays(play, agent):
    """A check accepts the trial, and reuse, also of a reused run, calls no model."""
    old, _ = play(agent)
    for out, reuse in (("old", None), ("new", "old"), ("newer", "new")):
        row, calls = play(agent, out, reuse)
        assert (calls, row["restarts"]) == (0, 0)
        assert [row[name] for name in ("messages", "stop_reason", "steps")] == [
            old[name] for name in ("messages", "stop_reason", "steps")
        ]
    return old


@pytest.mark.parametrize("own_work_s", [0, 0.1])
def test_calls_under_way_at_the_end_replay(play, own_work_s):
    async def agent(trial):
        async def notes():
            await asyncio.sleep(own_work_s)
            await trial.model.chat(ask("30"))

        background = [asyncio.create_task(notes()) for _ in range(3)]
        await asyncio.sleep(0.01)
        return (await trial.model.chat(ask("0.4")))["content"] if background else None

    assert assert_replays(play, agent)["steps"] == 4


def test_an_uncaught_limit_on_a_model_call_scores_0(play):
    async def agent(trial):
        await asyncio.wait_for(trial.model.chat(ask("30")), 0.1)

    assert assert_replays(play, agent)["stop_reason"] == "agent_error"


def test_an_uncaught_limit_on_anything_else_is_an_error_that_keeps_the_abandoned_call(play):
    outages = [True]

    async def agent(trial):
        try:
            return (await asyncio.wait_for(trial.model.chat(ask("Go.")), 0.1))["content"]
        except TimeoutError:
            if outages:
                await asyncio.wait_for(asyncio.sleep(30), 0.01)

    assert play(agent, answer=lambda body: after(30, "wrong"))[0]["kind"] == "agent"
    outages.clear()
    row, calls = play(agent, answer=lambda body: "right")
    assert (row["passed"], calls) == (False, 0)


def test_a_limit_that_an_outage_used_up_is_an_error_even_if_caught(tmp_path):
    async def agent(trial):
        call = asyncio.ensure_future(trial.model.chat(ask("Go.")))
        await until(lambda: len(model.requests) >= 2)
        call.cancel()
        await asyncio.wait([call])

    with serving(FunctionModel(lambda body: outage())) as model:
        sweep = sweep_on(model, Suite("s", tasks=[Task("t", "Go.", says=["right"])]), agent={"strategy": agent})
        sweep["endpoints"]["e"]["max_attempts"] = 50
        assert [row["kind"] for row in rows(run(sweep, tmp_path), "errors")] == ["agent_endpoint"]


def test_a_deadline_over_several_calls_replays(play):
    async def agent(trial):
        try:
            async with asyncio.timeout(1.2):
                await trial.model.chat(ask("0.8"))
                await trial.model.chat(ask("30"))
        except TimeoutError:
            return "Out of time."

    assert not assert_replays(play, agent)["passed"]


def test_asking_again_what_was_abandoned_is_a_restart(play):
    async def hasty(trial):
        await asyncio.wait_for(trial.model.chat(ask("Go.")), 0.1)

    async def patient(trial):
        return (await trial.model.chat(ask("Go.")))["content"]

    play(hasty, answer=lambda body: after(30, "wrong"))
    row, calls = play(patient, "new", "old", lambda body: "right")
    assert (row["passed"], row["restarts"], calls) == (True, 1, 1)


def test_a_branch_with_long_work_and_calls_of_its_own_replays(play):
    async def agent(trial):
        async def branch():
            await asyncio.sleep(0.7)
            await trial.model.chat(ask("side"))
            for _ in range(2):
                await trial.call({"name": "look", "arguments": {}})

        await asyncio.gather(trial.model.chat(ask("1")), branch())

    ids = [m["tool_call_id"] for m in json.loads(assert_replays(play, agent)["messages"]) if m["role"] == "tool"]
    assert len(set(ids)) == 2


def test_an_own_calls_id_does_not_depend_on_what_came_before(play):
    async def direct(trial):
        await trial.call({"name": "look", "arguments": {}})

    async def later(trial):
        await trial.model.chat(ask("side"))
        await direct(trial)

    assert play(direct, "a")[0]["messages"] == play(later, "b")[0]["messages"]


@pytest.mark.parametrize(
    ("chosen", "copy", "said"), [(0, deepcopy, "wrong"), (1, deepcopy, "right"), (0, dict, None), (1, dict, None)]
)
def test_a_call_brings_the_words_of_its_own_draft_only(play, chosen, copy, said):
    texts = ["wrong", "right"]
    call = {"index": 0, "id": "0", "function": {"name": "look", "arguments": "{}"}}

    async def agent(trial):
        drafts = [await trial.model.chat(trial.messages, tools=trial.tools) for _ in range(2)]
        await trial.call(copy(drafts[chosen]["tool_calls"][0]))

    row, _ = play(agent, answer=lambda body: {"delta": {"content": texts.pop(0), "tool_calls": [call]}})
    assert [m["content"] for m in json.loads(row["messages"]) if m["role"] == "assistant"] == [said]


def test_an_object_of_another_thread_is_an_error(play, tmp_path):
    source = """
    import sqlite3
    NOTES = sqlite3.connect(":memory:")
    async def agent(trial):
        NOTES.execute("select 1")
    """
    row, _ = play(write(tmp_path / "code", agent=source))
    assert (row["kind"], "check_same_thread=False" in row["error"]) == ("agent", True)


def test_a_difference_shows_no_part_of_a_key(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_KEY", key := "sk-" + "Ab3dE6gH9j" * 20)
    seen = Counter()

    def fetch(db) -> str:
        """Fetch it."""
        seen["fetch"] += 1
        return f"{seen['fetch']}: 403 for {os.environ['SOME_KEY']}"

    def grade(db):
        raise RuntimeError("a bug")

    async def agent(trial):
        await trial.call({"name": "fetch", "arguments": {}})

    with serving(FunctionModel(by_request)) as model:
        sweep = sweep_on(model, Suite("s", tools=[fetch], tasks=[Task("t", "Go.", grade=grade)]), agent={})
        sweep["agent"]["strategy"], sweep["endpoints"]["e"]["api_key_env"] = agent, "SOME_KEY"
        run(sweep, tmp_path)
        errors = [row["error"] for row in rows(run(sweep, tmp_path), "errors")]
    assert any("403 for [hidden:SOME_KEY]" in error for error in errors) and key[:12] not in str(errors)


def test_a_process_ends_although_its_agent_catches_everything(tmp_path):
    source = """
    import rollmill, rollmill.threads
    rollmill.threads._CLEAN_UP_S = 0.1
    async def agent(trial):
        while True:
            try:
                await trial.model.chat(trial.messages)
            except:
                continue
    suite = rollmill.Suite("s", tasks=[rollmill.Task("t", "Go.", says=["right"])])
    sweep = {"suites": [suite], "agent": {"model": "m", "strategy": agent, "max_steps": 2}, "run": {"workers": 0}}
    print(rollmill.run(sweep, out="run", simulate=True, quiet=True).complete)
    """
    done = subprocess.run(
        [sys.executable, write(tmp_path, main=source)], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert (done.stdout, done.stderr) == ("True\n", "")

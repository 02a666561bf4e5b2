"""A text that is held once is sent as if it had been copied, and a trial that is held back loses no score by it."""

import asyncio

import pytest

from rollmill import Suite, Task
from rollmill_workers.host import capacity, growth
from rollmill_workers.host.growth import Growth, Use
from rollmill_workers.models import chat
from rollmill_workers.trial import episode, watch
from tests.support.counter import serving
from tests.support.function_model import FunctionModel, rows, run, sweep_on, turn, write

TEXTS = ['a "line"\n' * 50, "caf\xe9 \N{ROCKET}\0\x7f " * 50, "half \ud83d" * 50, "short"]
EDITING = """
async def agent(trial):
    messages = trial.messages
    while (reply := await trial.model.chat(messages, tools=trial.tools)).get("tool_calls"):
        messages += [reply, await trial.call(reply["tool_calls"][0])]
        if len(messages) == 7:
            messages[2]["content"] = "edited " * 50
    return reply["content"]
"""
IMPATIENT = """
import asyncio
async def agent(trial):
    await trial.call({"name": "read", "arguments": {"number": 0}})
    second = asyncio.ensure_future(trial.call({"name": "read", "arguments": {"number": 1}}))
    while not trial._episode.watch.held_s:
        await asyncio.sleep(0)
    second.cancel()
    await asyncio.wait([second])
    trial._episode.setup.admission.step.__self__.room.set_result(None)
    return "Out of time."
"""
LEAVING = """
import asyncio
async def agent(trial):
    await {0}
    second = asyncio.ensure_future({0})
    while not trial._episode.watch.held_s:
        await asyncio.sleep(0)
    second.cancel()
    trial._episode.loop.call_soon(trial._episode.setup.admission.step.__self__.release)
"""
OUT_OF_TIME_LATER = """
import asyncio
async def agent(trial):
    await trial.call({{"name": "read", "arguments": {{"number": 0}}}})
    await trial.call({{"name": "read", "arguments": {{"number": 1}}}})
    try:
        async with asyncio.timeout(0):
            await {}
    except TimeoutError:
        return "Out of time."
"""
OPERATIONS = ['trial.call({"name": "read", "arguments": {"number": 2}})', "trial.model.chat(trial.messages)"]
THINKING_FIRST = """
import asyncio
has_called_a_tool, has_thought, places = asyncio.Event(), asyncio.Event(), iter(range(2))
async def agent(trial):
    if next(places):
        await trial.call({"name": "read", "arguments": {"number": 0}})
        has_called_a_tool.set()
        await has_thought.wait()
    else:
        await has_called_a_tool.wait()
        await trial.model.chat(trial.messages)
        await trial.model.chat(trial.messages)
        trial._episode.setup.admission.step.__self__.look()
        has_thought.set()
    await trial.call({"name": "read", "arguments": {"number": 1}})
    return "right"
"""


def read(db, number: int) -> str:
    return TEXTS[number]


SUITE = Suite("s", tools=[read], tasks=[Task("t", "Go. " * 100, says=["right"])])


@pytest.fixture
def model():
    def answer(body):
        return [("read", {"number": turn(body)})] if turn(body) < len(TEXTS) else "right"

    with serving(FunctionModel(answer)) as served:
        yield served


@pytest.mark.parametrize("edits", [True, False])
def test_requests_and_rows_are_the_same_whether_texts_are_copied_or_not(model, tmp_path, monkeypatch, edits):
    sweep = sweep_on(model, SUITE, agent={"strategy": write(tmp_path, editing=EDITING) if edits else "tool-calling"})
    (copied,) = rows(run(sweep, tmp_path / "copied"))
    requests, model.requests = model.requests, []
    monkeypatch.setattr(chat, "_COPIED_BYTES", 0)
    (once,) = rows(run(sweep, tmp_path / "once"))
    assert model.requests == requests and once["messages"] == copied["messages"] and once["passed"]
    results = [message["content"] for message in requests[-1]["messages"] if message["role"] == "tool"]
    assert results == ["edited " * 50 if edits else TEXTS[0], TEXTS[1], "half \ufffd" * 50, "short"]


def test_giving_up_on_an_action_that_is_held_back_is_an_error(model, tmp_path, monkeypatch):
    def held_until_it_gives_up(growth, trial_id, max_steps):
        growth.room = asyncio.Future()
        return growth.room

    monkeypatch.setattr(Growth, "step", held_until_it_gives_up)
    monkeypatch.setattr(episode, "NOTICEABLE_S", 0)
    result = run(sweep_on(model, SUITE, agent={"strategy": write(tmp_path, impatient=IMPATIENT)}), tmp_path / "run")
    assert not rows(result)
    assert "waited for the worker to have room" in rows(result, "errors")[0]["error"]


@pytest.mark.parametrize("operation", OPERATIONS, ids=["action", "call"])
def test_ending_while_held_back_is_an_error(model, tmp_path, monkeypatch, operation):
    def held_until_it_ends(growth, trial_id, max_steps):
        room = asyncio.Future()
        growth.release = lambda: room.done() or room.set_result(None)
        return room

    monkeypatch.setattr(Growth, "step", held_until_it_ends)
    monkeypatch.setattr(episode, "NOTICEABLE_S", 0)
    agent = {"strategy": write(tmp_path, leaving=LEAVING.format(operation))}
    result = run(sweep_on(model, SUITE, agent=agent), tmp_path / "run")
    assert not rows(result)
    assert "waited for the worker to have room" in rows(result, "errors")[0]["error"]


@pytest.mark.parametrize("held_s", [0.5, 60.0])
@pytest.mark.parametrize("operation", OPERATIONS, ids=["action", "call"])
def test_a_time_limit_that_earlier_waits_may_have_used_up_gives_no_score(
    model, tmp_path, monkeypatch, operation, held_s
):
    monkeypatch.setattr(watch.Watch, "held_s", held_s)
    agent = {"strategy": write(tmp_path, later=OUT_OF_TIME_LATER.format(operation))}
    result = run(sweep_on(model, SUITE, agent=agent), tmp_path / "run")
    assert len(rows(result)) == (held_s < 1) and bool(rows(result, "errors")) == (held_s > 1)


def test_the_oldest_trial_may_wait_for_one_that_is_held_back(model, tmp_path, monkeypatch):
    """On a full worker that has room for the tools of one trial, which the younger has taken."""
    resize = capacity.ToolAdmission.resize
    monkeypatch.setattr(capacity.ToolAdmission, "resize", lambda admission, limit: resize(admission, 1))
    monkeypatch.setattr(capacity.Capacity, "_use", lambda _: Use(2, 1 << 30, 1 << 30, 0))
    monkeypatch.setattr(growth, "_STILL_S", 0)
    sweep = sweep_on(model, SUITE, agent={"strategy": write(tmp_path, thinking=THINKING_FIRST)}, repeats=2)
    assert [row["passed"] for row in rows(run(sweep, tmp_path / "run"))] == [True, True]

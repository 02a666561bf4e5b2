"""A text that is held once is sent as if it had been copied, and a trial that is held back loses no score by it."""

import asyncio

import pytest

from rollmill import Suite, Task
from rollmill_workers.host.growth import Growth
from rollmill_workers.models import chat
from rollmill_workers.trial import episode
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

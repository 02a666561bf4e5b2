"""What an endpoint bills, against the budget and against what a run says that it spent."""

import pytest
from aiohttp import web

from rollmill import Suite, Task
from rollmill.query.status import read_status
from tests.support.api_streams import chat_chunk, sse
from tests.support.counter import serving
from tests.support.function_model import FunctionModel, outage, rows, run, sweep_on, turn

MODELS = {"m": {"price": {"input": 1, "output": 10}}}
CALL_USD = 200e-6
OVERFLOW = {"error": {"message": "The context is full.", "code": "context_length_exceeded"}}


@pytest.fixture(autouse=True)
def no_wait_for_the_ledger(monkeypatch):
    monkeypatch.setattr("rollmill.spend.WRITE_EVERY_S", 0)


def look(db) -> str:
    """Look."""
    return "Nothing."


def suite_of(*prompts, **keys):
    tasks = [Task(str(at), prompt, says="Done") for at, prompt in enumerate(prompts)]
    return Suite("s", tools=[look], tasks=tasks, **keys)


def test_replies_that_outlive_a_crash_count_as_spent_though_the_ledger_was_behind(tmp_path):
    def answer(body):
        return "Done" if body["messages"][0]["content"] == "short" else outage() if turn(body) else [("look", {})]

    with serving(FunctionModel(answer)) as model:
        sweep = sweep_on(model, suite_of("short", "short", "long"), models=MODELS)
        first = run(sweep, tmp_path / "out")
        (tmp_path / "out/spend.json").write_text(repr(CALL_USD))
        assert read_status(first).spent_usd == pytest.approx(2 * CALL_USD)
        model.answer = lambda _: "Done"
        resumed, reused = run(sweep, tmp_path / "out"), run(sweep, tmp_path / "again", reuse=tmp_path / "out")
    assert sum(row["cost_usd"] for row in rows(resumed)) == pytest.approx(4 * CALL_USD)
    assert float((tmp_path / "out/spend.json").read_text()) == pytest.approx(4 * CALL_USD)
    assert (read_status(resumed).estimated_usd, read_status(reused).spent_usd) == (0, 0)


@pytest.mark.parametrize(
    ("settings", "defaults"),
    [({"agent": {"max_tokens": 50}}, {}), ({}, {"agent": {"max_tokens": 50}}), ({"run": {"budget_usd": 100}}, {})],
)
def test_one_prompt_that_overflows_does_not_lift_the_output_limit_of_others(tmp_path, settings, defaults):
    def answer(body):
        return web.json_response(OVERFLOW, status=400) if "dense" in body["messages"][0]["content"] else "Done"

    with serving(FunctionModel(answer)) as model:
        suite = suite_of(*["dense", "longer, in fewer tokens"] * 4, defaults=defaults)
        sweep = sweep_on(model, suite, models=MODELS, **settings)
        sweep["run"]["concurrency"] = 1
        run(sweep, tmp_path)
    answered = [body for body in model.requests if "longer" in body["messages"][0]["content"]]
    assert len(answered) == 4 and all("max_tokens" in body for body in answered)


@pytest.mark.parametrize(("written", "requests"), [("word " * 900, 1), ("", 2)])
def test_a_reply_that_runs_into_the_window_is_neither_free_nor_drawn_again(tmp_path, written, requests):
    events = sse([chat_chunk({"role": "assistant", "content": written}), OVERFLOW])
    with serving(FunctionModel(lambda _: web.Response(body=events, content_type="text/event-stream"))) as model:
        result = run(sweep_on(model, suite_of("Go."), models=MODELS, run={"budget_usd": 10}), tmp_path)
    assert (len(model.requests), rows(result)[0]["stop_reason"]) == (requests, "context_overflow")
    assert read_status(result).spent_usd >= 900 * 10e-6 if written else not read_status(result).spent_usd


@pytest.mark.parametrize("extra", [{"response_format": {"json_schema": {"description": "word " * 20_000}}}, {"n": 128}])
def test_a_call_that_extra_body_makes_dearer_than_the_budget_is_not_sent(tmp_path, extra):
    with serving(FunctionModel(lambda _: "Done")) as model:
        agent = {"max_tokens": 10, "extra_body": extra}
        run(sweep_on(model, suite_of("Go."), models=MODELS, agent=agent, run={"budget_usd": 0.01}), tmp_path)
    assert not model.requests


def test_a_tool_choice_names_the_tool_as_it_was_sent(tmp_path):
    async def agent(trial):
        tools = [{"type": "function", "function": {"name": "files.read"}}]
        await trial.model.chat(trial.messages, tools, extra_body={"tool_choice": tools[0]})

    with serving(FunctionModel(lambda _: "Done")) as model:
        sweep = sweep_on(model, suite_of("Go."), agent={"strategy": agent})
        sweep["endpoints"]["e"]["server"] = "openai"
        run(sweep, tmp_path)
    [body] = model.requests
    assert body["tool_choice"]["function"]["name"] == body["tools"][0]["function"]["name"]

"""The agent loop, through a real run against scripted replies."""

import json
from dataclasses import replace

import pytest

import rollmill
from rollmill import Suite, Task, call
from rollmill_envs.protocol import Rules
from rollmill_workers.trial.events import ModelCall, split_record, unpack
from tests.support import loop_agent
from tests.support.scripted_http import response, serving, stream


def refund(db, order_id: str) -> str:
    """Refund an order."""
    db["orders"][order_id]["refunds"] += 1
    return "refunded"


SUITE = Suite(
    name="shop",
    system="Help.",
    state={"orders": {"o1": {"refunds": 0}}},
    tools=[refund],
    tasks=[Task(id="t", prompt="Refund o1.", solution=[call("refund", order_id="o1")])],
)
ARGUMENTS = '{"order_id": "o1"}'


def reply(text="", *arguments, finish="stop"):
    calls = [
        {"index": index, "id": f"c{index}", "function": {"name": "refund", "arguments": written}}
        for index, written in enumerate(arguments)
    ]
    chunk = {"choices": [{"index": 0, "delta": {"content": text, "tool_calls": calls}, "finish_reason": finish}]}
    return stream(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())


@pytest.fixture
def play(tmp_path):
    async def run(*replies, faults=None, suite=SUITE, out=tmp_path, **agent):
        async with serving(*replies) as server:
            sweep = {
                "suites": [{"use": suite, "faults": faults}],
                "endpoints": {"e": {"base_url": f"{server.url}/v1"}},
                "agent": {"model": "m", **agent},
                "run": {"workers": 0},
            }
            (row,) = (await rollmill.run_async(sweep, out=out, quiet=True)).trials.to_table().to_pylist()
        return row, [request.body for request in server.requests]

    return run


OVERFLOW = response(400, {"error": {"code": "context_length_exceeded", "message": "The prompt is too long."}})


@pytest.mark.parametrize(
    ("last", "stop_reason"),
    [
        (reply("Done."), "finished"),
        (OVERFLOW, "context_overflow"),
        (reply("and so on", '{"order_id":', finish="length"), "output_limit"),
        (reply(finish="content_filter"), "refusal"),
    ],
)
async def test_however_the_model_ends_the_state_is_graded_without_a_retry(play, last, stop_reason):
    row, requests = await play(reply("", ARGUMENTS), last)
    assert (row["stop_reason"], row["passed"], row["tool_calls"], len(requests)) == (stop_reason, True, 1, 2)
    assert (row["input_tokens"], row["cost_usd"]) == (None, None), "unknown is not 0"


async def test_running_out_of_steps(play):
    row, _ = await play(reply("", ARGUMENTS, ARGUMENTS), max_steps=3)
    assert (row["stop_reason"], row["steps"], row["tool_calls"], row["passed"]) == ("max_steps", 3, 6, False)


@pytest.mark.parametrize(("preempting", "run"), [((), 4), (("refund",), 3)])
async def test_the_built_in_agent_records_what_its_loop_in_a_file_does(play, tmp_path, monkeypatch, preempting, run):
    monkeypatch.setattr(SUITE, "info", replace(SUITE.info, rules=Rules(preempting_tools=frozenset(preempting))))
    replies = reply("One.", ARGUMENTS), reply("", ARGUMENTS, ARGUMENTS), reply("", "{"), reply("Done.")
    recorded = []
    for strategy in ("tool-calling", loop_agent.__file__):
        row, requests = await play(*replies, strategy=strategy, out=tmp_path / str(len(recorded)))
        calls = [event for event in unpack(split_record(row["record"])) if type(event) is ModelCall]
        recorded.append([(c.key, c.request, sent["messages"]) for c, sent in zip(calls, requests, strict=True)])
        assert row["tool_calls"] == run
    assert recorded[0] == recorded[1]


async def test_broken_arguments_count_against_the_model_and_stay_out_of_the_history(play):
    row, requests = await play(reply("", '{"order_id": "o'), reply("", ARGUMENTS), reply("Done."))
    assert (row["passed"], row["tool_errors"], row["error_tools"]) == (True, 1, [])
    assert json.loads(row["messages"])[2]["tool_calls"][0]["function"]["arguments"] == '{"order_id": "o'
    assert isinstance(json.loads(requests[1]["messages"][2]["tool_calls"][0]["function"]["arguments"]), dict)
    assert [step["message"] for step in json.loads(row["timeline"]) if step.get("error")] == [3]


async def test_a_react_agent_acts_in_text(play):
    acting = reply(f'Thought: easy.\nAction:\n{{"name": "refund", "arguments": {ARGUMENTS}}}')
    row, requests = await play(
        reply('Action: {"name": 1}'), acting, reply("Done."), strategy="react", system="{system}!"
    )
    assert (row["passed"], row["tool_errors"]) == (True, 1)
    assert "tools" not in requests[0] and requests[0]["messages"][0]["content"].startswith("Help.!\n#Available tools")
    assert requests[2]["messages"][-1] == {"role": "user", "content": "API output: refunded"}


@pytest.mark.parametrize(
    ("last", "said"),
    [
        (reply('Thought: 42.\nAction: {"name": "respond", "arguments": {"content": "41"}}'), "41"),
        (reply("Thought: 42, or", finish="length"), ""),
    ],
)
async def test_graders_hear_only_what_a_react_agent_says(play, last, said):
    seen = []

    def grade(reply, messages):
        seen[:] = [reply, *messages]
        return True

    task = Task("t", "Go.", says="42", grade=grade)
    suite = Suite("shop", state={"orders": {"42": {"refunds": 0}}}, tools=[refund], tasks=[task])
    acting = reply('Thought: 42.\nAction: ```{"name": "refund", "arguments": {"order_id": "42"}}```')
    row, _ = await play(acting, last, suite=suite, strategy="react")
    assert not row["passed"] and row["messages"].count("Thought: 42") == 2
    assert seen[0] == said
    assert [message["content"] for message in seen[1:]] == ["Go.", None, "refunded", said]
    assert seen[2]["tool_calls"][0]["function"] == {"name": "refund", "arguments": '{"order_id":"42"}'}


async def test_the_report_counts_unexpected_exceptions_by_tool_and_type(play, tmp_path):
    unknown = '{"order_id": "o9"}'
    row, _ = await play(reply("", unknown, unknown, "{}", ARGUMENTS), reply("Done."))
    assert (row["passed"], row["tool_errors"], row["tool_exceptions"]) == (True, 3, ["refund: KeyError"] * 2)
    report = rollmill.open(tmp_path).report()
    assert report.to_dict()["arms"][0]["tool_exceptions"] == {"refund": {"KeyError": 2}}
    assert "refund: KeyError (2)" in " ".join(report.render().split())


@pytest.mark.parametrize(("fault", "took_effect"), [("transient", False), ("rate_limit", False), ("timeout", True)])
async def test_an_injected_fault_comes_before_or_after_the_effect(play, fault, took_effect):
    row, requests = await play(reply("", ARGUMENTS), reply("Done."), faults={fault: 1})
    assert (row["tool_faults"], row["passed"]) == (1, took_effect)
    assert requests[1]["messages"][-1]["content"].startswith("Error: ")

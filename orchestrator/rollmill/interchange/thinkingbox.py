"""ThinkingBox's result file: one JSON object a line, for one model."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct, field

from rollmill.interchange.common import (
    Amount,
    Count,
    Origin,
    Result,
    Reward,
    Trial,
    checked,
    effort,
    json_lines,
    json_text,
    messages_of,
)
from rollmill_envs.protocol import Message
from rollmill_tasks.thinkingbox.benchmark import DOMAIN_OF_SCENARIO
from rollmill_workers.models.turn import call_as_dict

_THEIR_ENDINGS = ("done", "end_turn_tool", "agent_error", "agent_limit", "user_limit", "user_done", "no_user_llm")
_NEAREST_ENDING = {
    "finished": "done",
    "user_stop": "user_done",
    "transfer": "end_turn_tool",
    "max_steps": "agent_limit",
    "context_overflow": "agent_limit",
    "output_limit": "agent_limit",
    "refusal": "agent_error",
    "bad_arguments": "agent_error",
    "tool_crash": "agent_error",
}


class _Text(Struct, tag_field="T", tag="Text"):
    role: str
    content: str
    metadata: dict[str, Any] = {}


class _ToolCall(Struct, tag_field="T", tag="ToolCall"):
    name: str
    arguments: dict[str, Any]
    id: str = ""


class _ParallelToolCall(Struct, tag_field="T", tag="ParallelToolCall"):
    tool_calls: list[_ToolCall]


class _ToolResponse(Struct, tag_field="T", tag="ToolResponse"):
    name: str
    content: str
    id: str = ""


_Event = _Text | _ToolCall | _ParallelToolCall | _ToolResponse


class _Details(Struct):
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None


class _Usage(Struct):
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    input_tokens_details: _Details = field(default_factory=_Details)
    output_tokens_details: _Details = field(default_factory=_Details)


class _Verdict(Struct):
    result: bool
    reward: Reward | None = None
    is_system_error: bool = False
    tb: str = ""
    line_content: str = ""


class _Metadata(Struct):
    repetition: Count | None = None
    scenario: str | None = None
    model: str | None = None
    execution_time: Amount | None = None
    error: Any = None
    rollmill: Origin | None = None


class _Line(Struct):
    uid: str
    messages: list[_Event]
    test_result: _Verdict | None = None
    usage: list[_Usage] | None = None
    metadata: _Metadata = field(default_factory=_Metadata)
    is_system_error: bool = False
    finish_reason: str | None = None


def read_line(value: Any, place: str) -> Result:
    line = checked(value, _Line, place)
    messages, scenario = _as_chat(line.messages), line.metadata.scenario
    domain = scenario and DOMAIN_OF_SCENARIO.get(scenario, scenario)
    return Result(
        suite="thinkingbox",
        task_id=line.uid,
        repeat=line.metadata.repetition,
        settings={"agent.model": line.metadata.model} if line.metadata.model else {},
        source="ThinkingBox",
        columns={"domain": domain, "messages": json_text(messages), **_outcome(line, messages)},
        origin=line.metadata.rollmill,
    )


def _outcome(line: _Line, messages: Sequence[Message]) -> dict[str, Any]:
    verdict, error = line.test_result, line.metadata.error
    if line.is_system_error:
        return {"kind": "crash", "error": str(error.get("message") if isinstance(error, dict) else error)}
    if verdict is None:
        return {
            "kind": "grader",
            "error": f"The trial has no test result, and ended as {line.finish_reason or 'unknown'}.",
        }
    if verdict.is_system_error:
        return {"kind": "grader", "error": f"The test crashed at: {verdict.line_content}", "traceback": verdict.tb}
    outcome = {
        "reward": float(verdict.result) if verdict.reward is None else verdict.reward,
        "passed": verdict.result,
        "stop_reason": line.finish_reason,
        "duration_s": line.metadata.execution_time,
        **effort(messages),
    }
    if line.usage:
        counts = {
            "input_tokens": [usage.input_tokens for usage in line.usage],
            "output_tokens": [usage.output_tokens for usage in line.usage],
            "cached_tokens": [usage.input_tokens_details.cached_tokens for usage in line.usage],
            "reasoning_tokens": [usage.output_tokens_details.reasoning_tokens for usage in line.usage],
        }
        outcome |= {name: None if None in parts else sum(filter(None, parts)) for name, parts in counts.items()}
    return outcome


def _as_chat(events: Sequence[_Event]) -> list[Message]:
    """One reply may be several events: thoughts, then text, then calls."""
    messages: list[Message] = []
    for event in events:
        if isinstance(event, _ToolResponse):
            messages.append({"role": "tool", "tool_call_id": event.id, "name": event.name, "content": event.content})
        elif isinstance(event, _Text) and event.role != "assistant":
            messages.append({"role": event.role, "content": event.content})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": None})
            _extend(messages[-1], event)
    return messages


def _extend(reply: Message, event: _Text | _ToolCall | _ParallelToolCall) -> None:
    if isinstance(event, _Text):
        key = "reasoning_content" if event.metadata.get("tag") == "think" else "content"
        reply[key] = f"{reply[key]}\n{event.content}" if reply.get(key) else event.content
        return
    for call in event.tool_calls if isinstance(event, _ParallelToolCall) else [event]:
        reply.setdefault("tool_calls", []).append(call_as_dict(call.id, call.name, json.dumps(call.arguments)))


def write(trials: Iterable[Trial]) -> Iterator[str]:
    return json_lines(map(_line, trials))


def _line(trial: Trial) -> dict[str, Any]:
    metadata = {"repetition": trial["repeat"], "scenario": trial["domain"], "rollmill": Origin.of(trial)}
    line = {"uid": trial["task_id"], "messages": list(_as_events(messages_of(trial))), "metadata": metadata}
    if "error" in trial:
        metadata["error"] = {"type": trial["kind"], "message": trial["error"], "tb": trial["traceback"] or ""}
        return line | {"is_system_error": True}
    if trial["duration_s"] is not None:
        metadata["execution_time"] = trial["duration_s"]
    if trial["input_tokens"] is not None:
        details = _Details(trial["cached_tokens"] or 0, 0), _Details(0, trial["reasoning_tokens"] or 0)
        line["usage"] = [_Usage(trial["input_tokens"], trial["output_tokens"] or 0, *details)]
    ending = trial["stop_reason"]
    line["finish_reason"] = ending if ending in _THEIR_ENDINGS else _NEAREST_ENDING.get(ending, "done")
    return line | {"test_result": _Verdict(trial["passed"], trial["reward"])}


def _as_events(messages: Sequence[Message]) -> Iterator[_Event]:
    tools: dict[str, str] = {}
    for message in messages:
        role, content = message.get("role"), message.get("content") or ""
        text = content if isinstance(content, str) else json.dumps(content)
        if role == "tool":
            call_id = str(message.get("tool_call_id"))
            yield _ToolResponse(tools.get(call_id, ""), text, call_id)
            continue
        calls = [_as_call(call) for call in message.get("tool_calls") or ()]
        tools |= {call.id: call.name for call in calls}
        if reasoning := message.get("reasoning_content") or message.get("reasoning"):
            yield _Text("assistant", reasoning, {"tag": "think"})
        if text or not calls:
            yield _Text(role if role in ("user", "assistant") else "system", text)
        if calls:
            yield _ParallelToolCall(calls)


def _as_call(call: dict[str, Any]) -> _ToolCall:
    written = call["function"]["arguments"]
    try:
        arguments = json.loads(written)
    except (ValueError, RecursionError):
        arguments = None
    # The format has no place for arguments that are not an object.
    return _ToolCall(
        call["function"]["name"], arguments if isinstance(arguments, dict) else {"raw": written}, call["id"]
    )

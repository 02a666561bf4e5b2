"""Anthropic's Messages API."""

from collections.abc import Iterator

from rollmill_envs.content import as_text, text_part
from rollmill_envs.protocol import Message
from rollmill_workers.gateway.fronts import front
from rollmill_workers.gateway.fronts.front import Asked, Front, Json, Refusal, string, text_of, unsupported
from rollmill_workers.models.turn import Turn, call_as_dict
from rollmill_workers.models.wire.codec import encode, parse_arguments

_STOPS = {"stop": "end_turn", "length": "max_tokens", "refusal": "refusal"}
_ERRORS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
_CHOICES = {"auto": None, "any": "required", "none": "none"}
_NO_THREADS = "thread_unsupported_request"
"""On this code the SDK goes on without one."""
_SIGNATURE = "rollmill"
"""The provider's own stays in the record, and goes back with the reply."""


class MessagesFront(Front):
    api = "anthropic"
    fields = frozenset({"max_tokens", "messages", "output_config", "stop_sequences", "system", "thinking", "thread"})

    def read(self, body: Json) -> Asked:
        if body.get("thread"):
            raise Refusal(400, _NO_THREADS, str(unsupported("`thread`", front.SEND_ALL)))
        choice, output = body.get("tool_choice") or {"type": "auto"}, body.get("output_config") or {}
        front.refuse_others("output_config", output, "effort", "format")
        messages = [front.spoken("system", text) for text in front.texts_of(body.get("system"))]
        return Asked(
            self.api,
            messages + [one for message in body["messages"] for one in _messages(message)],
            list(map(_tool, body.get("tools") or ())),
            {
                "max_tokens": body.get("max_tokens"),
                "reasoning_effort": output.get("effort") or _effort(body.get("thinking") or {}),
                "parallel_tool_calls": False if choice.get("disable_parallel_tool_use") else None,
            },
            {"name": string(choice["name"])} if choice["type"] == "tool" else _CHOICES[choice["type"]],
            front.reply_schema(output.get("format")),
            list(map(string, body.get("stop_sequences") or ())),
        )

    def document(self, turn: Turn) -> Json:
        blocks: list[Json] = []
        if turn.reasoning:
            blocks.append({"type": "thinking", "thinking": turn.reasoning, "signature": _SIGNATURE})
        if turn.text:
            blocks.append({"type": "text", "text": turn.text})
        blocks += [
            {"type": "tool_use", "id": call.id, "name": call.name, "input": parse_arguments(call.arguments) or {}}
            for call in turn.calls
        ]
        cached, written = turn.usage.cached or 0, turn.usage.cache_write or 0
        usage = {
            "input_tokens": max(0, (turn.usage.input or 0) - cached - written),
            "output_tokens": turn.usage.output or 0,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": written,
        }
        stop = "tool_use" if turn.calls and turn.finish == "stop" else _STOPS[turn.finish]
        return self._empty() | {"content": blocks, "stop_reason": stop, "usage": usage}

    def opening(self) -> bytes:
        return front.named_events([{"type": "message_start", "message": self._empty()}])

    def keep_alive(self) -> bytes:
        return front.named_events([{"type": "ping"}])

    def events(self, turn: Turn) -> bytes:
        message = self.document(turn)
        blocks = (
            event | {"index": at} for at, block in enumerate(message["content"]) for event in _stream_events(block)
        )
        delta = {"stop_reason": message["stop_reason"], "stop_sequence": None}
        ending = {"type": "message_delta", "delta": delta, "usage": message["usage"]}
        return front.named_events([*blocks, ending, {"type": "message_stop"}])

    def error(self, refusal: Refusal) -> Json:
        kind = _ERRORS.get(refusal.status, "invalid_request_error")
        details = {"error_code": refusal.code}
        return {"type": "error", "error": {"type": kind, "message": str(refusal), "details": details}}

    def error_event(self, refusal: Refusal) -> bytes:
        return front.named_events([self.error(refusal)])

    def _empty(self) -> Json:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }


def _effort(thinking: Json) -> str | None:
    if thinking.get("type") in (None, "disabled"):
        return None
    budget = thinking.get("budget_tokens")
    return "medium" if budget is None else "low" if budget < 4096 else "medium" if budget < 16384 else "high"


def _tool(tool: Json) -> Json:
    for name in front.only(tool, "defer_loading", "input_examples"):
        raise unsupported(f"a tool's `{name}`")
    kind = tool.get("type") or "custom"
    return front.function_tool("function" if kind == "custom" else kind, tool, "input_schema")


def _messages(message: Json) -> Iterator[Message]:
    role, content = front.role_of(message), message["content"]
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    own = ("tool_use", "thinking", "redacted_thinking") if role == "assistant" else ("tool_result",)
    rest = [block for block in blocks if block["type"] not in own]
    if role == "assistant":
        uses = (block for block in blocks if block["type"] == "tool_use")
        calls = [call_as_dict(string(use["id"]), string(use["name"]), encode(use["input"]).decode()) for use in uses]
        yield front.assistant(text_of(rest), calls)
        return
    for block in blocks:
        if block["type"] == "tool_result":
            result = front.content_of(block.get("content"))
            # Other APIs have no such flag.
            if block.get("is_error") and not as_text(result).lower().startswith("error"):
                result = f"Error: {result}" if isinstance(result, str) else [text_part("Error: "), *result]
            yield front.tool_result(block["tool_use_id"], result)
    if rest:
        yield front.said(role, rest)


def _stream_events(block: Json) -> Iterator[Json]:
    """The events in which a block would have been streamed."""
    start: Json
    if block["type"] == "tool_use":
        start, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": encode(block["input"]).decode()}]
    elif block["type"] == "text":
        start, deltas = {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
    else:
        start = {"thinking": "", "signature": ""}
        deltas = [{"type": f"{name}_delta", name: block[name]} for name in start]
    yield {"type": "content_block_start", "content_block": block | start}
    yield from ({"type": "content_block_delta", "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop"}

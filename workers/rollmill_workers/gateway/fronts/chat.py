"""OpenAI's Chat Completions API."""

import time

from rollmill_envs.protocol import Message
from rollmill_workers.gateway.fronts import front
from rollmill_workers.gateway.fronts.front import Asked, Front, Json, string, text_of, unsupported
from rollmill_workers.models.turn import Turn, assistant_message, call_as_dict
from rollmill_workers.models.wire.codec import encode

_FINISHES = {"stop": "stop", "length": "length", "refusal": "content_filter"}


class ChatFront(Front):
    api = "openai-chat"
    fields = frozenset({
        "max_completion_tokens", "max_tokens", "messages", "parallel_tool_calls", "reasoning_effort",
        "response_format", "stop", "verbosity",
    })  # fmt: skip
    _counts_usage = False

    def read(self, body: Json) -> Asked:
        self._counts_usage = bool((body.get("stream_options") or {}).get("include_usage"))
        stop = body.get("stop") or []
        return Asked(
            self.api,
            list(map(_message, body["messages"])),
            [front.function_tool(tool["type"], tool.get("function", {})) for tool in body.get("tools") or ()],
            {
                "max_tokens": body.get("max_completion_tokens") or body.get("max_tokens"),
                "reasoning_effort": body.get("reasoning_effort"),
                "parallel_tool_calls": body.get("parallel_tool_calls"),
            },
            front.openai_tool_choice(body.get("tool_choice")),
            front.reply_schema(body.get("response_format")),
            [stop] if isinstance(stop, str) else list(map(string, stop)),
            body.get("verbosity"),
        )

    def document(self, turn: Turn) -> Json:
        choice = {"index": 0, "message": _reply(turn), "finish_reason": _finish(turn), "logprobs": None}
        return self._head("chat.completion") | {"choices": [choice], "usage": _usage(turn)}

    def opening(self) -> bytes:
        return self._chunk({"role": "assistant", "content": ""})

    def keep_alive(self) -> bytes:
        return self._chunk({})

    def events(self, turn: Turn) -> bytes:
        delta = _reply(turn)
        del delta["role"]
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        usage = self._head("chat.completion.chunk") | {"choices": [], "usage": _usage(turn)}
        counted = b"data: %b\n\n" % encode(usage) if self._counts_usage else b""
        return self._chunk(delta) + self._chunk({}, _finish(turn)) + counted + b"data: [DONE]\n\n"

    def _chunk(self, delta: Json, finish: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return b"data: %b\n\n" % encode(self._head("chat.completion.chunk") | {"choices": [choice]})

    def _head(self, kind: str) -> Json:
        return {"id": f"chatcmpl-{self.id}", "object": kind, "created": int(time.time()), "model": self.model}


def _message(message: Json) -> Message:
    content = message.get("content")
    if message["role"] == "tool":
        return front.tool_result(message["tool_call_id"], front.content_of(content))
    if (role := front.role_of(message)) != "assistant":
        return front.said(role, content) | front.only(message, "name")
    for name in front.only(message, "audio", "function_call"):
        raise unsupported(f"a message's `{name}`")
    text = text_of(content) or message.get("refusal") or ""
    return front.assistant(text, list(map(_call, message.get("tool_calls") or ())))


def _call(call: Json) -> Message:
    if call.get("type", "function") != "function":
        raise unsupported(f"a tool call of the type `{call['type']}`")
    function = call["function"]
    return call_as_dict(string(call["id"]), string(function["name"]), string(function.get("arguments") or "{}"))


def _reply(turn: Turn) -> Message:
    message = assistant_message(turn)
    if reasoning := message.pop("reasoning", None):
        message["reasoning_content"] = reasoning
    return message


def _finish(turn: Turn) -> str:
    return "tool_calls" if turn.calls and turn.finish == "stop" else _FINISHES[turn.finish]


def _usage(turn: Turn) -> Json:
    read, written = turn.usage.input or 0, turn.usage.output or 0
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": turn.usage.cached or 0},
        "completion_tokens_details": {"reasoning_tokens": turn.usage.reasoning or 0},
    }

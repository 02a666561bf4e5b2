"""Requests for Anthropic's Messages API."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from yarl import URL

from rollmill_envs.protocol import Message
from rollmill_workers.models.apis.anthropic_reply import AnthropicReply, Block
from rollmill_workers.models.apis.dialect import Dialect, as_turn, text_of, valid_arguments
from rollmill_workers.models.chat import Chat
from rollmill_workers.models.turn import Turn
from rollmill_workers.models.wire.codec import encode, members

_CACHED = {"type": "ephemeral"}
_LEAST_HALVED = 256
_NOTHING_SAID = "(no content)"
"""The API refuses a message, or a text, that is blank."""
_OPEN = {role: b'{"role":"%b","content":[' % role.encode() for role in ("user", "assistant")}
_SAME_ROLE = {"user": b",", "assistant": b" ,"}
"""Neighbours of one role share a message. The space marks whose it is, so that each piece tells its own role."""
_ASSISTANT_PIECES = (_OPEN["assistant"], b"]}," + _OPEN["assistant"], _SAME_ROLE["assistant"])


class Anthropic(Dialect):
    path = "/messages"
    limit_field = "max_tokens"

    def headers(self, key: str | None) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})

    def root(self, base_url: URL) -> str:
        return base_url.path.rstrip("/").removesuffix(self.path).removesuffix("/v1") + "/v1"

    def settings(self) -> dict[str, Any]:
        effort = self.spec.sampling.reasoning_effort
        if effort == "none":
            return {"thinking": {"type": "disabled"}}
        return {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}} if effort else {}

    def optional_fields(self) -> dict[str, Any]:
        return {"cache_control": _CACHED}

    @property
    def _breakpoint(self) -> dict[str, Any]:
        """Marks the end of what trials share. A longer lifetime must come first, so it follows the user's."""
        mark = self.spec.sampling.extra_body.get("cache_control", _CACHED)
        return {"cache_control": mark} if mark else {}

    def tool_fields(self, schemas: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        tools = [
            {field: function[field] for field in ("name", "description", "strict") if function.get(field)}
            | {"input_schema": {"type": "object", **(function.get("parameters") or {})}}
            for function in (schema["function"] for schema in schemas)
        ]
        tools[-1] |= self._breakpoint
        one_call = self.spec.sampling.parallel_tool_calls is False
        return {
            "tools": tools,
            "tool_choice": {"type": "auto", "disable_parallel_tool_use": True} if one_call else None,
        }

    def system(self, texts: Sequence[str]) -> bytes:
        blocks: list[Block] = [{"type": "text", "text": text} for text in texts if text.strip()]
        if blocks:
            blocks[-1] |= self._breakpoint
        return members({"system": blocks} if blocks else {}) + b',"messages":['

    def message(self, message: Message, chat: Chat, index: int) -> bytes:
        if message["role"] == "assistant":
            return self.turn(as_turn(message), chat, index)
        text = text_of(message.get("content"))
        if message["role"] == "tool":
            block = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": text}
        else:
            block = _text_block(text)
        return _piece("user", [block], chat, index)

    def turn(self, turn: Turn, chat: Chat, index: int) -> bytes:
        native = turn.native or [{"type": "text", "text": turn.text}, *[{"type": "tool_use"}] * len(turn.calls)]
        calls = iter(turn.calls)
        blocks = []
        for block in native:
            if block["type"] == "tool_use":
                if call := next(calls, None):
                    arguments = msgspec.Raw(valid_arguments(call.arguments))
                    blocks.append(block | {"id": call.id, "name": call.name, "input": arguments})
            elif block["type"] != "text" or block["text"].strip():
                blocks.append(block)
        if not turn.calls and (not blocks or blocks[-1]["type"] in ("thinking", "redacted_thinking")):
            blocks.append(_text_block(""))  # A message may neither be empty nor end in thinking.
        return _piece("assistant", blocks, chat, index)

    def closing(self, chat: Chat) -> bytes:
        return b"]}]}" if chat.pieces else _piece("user", [_text_block("")], chat, 0) + b"]}]}"

    def reply(self) -> AnthropicReply:
        return AnthropicReply(self.max_output_tokens)

    def limit_that_fits(self, said: str, chat: Chat, limit: int) -> int:
        """The limit is required here, so it is lowered to the room that the server names, or else by halves."""
        if match := re.search(r"(\d{1,9}) \+ \d+ > (\d{1,9})", said):
            room = int(match[2]) - int(match[1])
            return room if 0 < room < limit else limit
        return limit // 2 if limit > _LEAST_HALVED else limit


def _text_block(text: str) -> Block:
    return {"type": "text", "text": text if text.strip() else _NOTHING_SAID}


def _piece(role: str, blocks: list[Block], chat: Chat, index: int) -> bytes:
    """Blocks, after whatever opens their message. The next piece closes it, so a turn's results share one."""
    if index == 0:
        joint = _OPEN[role]
    elif chat.pieces[index - 1].startswith(_ASSISTANT_PIECES) == (role == "assistant"):
        joint = _SAME_ROLE[role]
    else:
        joint = b"]}," + _OPEN[role]
    return joint + encode(blocks)[1:-1]

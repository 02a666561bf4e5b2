"""Requests for Anthropic's Messages API."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from yarl import URL

from rollmill_envs.content import ImagePart, images_in
from rollmill_envs.protocol import Message
from rollmill_workers.models.apis.anthropic_reply import AnthropicReply, Block
from rollmill_workers.models.apis.dialect import Dialect, as_turn, text_of
from rollmill_workers.models.apis.images import BASE64_GAP, written
from rollmill_workers.models.chat import Chat
from rollmill_workers.models.failures import RejectionError
from rollmill_workers.models.turn import Turn
from rollmill_workers.models.wire.codec import encode, members

_CACHED = {"type": "ephemeral"}
_LEAST_HALVED = 256
_THINKING = ("thinking", "redacted_thinking")
_BINDING_BETA = b"anthropic-beta: thinking-binding-controls-2026-08-01\r\n"
_NOTHING_SAID = "(no content)"
"""The API refuses a message, or a text, that is blank."""
_OPEN = {role: b'{"role":"%b","content":[' % role.encode() for role in ("user", "assistant")}
_SAME_ROLE = {"user": b",", "assistant": b" ,"}
"""Neighbours of one role share a message. The space marks whose it is, so that each piece tells its own role."""
_ASSISTANT_PIECES = (_OPEN["assistant"], b"]}," + _OPEN["assistant"], _SAME_ROLE["assistant"])


class Anthropic(Dialect):
    path = "/messages"

    def headers(self, key: str | None) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01"} | super().headers(key)

    def url(self, base_url: URL) -> URL:
        if self.server != "vertex":
            return super().url(base_url)
        path = f"{base_url.path.rstrip('/')}/publishers/anthropic/models/{self.spec.name}:streamRawPredict"
        return base_url.with_path(path, keep_query=True)

    def root(self, base_url: URL) -> str:
        return base_url.path.rstrip("/").removesuffix(self.path).removesuffix("/v1") + "/v1"

    def settings(self) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if (effort := self.sampling.reasoning_effort) == "none":
            fields = {"thinking": {"type": self.profile.thinking_off}}
        elif effort:
            fields = {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}}
        if self.extra_header and effort != "none":
            fields["thinking"] = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
        return fields | {"model": None, "anthropic_version": "vertex-2023-10-16"} if self.server == "vertex" else fields

    def tool_settings(self) -> dict[str, Any]:
        one_call = self.sampling.parallel_tool_calls is False
        return {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True} if one_call else None}

    def learn(self, rejection: RejectionError, chat: Chat, limit: int | None) -> int | None:
        if "bound to a different conversation" not in rejection.said:
            return super().learn(rejection, chat, limit)
        # The history was edited. The server can leave out the thinking that no longer fits it.
        self.extra_header = _BINDING_BETA
        self._encode_settings()
        return limit

    def optional_fields(self) -> dict[str, Any]:
        return {"cache_control": _CACHED}

    @property
    def _breakpoint(self) -> dict[str, Any]:
        """Marks the end of what trials share. A longer lifetime must come first, so it follows the user's."""
        mark = self.spec.sampling.extra_body.get("cache_control", _CACHED)
        return {"cache_control": mark} if mark else {}

    def tools(self, schemas: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
        tools = [
            {field: function[field] for field in ("name", "description", "strict") if function.get(field)}
            | {"input_schema": {"type": "object", **(function.get("parameters") or {})}}
            for function in (schema["function"] for schema in schemas)
        ]
        tools[-1] |= self._breakpoint
        return tools

    def system(self, texts: Sequence[str]) -> bytes:
        blocks: list[Block] = [{"type": "text", "text": text} for text in texts if text.strip()]
        if blocks:
            blocks[-1] |= self._breakpoint
        return members({"system": blocks} if blocks else {}) + b',"messages":['

    def message(self, message: Message, chat: Chat, index: int) -> bytes:
        if message["role"] == "assistant":
            return self.turn(as_turn(message), chat, index)
        content = message.get("content")
        shown = written(content, _image) if type(content) is list and images_in(content) else text_of(content)
        if message["role"] == "tool":
            block = {"type": "tool_result", "tool_use_id": self.call_id(message["tool_call_id"]), "content": shown}
            return _piece("user", [block], chat, index)
        return _piece("user", [_text_block(shown)] if isinstance(shown, str) else shown, chat, index)

    def turn(self, turn: Turn, chat: Chat, index: int) -> bytes:
        native = turn.native or [{"type": "text", "text": turn.text}, *[{"type": "tool_use"}] * len(turn.calls)]
        calls = iter(turn.calls)
        blocks, whole = [], 0
        for block in native:
            if block["type"] == "tool_use":
                if call := next(calls, None):
                    call_id, name, arguments = self.as_sent(call, chat)
                    blocks.append(block | {"id": call_id, "name": name, "input": msgspec.Raw(arguments)})
                    whole = len(blocks)
                elif whole:  # A call that was cut goes with the thinking and text that led to it.
                    del blocks[whole:]
                    break
            elif block["type"] != "text" or block["text"].strip():
                blocks.append(block)
        # A message may neither be empty nor end in thinking.
        while whole and blocks[-1]["type"] in _THINKING:
            blocks.pop()
        if not blocks or blocks[-1]["type"] in _THINKING:
            blocks.append(_text_block(""))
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


def _image(part: ImagePart) -> Block:
    return {"type": "image", "source": {"type": "base64", "media_type": part.image.media_type, "data": BASE64_GAP}}


def _text_block(text: str) -> Block:
    return {"type": "text", "text": text if text.strip() else _NOTHING_SAID}


def _piece(role: str, blocks: list[Block], chat: Chat, index: int) -> bytes:
    """Blocks, after whatever opens their message. The next piece closes it, so a turn's results share one."""
    if index == 0:
        joint = _OPEN[role]
    elif chat.latest.startswith(_ASSISTANT_PIECES) == (role == "assistant"):
        joint = _SAME_ROLE[role]
    else:
        joint = b"]}," + _OPEN[role]
    return joint + encode(blocks)[1:-1]

"""A chat request as the simulated model reads it, and what it answers."""

import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct

from rollmill_workers.models.turn import TRIAL_HEADER

_IMAGE_CHARACTERS = 4000


class BadRequest(Exception):
    """The request cannot be answered. The message goes to the client in a 400."""


class Trial(Struct, array_like=True, frozen=True):
    suite: str
    task_id: str
    arm: str
    repeat: int
    role: Literal["agent", "user", "judge"]
    seed: int


class Function(Struct, frozen=True):
    name: str
    arguments: str


class MessageCall(Struct):
    function: Function


class Part(Struct):
    text: str = ""
    image_url: Raw = Raw()


class ChatMessage(Struct):
    role: str
    content: str | list[Part] | None = None
    tool_calls: list[MessageCall] | None = None

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content or ""

    @property
    def reply(self) -> "Reply":
        return Reply(self.text, tuple(call.function for call in self.tool_calls or ()))


class Body(Struct):
    model: str
    messages: list[ChatMessage]
    tools: Raw = Raw()
    stream: bool = False
    temperature: float | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: Any = None
    return_token_ids: bool = False


class Reply(NamedTuple):
    text: str
    calls: tuple[Function, ...] = ()


@dataclass(frozen=True, slots=True)
class Request:
    trial: Trial
    body: Body
    content: bytes
    declared_turn: int | None = None

    @property
    def size(self) -> int:
        """In characters. Any image counts as a few thousand."""
        parts = (part for one in self.body.messages if isinstance(one.content, list) for part in one.content)
        return len(self.content) + sum(_IMAGE_CHARACTERS - len(part.image_url) for part in parts if part.image_url)

    @property
    def turn(self) -> int:
        """How many replies the conversation has had. An agent may add to its history, or cut it, so its trial says."""
        if self.declared_turn is not None and self.trial.role == "agent":
            return self.declared_turn
        return sum(message.role == "assistant" for message in self.body.messages)

    @property
    def has_tools(self) -> bool:
        return len(self.body.tools) > len("null")


_decode_trial = msgspec.json.Decoder(Trial).decode
_decode_body = msgspec.json.Decoder(Body).decode


def read_request(header: str | None, content: bytes, turn: str = "") -> Request:
    try:
        trial = _decode_trial(header or "")
    except (msgspec.DecodeError, UnicodeError):
        raise BadRequest(
            f"This is rollmill's simulated model. It needs the header {TRIAL_HEADER}: a JSON list of suite, task id, "
            'arm, repeat, role and seed, such as ["refunds", "t1", "default", 0, "agent", 0]. '
            "rollmill sends it to any base_url that has /rollmill-simulated/ in its path."
        ) from None
    try:
        body = _decode_body(content)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadRequest(f"The body is not an OpenAI chat request: {error}") from None
    if not body.messages:
        raise BadRequest("The request has no messages.")
    if not body.stream:
        raise BadRequest('The simulated model only streams. Send "stream": true.')
    return Request(trial, body, content, int(turn) if re.fullmatch(r"[0-9]{1,9}", turn) else None)

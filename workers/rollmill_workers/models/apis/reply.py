"""What the three APIs share in assembling a reply."""

from abc import ABC, abstractmethod
from typing import Annotated, Any, Generic, TypeVar

import msgspec

from rollmill_workers.models.failures import classify_event, is_overflow
from rollmill_workers.models.turn import CallError, Finish, Remedy, ToolCall, Turn, Usage
from rollmill_workers.models.wire.codec import decode_loosely, is_json_object, mend

Event = TypeVar("Event")
Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 40)] | None

_MAX_REPLY_BYTES = 256 << 20
_CHECK_EVERY_BYTES = 1 << 18
_KEEP_ALIVES = (b"", b"null", b"ping", b"keep-alive", b"keepalive")
_MISSHAPEN = (TypeError, AttributeError)
"""What reading a provider's own items raises when one has the wrong shape. They are kept untyped, to go back whole."""


class Reply(ABC, Generic[Event]):
    """Assembles one turn from events."""

    __slots__ = (
        "_bytes",
        "_check_at",
        "_events",
        "_limit",
        "_loose",
        "cost_usd",
        "done",
        "finish",
        "model",
        "tier",
        "usage",
    )

    decoder: msgspec.json.Decoder[Event]

    def __init__(self, limit: int) -> None:
        self.done = False
        self.finish: Finish | None = None
        self.usage = Usage()
        self.model: str | None = None
        self.cost_usd: float | None = None
        """As the provider reported it."""
        self.tier: str | None = None
        """The service tier, as the provider reported it."""
        self._limit = limit
        self._events = self._bytes = 0
        self._check_at = _CHECK_EVERY_BYTES
        self._loose = False

    @abstractmethod
    def take(self, events: list[Event]) -> bool:
        """Return whether any of the events was more than a keep-alive."""

    @abstractmethod
    def take_document(self, document: dict[str, Any]) -> None:
        """Take a whole reply from a server that did not stream."""

    @abstractmethod
    def content(self) -> tuple[str, list[ToolCall], str | None, Any]:
        """The text, calls, readable reasoning and native form so far."""

    def take_end_mark(self) -> None:
        self.done = True

    @property
    def whole(self) -> bool:
        return self.finish is not None and self.usage.output is not None

    def feed(self, events: list[bytes]) -> bool:
        ended = b"[DONE]" in events
        if ended:
            events = events[: events.index(b"[DONE]")]
        try:
            progressed = self.take(self._decode(events))
        except CallError as error:
            error.billable = self._events + len(events) > 1  # Nothing was generated before a first event.
            if is_overflow(error):  # Responses opens its stream before it counts the prompt.
                error.billable = any(self._checked_content()[:3])
            raise
        except _MISSHAPEN as error:
            raise malformed(str(error)) from None
        if ended:
            self.take_end_mark()
            return True
        self._events += len(events)
        self._bytes += sum(map(len, events))
        if self._bytes > self._check_at and not self.done:
            self._end_runaway()
        return progressed or self.done

    def _decode(self, events: list[bytes]) -> list[Event]:
        try:
            return list(map(self.decoder.decode, events))
        except (ValueError, RecursionError):
            return [self.convert(self.parse(event)) for event in events if event.strip() not in _KEEP_ALIVES]

    def feed_document(self, body: bytes) -> None:
        try:
            self.take_document(self.parse(body))
        except _MISSHAPEN as error:
            raise malformed(str(error)) from None

    def parse(self, data: bytes) -> dict[str, Any]:
        self._loose = True
        return parse_object(data)

    def convert(self, value: dict[str, Any]) -> Event:
        try:
            event: Event = msgspec.convert(value, self.decoder.type, strict=False)
        except (ValueError, RecursionError) as error:
            raise malformed(str(error)) from None
        return event

    def turn(self, number: int) -> Turn:
        """The finished turn, which is the caller's `number`th."""
        if self.finish is None:
            hint = "; set allow_missing_finish if this gateway never sends one" if self.done else ""
            raise CallError(f"the stream ended without a finish reason{hint}", Remedy.RETRY, billable=True)
        text, calls, reasoning, native = self._checked_content()
        model = self.model
        if self._loose:
            text, plain, reasoning, native, model = mend((text, msgspec.to_builtins(calls), reasoning, native, model))
            calls = [ToolCall(*call) for call in plain]
        if self.finish == "length":
            if calls and not is_json_object(calls[-1].arguments):
                calls.pop()
        elif self.finish != "stop":
            calls = []
        name_calls(calls, number)
        return Turn(text, calls, self.finish, self.usage, model, reasoning, native, cost_usd=self.cost_usd)

    def _checked_content(self) -> tuple[str, list[ToolCall], str | None, Any]:
        try:
            text, calls, reasoning, native = self.content()
        except _MISSHAPEN as error:
            raise malformed(str(error)) from None
        for call in calls:
            if not (type(call.id) is type(call.name) is type(call.arguments) is str):
                raise malformed("a call's id, name or arguments are not text")
        return text, calls, reasoning, native

    def _end_runaway(self) -> None:
        """End a reply that is far past the output limit, which the server must be ignoring."""
        self._check_at = self._bytes + max(_CHECK_EVERY_BYTES, self._bytes // 4)
        if self._events <= self._limit and self._bytes <= _MAX_REPLY_BYTES:
            return
        text, calls, reasoning, _ = self._checked_content()
        written = len(text) + len(reasoning or "") + sum(len(call.name) + len(call.arguments) for call in calls)
        if written > 8 * self._limit:
            self.finish, self.done = "length", True
            self.usage.output = None
        elif self._bytes > _MAX_REPLY_BYTES:
            raise CallError(f"the stream passed {_MAX_REPLY_BYTES >> 20} MiB", Remedy.FAIL_ATTEMPT, billable=True)


def parse_object(data: bytes) -> dict[str, Any]:
    try:
        value = decode_loosely(data)
    except (ValueError, RecursionError):
        raise malformed(f"it is not JSON: {data.decode(errors='replace')}") from None
    if not isinstance(value, dict) or value.get("error") or value.get("object") == "error":
        raise classify_event(value)
    return value


def name_calls(calls: list[ToolCall], turn_number: int) -> None:
    """Give each call an id of its own, and arguments."""
    seen = set()
    for position, call in enumerate(calls):
        if not call.id or call.id in seen:
            call.id = f"c{turn_number % 100_000:05}{position:03}"  # Mistral's templates want nine letters and digits.
        seen.add(call.id)
        if not call.arguments.strip():
            call.arguments = "{}"


def malformed(why: str) -> CallError:
    return CallError(f"the reply does not follow the endpoint's api: {why}", Remedy.RETRY, billable=True)


def aborted(reason: str) -> CallError:
    return CallError(f"the server gave up on the reply ({reason})", Remedy.RETRY, billable=True)


def first_known(*counts: int | None) -> int | None:
    for count in counts:
        if count is not None:
            return count
    return None

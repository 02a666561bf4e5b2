"""What a trial's record consists of. Events are stored as MessagePack arrays, so new fields go last, with defaults.

Messages are named by digest. Each is an opening message, a reply, an action's result, or one that a request spells out.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_64_intdigest

from rollmill_envs.secret_filter import without_keys
from rollmill_workers.models.turn import Turn
from rollmill_workers.models.wire.codec import encode, mend

AGENT, USER, JUDGE = "agent", "user", "judge"
"""Roles. The agent's further models are `agent.NAME`."""
NONE = -1
"""In place of a position in the record."""


class Opening(Struct, array_like=True, gc=False, tag=0):
    """The environment was reset."""

    prompt: int
    """A digest of the system messages and the tools."""
    messages: list[int]


class Request(Struct, array_like=True, gc=False):
    """The messages that an agent sent, as a change to an earlier request with the same system messages."""

    base: int
    shared: int
    """How many of the base's messages come first."""
    added: tuple[int, ...]
    written: tuple[bytes, ...] = ()
    """As JSON, those that the record does not have yet."""
    system: tuple[str, ...] | None = None
    """None where they are the base's or, without a base, the trial's."""
    models_s: float | None = None
    """Set if it came through the gateway: how long a program had waited for models once it was answered."""


class ModelCall(Struct, array_like=True, gc=False, tag=1):
    role: str
    key: int
    """A digest of the model, its sampling, the tools, the messages, and how often all that has been sent before."""
    turn: Turn | None
    """None if it was abandoned: the agent stopped waiting for it, or the episode ended first."""
    request: Request | None = None
    """Only the agent's are kept: the user's and the judge's follow from the rest."""
    concurrent: bool = False
    """The agent has had several things under way at once, so order matters."""
    restarts: int = 0
    unusable: bool = False
    """A user's or judge's reply that was of no use. A replay passes over it and asks again."""
    waited_s: float = 0.0
    """For how long an abandoned call was under way."""
    tokens: bytes | None = None
    """Feeds only: an encoded `TurnRecord`."""


class Commands(Struct, array_like=True, gc=False):
    """A tool ran commands in the sandbox."""

    text: str | None
    """Its result, which running them again may not give. None if that is not a text of the tool's own."""
    elsewhere: str | None
    """A digest of what it may have changed outside the sandbox: empty for nothing, None if unknown."""
    effects: str | None
    """A digest of their statuses and of the sandbox's files. None if there were too many, or a process stayed."""


class Files(Struct, array_like=True):
    """What an episode left in its sandbox."""

    origin: str
    digest: str | None
    data: list[Any] | None
    """None if it is too much to keep."""


class Action(Struct, array_like=True, gc=False, tag=2):
    """The agent called a tool or spoke to the user. The result's text is in the row's `messages`."""

    tool: str | None
    """None for speech."""
    text: str
    """The arguments, or the words."""
    call_id: str | None
    """None for speech, and for a call that was written as text."""
    reply: int
    """The model call that it came from."""
    result: int = 0
    """A digest of the message that answered it."""
    error: bool = False
    stop: str | None = None
    fault: str | None = None
    seconds: float | None = None
    concurrent: bool = False
    exception: str | None = None
    """The type of what the tool raised unexpectedly."""
    commands: Commands | None = None


class End(Struct, array_like=True, gc=False, tag=3):
    """The episode is over. Only the judge's calls follow."""

    stop_reason: str
    reply: int = NONE
    """The model call that was being acted on."""
    traceback: str | None = None
    """Of the agent's crash."""
    grading_failed: bool = False
    words: str | None = None
    """What the agent was about to say of that reply, unless it was making one of its calls."""
    output: str | None = None
    """What the agent's program printed."""
    files: Files | None = None


Event = Opening | ModelCall | Action | End

_pack = msgspec.msgpack.Encoder().encode
_canonical = msgspec.json.Encoder(enc_hook=dict, order="deterministic").encode
_unpack = msgspec.msgpack.Decoder(Event).decode
_split = msgspec.msgpack.Decoder(list[Raw]).decode


def digest_of(value: Any, seed: int = 0) -> int:
    """64 bits for JSON-like data, whatever the order of its keys."""
    try:
        return xxh3_64_intdigest(without_keys(_canonical(value)), seed)
    except (UnicodeEncodeError, TypeError):  # half a surrogate pair, or keys that are not text
        return xxh3_64_intdigest(without_keys(_canonical(mend(msgspec.json.decode(encode(value))))), seed)


def pack(events: Event | Sequence[Event]) -> bytes:
    try:
        return _pack(events)
    except UnicodeEncodeError:
        return _pack(_mended(msgspec.to_builtins(events, builtin_types=(bytes,))))


def _mended(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_mended, value))
    return mend(value) if isinstance(value, str | dict) else value


def unpack(entries: Iterable[bytes]) -> list[Event]:
    return list(map(_unpack, entries))


def split_record(record: bytes) -> list[bytes]:
    """A row's `record` as the journal holds it: one entry for each event."""
    return list(map(bytes, _split(record)))


def join_record(entries: Iterable[bytes]) -> bytes:
    return _pack(list(map(Raw, entries)))


def request_at(events: Sequence[Event], position: int) -> tuple[tuple[str, ...] | None, list[int]]:
    """The system messages, if they are not the trial's, and the digests of the others, that a model call sent."""
    chain: list[Request] = []
    while position != NONE:
        call = events[position]
        assert isinstance(call, ModelCall) and call.request
        chain.append(call.request)
        position = call.request.base
    messages: list[int] = []
    for request in reversed(chain):
        messages[request.shared :] = request.added
    return chain[-1].system, messages

"""What the formats share: the result that a reader gives, the trial that a writer takes, and their checks."""

import codecs
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from rollmill_envs.errors import InputError
from rollmill_envs.grade import LARGEST_METRIC
from rollmill_envs.protocol import Message
from rollmill_workers.trial.transcript import RESULT_PREFIX

Reward = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=0, le=2**40)]
Amount = Annotated[float, Meta(ge=0, le=1e12)]
_Repeats = Annotated[int, Meta(ge=1, le=2**31)]
_Metric = Annotated[float, Meta(ge=-LARGEST_METRIC, le=LARGEST_METRIC)]

Trial = dict[str, Any]
"""A stored row. That of a trial with no score comes from `errors/`, and has `error` but no `reward`."""

_Shape = TypeVar("_Shape")
_JSON_ESCAPES = "rollmill.json"


class Planned(Struct):
    """What an arm was meant to hold. Its rows alone cannot show that it is unfinished, or was stopped early."""

    tasks: Annotated[int, Meta(ge=0, le=2**31)]
    repeats: _Repeats
    stopped_after: _Repeats | None = None


class Origin(Struct, omit_defaults=True):
    """What an export says under the key `rollmill`, for which its format has no place. An import restores it."""

    suite: str
    arm: str
    factors: dict[str, str] = {}
    simulated: bool = False
    task_hash: str | None = None
    domain: str | None = None
    group: str | None = None
    passed: bool | None = None
    stop_reason: str | None = None
    cost_usd: Amount | None = None
    kind: str | None = None
    baseline: bool = False
    metadata: dict[str, str] | None = None
    metrics: dict[Annotated[str, Meta(min_length=1)], _Metric] | None = None
    plan: Planned | None = None
    reused_from: str | None = None
    forked_from: str | None = None

    @classmethod
    def of(cls, trial: Trial) -> "Origin":
        return msgspec.convert(trial, cls)


class Result(Struct, kw_only=True):
    """One trial of another tool's."""

    suite: str
    task_id: str
    repeat: int | None = None
    settings: dict[str, str] = {}
    """What is known of the arm, as factors."""
    label: str | None = None
    """What to call an arm whose model is not known, in place of the file's name."""
    source: str
    """The tool, with its version if that is known."""
    columns: dict[str, Any]
    """Those of a `Row`, or with `error` those of an `ErrorRow`."""
    origin: Origin | None = None


def checked(value: Any, shape: type[_Shape], place: str) -> _Shape:
    try:
        return msgspec.convert(value, shape, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"{place}: {error}. Correct this result, or remove it.") from error


def json_text(value: Any) -> bytes:
    """UTF-8, in which half a surrogate pair, as a model may send, becomes a question mark."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def messages_of(trial: Trial) -> list[Message]:
    return msgspec.json.decode(trial["messages"] or "[]", type=list[Message])


def stored_messages(trial: Trial) -> msgspec.Raw:
    """For a format that holds them as they are stored, which spares parsing them."""
    return msgspec.Raw(trial["messages"] or "[]")


def effort(messages: Sequence[Message]) -> dict[str, int | None]:
    """The columns that a transcript gives, if there is one."""
    if not messages:
        return {}
    replies = [message for message in messages if message.get("role") == "assistant"]
    calls = (reply.get("tool_calls") for reply in replies)
    count = sum(len(made) for made in calls if isinstance(made, list))
    return {"steps": len(replies), "tool_calls": count or (None if any(map(_acts_in_text, messages)) else 0)}


def _acts_in_text(message: Message) -> bool:
    """Only the other tool's own parser could say which actions written as text were calls."""
    text = str(message.get("content"))
    role = message.get("role")
    return "Action:" in text if role == "assistant" else role == "tool" or text.startswith(RESULT_PREFIX)


def json_lines(values: Iterable[Any]) -> Iterator[str]:
    return (f"{encoded(value)}\n" for value in values)


def json_array(values: Iterable[Any]) -> Iterator[str]:
    yield "["
    yield from (f"{',' if index else ''}\n{encoded(value)}" for index, value in enumerate(values))
    yield "\n]\n"


def encoded(value: Any) -> str:
    """ASCII, as the tools that read it open files in the platform's encoding."""
    return msgspec.json.encode(value).decode().encode("ascii", _JSON_ESCAPES).decode()


def _escaped(error: Any) -> tuple[str, int]:
    return json.dumps(error.object[error.start : error.end])[1:-1], error.end


codecs.register_error(_JSON_ESCAPES, _escaped)

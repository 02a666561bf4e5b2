"""The parts of a conversation, as pages show them."""

import json
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import msgspec

from rollmill_workers.rows import Step

SIDE_CALL = "side call"
"""In place of a role: a call to one of the agent's models whose reply never reached the environment."""

_ESCAPES = re.compile(r"\\\\|(?:\\u(?!00[0-7])[0-9a-fA-F]{4})+")
_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


@dataclass
class Call:
    name: str
    arguments: str
    """As the model wrote them, valid or not."""
    result: str | None = None
    step: Step | None = None
    number: int | None = None
    """Counts the calls that the agent made in its main conversation, from 1."""
    images: list[str] = field(default_factory=list)
    """Those in its result, by their names in the run."""
    side_calls: list["Turn"] = field(default_factory=list)
    """Those made between the reply that asked for it and its result."""

    @cached_property
    def fields(self) -> dict[str, str] | None:
        """Each argument's JSON, unless they are no JSON object."""
        try:
            return {name: readable(bytes(value).decode()) for name, value in _fields(self.arguments).items()}
        except (ValueError, RecursionError):
            return None

    @cached_property
    def action(self) -> Hashable:
        return self.name, _canonical(self.arguments)

    def differs_in(self, argument: str, rivals: Sequence["Call"]) -> bool:
        own = _canonical((self.fields or {})[argument])
        return any(_canonical(rival.fields.get(argument, "")) != own for rival in rivals if rival.fields is not None)

    def shown_fields(self) -> list[tuple[str, str]]:
        """A string of several lines, such as a script or a file, is laid out as its text."""
        return [(name, _unfolded(value)) for name, value in (self.fields or {}).items()]

    def texts(self) -> Iterator[str]:
        yield self.name
        yield from [self.arguments] if self.fields is None else chain.from_iterable(self.shown_fields())
        for turn in self.side_calls:
            yield from turn.texts()
        yield self.result or ""


@dataclass
class Turn:
    """One message, with the results of its tool calls."""

    role: str
    text: str
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    step: Step | None = None
    number: int | None = None
    """Counts the replies of the agent's own model, as `fork` does."""
    user_calls: list[Call] = field(default_factory=list)
    """What the simulated user did before saying this."""
    model: str | None = None
    """The name under `agent.models` of the model that wrote it."""
    request: list["Turn"] = field(default_factory=list)
    """What its model was sent that the conversation lacks: the messages that the agent wrote or changed."""
    earlier: int = 0
    """Of a side call: how many more it was sent, which stand before it in the trial."""
    images: list[str] = field(default_factory=list)
    note: str = ""
    continues: bool = False
    """It holds a further call of the reply before it."""

    @property
    def side_calls(self) -> list["Turn"]:
        return [turn for call in self.calls for turn in call.side_calls]

    @property
    def steps(self) -> list[int]:
        """The numbers of the replies that begin here."""
        return [turn.number for turn in (self, *self.side_calls) if turn.number and not turn.continues]

    @cached_property
    def content(self) -> Hashable:
        calls = tuple((call.action, call.result, *call.images) for call in (*self.user_calls, *self.calls))
        sent = tuple(turn.content for turn in (*self.request, *self.side_calls))
        return self.role, self.text, self.reasoning, self.model, self.note, calls, sent, *self.images

    def texts(self) -> Iterator[str]:
        """In the order of the page."""
        for sent in self.request:
            yield from sent.texts()
        for call in self.user_calls:
            yield from call.texts()
        yield from (self.reasoning, self.text)
        for call in self.calls:
            yield from call.texts()


def readable(text: str) -> str:
    """If it is JSON, with the letters and signs that it escapes written out."""
    if "\\u" not in text:
        return text
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text
    return _ESCAPES.sub(lambda found: found[0] if found[0] == "\\\\" else json.loads(f'"{found[0]}"'), text)


def _unfolded(value: str) -> str:
    text: str = json.loads(value, strict=False) if value.startswith('"') and "\\n" in value else ""
    return text if "\n" in text.strip() else value


def _canonical(text: str) -> str:
    """The same for JSON that differs only in its spacing, its order of keys or the spelling of a number."""
    try:
        return json.dumps(json.loads(text, parse_float=_number), sort_keys=True)
    except (ValueError, RecursionError):
        return text


def _number(text: str) -> Any:
    return int(value) if (value := float(text)).is_integer() else value

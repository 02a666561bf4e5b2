"""A conversation as token ids. Sampled ids are never turned into text and back."""

from array import array
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from rollmill_envs.protocol import Message
from rollmill_workers.models.turn import CallError, Remedy, Tokens, Turn, Usage
from rollmill_workers.prefix import shared_length

STAND_IN = "rollmill stand-in "
Render = Callable[[Turn, Sequence[Message], bool], Awaitable[str]]
"""Renders the conversation up to its last sample, then this turn in its place, these messages, and if asked the
generation prompt."""


class Span(NamedTuple):
    """Tokens of one turn that one request sampled."""

    ids: list[int]
    logprobs: list[float | None]
    policy_version: int | None = None


class Interrupted(CallError):
    """A request was aborted, and its history has kept what it had sampled."""

    def __init__(self, history: "History") -> None:
        super().__init__("the reply was aborted", Remedy.RETRY, billable=True)
        self._spans = history.spans

    def sent_under(self, version: int) -> None:
        if self._spans[-1].policy_version is None:
            self._spans[-1] = self._spans[-1]._replace(policy_version=version)


class History:
    """The last prompt and its sample, what was said since, and the part of the next turn that is already sampled."""

    __slots__ = ("_turn", "added", "ids", "position", "prompt", "spans")

    def __init__(self) -> None:
        self.ids: Sequence[int] = ()
        self._turn: Turn | None = None
        self.position = 0
        """Of the sampled turn among the messages."""
        self.added: list[Message] | None = None
        """The messages after it. None unless the agent kept it, right after its prompt."""
        self.prompt: list[int] = []
        """Of an interrupted turn."""
        self.spans: list[Span] = []

    def sampled(self, position: int, turn: Turn, ids: "array[int] | None") -> None:
        self.position, self.added, self.prompt, self.spans = position, None, [], []
        self.ids, self._turn = (ids, turn) if ids and turn.finish == "stop" else ((), None)

    def add(self, position: int, message: Message, turn: Turn | None = None) -> None:
        if self.added is not None:
            self.added.append(message)
        elif turn is not None and turn is self._turn and position == self.position:
            self.added = []

    async def after_sample(self, render: Render, end: str, first_token: Callable[[str], str]) -> str | None:
        """What the template writes after `end`, the token that ended the sample. None if that cannot be told.

        Templates rewrite old turns, so the sample cannot be looked for. Two renderings that differ in the turn's last
        value and in the next message have between those differences just what closes the one and opens the other.
        """
        if self._turn is None or self.added is None:
            return None
        turn, other_turn = _stand_in(self._turn, "0"), _stand_in(self._turn, "1")
        text = await render(turn, self.added, True)
        other = await render(other_turn, [{**message, "content": "9 8 7"} for message in self.added], True)
        start = shared_length(text, other) + 1
        between = text[start : start + shared_length(text[start:], other[start:])]
        if end in between:
            return text[start + between.index(end) + len(end) :]
        # The sample ended otherwise: gpt-oss's always do, and a model may slip. Its end stands for the template's.
        last = await render(turn, [], False)
        at = shared_length(last, await render(other_turn, [], False)) + 1
        if at > len(last) or not between:
            return None
        closing, rest = last[at:], text[start:]
        while closing and (token := first_token(closing)) and closing.startswith(token) and rest.startswith(token):
            closing, rest = closing[len(token) :], rest[len(token) :]
        return rest.removeprefix(first_token(rest[: len(between)])) if closing and rest else rest

    async def extended(self, render: Callable[..., Awaitable[list[int]]]) -> list[int] | None:
        """The next prompt, by a `Render` that gives ids. Each stands as one character, so that the search is shared."""

        async def spelled(turn: Turn, messages: Sequence[Message], prompting: bool) -> str:
            return "".join(map(chr, await render(turn, messages, prompting)))

        rest = await self.after_sample(spelled, chr(self.ids[-1]), lambda text: text[0]) if self.ids else None
        return None if rest is None else [*self.ids, *map(ord, rest)]

    @property
    def sampled_ids(self) -> list[int]:
        return [token for span in self.spans for token in span.ids]

    def interrupt(self, prompt: list[int], span: Span) -> Interrupted:
        self.prompt = prompt
        self.spans.append(span)
        return Interrupted(self)

    def joined(self, prompt: list[int], last: Span) -> Tokens:
        """The whole of a turn that `last` has ended."""
        spans = [*self.spans, last]
        counts = [(span.policy_version, len(span.ids)) for span in spans if span.ids] if self.spans else ()
        return Tokens(prompt, self.sampled_ids + last.ids, [p for span in spans for p in span.logprobs], counts)


def seed_after(seed: int, sampled: int) -> int:
    """The rest of a turn must not draw the random numbers of its beginning again."""
    return (seed + sampled * 0x9E3779B1) & 0x7FFF_FFFF


def _stand_in(turn: Turn, digit: str) -> Turn:
    calls = [replace(call, arguments="{}") for call in turn.calls]
    if calls:
        calls[-1].arguments = f'{{"x": "{STAND_IN}{digit}"}}'
    return Turn("" if calls else STAND_IN + digit, calls, "stop", Usage())

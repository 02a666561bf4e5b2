"""Transcripts as turns, lined up with one another."""

import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Any

import msgspec
import orjson

from rollmill_workers.rows import Step, UserCall, user_calls_by_message


@dataclass
class Call:
    name: str
    arguments: Any
    """Parsed, or the text as sent if that is not JSON."""
    result: str | None = None
    step: Step | None = None

    def differs_in(self, argument: str, rivals: Sequence["Call"]) -> bool:
        others = (rival.arguments for rival in rivals if isinstance(rival.arguments, dict))
        return any(argument not in other or other[argument] != self.arguments[argument] for other in others)


@dataclass
class Turn:
    """One message, with the results of its tool calls."""

    role: str
    text: str
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    step: Step | None = None
    number: int | None = None
    """Counts the agent's turns."""
    user_calls: list[Call] = field(default_factory=list)
    """What the simulated user did before saying this."""

    @property
    def action(self) -> Hashable:
        """What it does, whatever the wording."""
        return self.role, tuple((call.name, json.dumps(call.arguments, sort_keys=True)) for call in self.calls)

    @property
    def content(self) -> Hashable:
        return self.action, self.text, tuple(call.result for call in self.calls), repr(self.user_calls)


@dataclass
class Line:
    """What each transcript has at one point."""

    turns: list[Turn | None]
    first_divergence: bool = False
    first_different_call: bool = False

    @property
    def same(self) -> bool:
        return len({turn and turn.content for turn in self.turns}) == 1

    @property
    def same_calls(self) -> bool:
        return len({turn.action if turn and turn.calls else None for turn in self.turns}) == 1

    def rivals(self, own: Turn, place: int) -> list[Call]:
        """The calls to the same tool that stand beside one of a turn's."""
        calls = (turn.calls[place] for turn in self.turns if turn and turn is not own and place < len(turn.calls))
        return [call for call in calls if call.name == own.calls[place].name]


def turns_of(record: Mapping[str, Any]) -> list[Turn]:
    steps = {step.message: step for step in msgspec.json.decode(record.get("timeline") or "[]", type=list[Step])}
    turns: list[Turn] = []
    unanswered: list[tuple[str | None, Call]] = []
    replies, user_calls = 0, user_calls_by_message(record.get("user_calls"))
    for position, message in enumerate(json.loads(record["messages"] or "[]")):
        role, text, step = str(message.get("role")), _text(message.get("content")), steps.get(position)
        if role == "tool" and unanswered:
            ids = [call_id for call_id, _ in unanswered]
            answered = message.get("tool_call_id")
            _, call = unanswered.pop(ids.index(answered) if answered in ids else 0)
            call.result, call.step = text, step
            continue
        unanswered = [(call.get("id"), _call(call["function"])) for call in message.get("tool_calls") or ()]
        reasoning = _text(message.get("reasoning_content") or message.get("reasoning"))
        replies += role == "assistant"
        number = replies if role == "assistant" else None
        turns.append(Turn(role, text, reasoning, [call for _, call in unanswered], step, number))
        turns[-1].user_calls = list(map(_user_call, user_calls.pop(position, ())))
    # The episode ended before the user spoke.
    return turns + [Turn("user", "", user_calls=list(map(_user_call, last))) for last in user_calls.values()]


def _user_call(made: UserCall) -> Call:
    call = _call({"name": made.name, "arguments": made.arguments})
    call.result, call.step = made.result, Step(0, error=made.error)
    return call


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(_text(part.get("text", part) if isinstance(part, dict) else part) for part in content)
    return "" if content is None else content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def _call(function: Mapping[str, Any]) -> Call:
    arguments = _text(function.get("arguments"))
    try:
        parsed = json.loads(arguments)
        orjson.dumps(parsed)  # Refuses what is nested too deeply to compare and show.
        return Call(str(function.get("name")), parsed)
    except (ValueError, RecursionError, orjson.JSONEncodeError):
        return Call(str(function.get("name")), arguments)


def line_up(transcripts: Sequence[Sequence[Turn]]) -> list[Line]:
    """Pair each transcript's turns with the first one's, so that an extra call does not shift all that follows."""
    slots: dict[tuple[int, int], list[Turn | None]] = {}
    for column, turns in enumerate(transcripts):
        for slot, turn in zip(_slots(transcripts[0], turns), turns, strict=True):
            slots.setdefault(slot, [None] * len(transcripts))[column] = turn
    lines = [Line(slots[slot]) for slot in sorted(slots)]
    if divergent := next((line for line in lines if not line.same), None):
        divergent.first_divergence = True
    if divergent := next((line for line in lines if not line.same_calls), None):
        divergent.first_different_call = True
    return lines


def _slots(first: Sequence[Turn], turns: Sequence[Turn]) -> list[tuple[int, int]]:
    """(n, 0) is beside the first transcript's turn n, and (n, k) is the kth extra turn after it."""
    slots = []
    matcher = SequenceMatcher(None, [turn.action for turn in first], [turn.action for turn in turns])
    for _, start, end, own_start, own_end in matcher.get_opcodes():
        for place in range(start, start + own_end - own_start):
            slots.append((place, 0) if place < end else (end - 1, place - end + 1))
    return slots

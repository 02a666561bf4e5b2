"""Conversations lined up with one another: by their tool calls first, and by what was said only between those."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import pairwise

from rollmill.viewer.evidence.turns import Call, Turn
from rollmill_workers.prefix import shared_length


@dataclass
class Line:
    """What each conversation has at one point. A turn here has at most one call of the main conversation."""

    turns: list[Turn | None]
    first_divergence: bool = False
    different_call: int | None = None
    """Set on one line: the number of the first call at which the sequences of calls differ."""

    @property
    def same(self) -> bool:
        return len({turn and turn.content for turn in self.turns}) == 1

    def rivals(self, own: Call) -> list[Call]:
        """The calls to the same tool that stand beside this one."""
        calls = filter(None, map(_made, self.turns))
        return [call for call in calls if own.number and call is not own and call.name == own.name]


def line_up(conversations: Sequence[Sequence[Turn]]) -> list[Line]:
    """Pair each one's turns with the first one's, so that an extra call does not shift all that follows."""
    columns = [[part for turn in turns for part in _by_call(turn)] for turns in conversations]
    slots: dict[tuple[int, int], list[Turn | None]] = {}
    for column, turns in enumerate(columns):
        for slot, turn in zip(_slots(columns[0], turns), turns, strict=True):
            slots.setdefault(slot, [None] * len(columns))[column] = turn
    lines = [Line(slots[slot]) for slot in sorted(slots)]
    if divergent := next((line for line in lines if not line.same), None):
        divergent.first_divergence = True
    actions = [[call.action for call in map(_made, turns) if call] for turns in columns]
    number = 1 + min((shared_length(actions[0], other) for other in actions), default=0)
    holding = (line for line in lines for call in map(_made, line.turns) if call and call.number == number)
    if divergent := next(holding, None):
        divergent.different_call = number
    return lines


def _made(turn: Turn | None) -> Call | None:
    return turn.calls[0] if turn and turn.calls and turn.calls[0].number else None


def _by_call(turn: Turn) -> list[Turn]:
    """One model may make in one reply the calls that another makes in several."""
    if not _made(turn):
        return [turn]
    further = (Turn(turn.role, "", calls=[call], number=turn.number, continues=True) for call in turn.calls[1:])
    return [replace(turn, calls=turn.calls[:1]), *further]


def _slots(first: Sequence[Turn], turns: Sequence[Turn]) -> Iterator[tuple[int, int]]:
    """(n, 0) is beside the first conversation's turn n, and (n, k) is the kth extra turn after it."""
    beside, slot = dict(_paired_turns(turns, first)), (-1, 0)
    for at in range(len(turns)):
        slot = (beside[at], 0) if at in beside else (slot[0], slot[1] + 1)
        yield slot


def _paired_turns(ours: Sequence[Turn], theirs: Sequence[Turn]) -> Iterator[tuple[int, int]]:
    here, there = ([at for at, turn in enumerate(turns) if _made(turn)] for turns in (ours, theirs))
    actions = [ours[at].calls[0].action for at in here], [theirs[at].calls[0].action for at in there]
    calls = [(here[one], there[other]) for one, other in _pairs(*actions, unequal=True)]
    yield from calls
    for (start, other_start), (end, other_end) in pairwise([(-1, -1), *calls, (len(ours), len(theirs))]):
        here, there = _talk(ours, start + 1, end), _talk(theirs, other_start + 1, other_end)
        roles = [(ours[at].role, ours[at].model) for at in here], [(theirs[at].role, theirs[at].model) for at in there]
        yield from ((here[one], there[other]) for one, other in _pairs(*roles, unequal=False))


def _talk(turns: Sequence[Turn], start: int, end: int) -> list[int]:
    return [at for at in range(start, end) if not _made(turns[at])]


def _pairs(ours: Sequence[Hashable], theirs: Sequence[Hashable], unequal: bool) -> Iterator[tuple[int, int]]:
    """The places of items that go together. With `unequal`, so do those that take one another's place."""
    start = shared_length(ours, theirs)  # The longest match may lie elsewhere, and would part these.
    yield from ((at, at) for at in range(start))
    for kind, *ends in SequenceMatcher(None, ours[start:], theirs[start:], autojunk=False).get_opcodes():
        if unequal or kind == "equal":
            low, high, other_low, other_high = (start + end for end in ends)
            yield from zip(range(low, high), range(other_low, other_high), strict=False)

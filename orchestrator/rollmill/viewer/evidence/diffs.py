"""A unified diff whose time follows the number of lines. difflib's grows with lines times changes."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from difflib import Match, SequenceMatcher

_CONTEXT = 2


def diff_lines(old: list[str], new: list[str]) -> Iterator[str]:
    for group in _Matcher(old, new).get_grouped_opcodes(_CONTEXT):
        yield f"@@ -{_span(group[0][1], group[-1][2])} +{_span(group[0][3], group[-1][4])} @@"
        for kind, start, end, new_start, new_end in group:
            yield from (f"{' ' if kind == 'equal' else '-'}{line}" for line in old[start:end])
            yield from (f"+{line}" for line in new[new_start:new_end] if kind != "equal")


def _span(start: int, end: int) -> str:
    return str(end) if end - start == 1 else f"{min(start + 1, end)},{end - start}"


class _Matcher(SequenceMatcher[str]):
    """As in patience diff, lines that each text has once are paired first. difflib searches only between them."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__(None, old, new)
        in_old, in_new, places = Counter(old), Counter(new), {line: at for at, line in enumerate(new)}
        pairs = [(at, places[line]) for at, line in enumerate(old) if in_old[line] == in_new[line] == 1]
        self._pairs = _longest_in_order(pairs)

    def find_longest_match(self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None) -> Match:
        if (at := bisect_left(self._pairs, (alo,))) < bisect_left(self._pairs, (ahi,)):
            return Match(*self._pairs[at], 1)
        return super().find_longest_match(alo, ahi, blo, bhi)


def _longest_in_order(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The longest subsequence whose second members rise."""
    ends: list[int] = []
    ranks = []
    for _, place in pairs:
        ranks.append(rank := bisect_left(ends, place))
        ends[rank : rank + 1] = [place]
    kept: list[tuple[int, int]] = []
    for pair, rank in zip(reversed(pairs), reversed(ranks), strict=True):
        if rank == len(ends) - len(kept) - 1:
            kept.append(pair)
    return kept[::-1]

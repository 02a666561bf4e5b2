"""How far two sequences agree."""

from bisect import bisect_left
from collections.abc import Sequence


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of their common start. Both must be of one type, since slices are compared, at native speed."""
    return bisect_left(range(len(first)), True, key=lambda at: second[: at + 1] != first[: at + 1])

"""Whether two values are equal: as `==` has it, but through arrays, frames and objects without an `__eq__` too."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rollmill_envs.state.parts import PLAIN_DICTS, Fields, Items, kind_of, opened
from rollmill_envs.state.values import ATOMS, MISSING


class Equality:
    """Compares part by part, and leaves values that have no parts to `test`. NaN equals itself."""

    __slots__ = ("_key_order", "_test")

    def __init__(self, test: Callable[[Any, Any], Any], key_order: bool = False) -> None:
        self._test, self._key_order = test, key_order

    def equal(self, a: Any, b: Any, within: tuple[tuple[int, int], ...] = ()) -> bool:
        if a is b:
            return True
        if type(a) in PLAIN_DICTS and type(b) in PLAIN_DICTS:
            return self._fields(a, b, within)
        if type(a) not in ATOMS or type(b) not in ATOMS:
            if (pair := (id(a), id(b))) in within:  # Objects that refer to each other.
                return True
            left, right = opened(a), opened(b)
            if (kind := kind_of(left)) is not kind_of(right) or a is MISSING or b is MISSING:
                return False
            if kind:
                compare = self._fields if isinstance(left, dict) else self._items
                return compare(left, right, (*within, pair))
            a, b = left, right
        return self._test(a, b) is True or ((a != a) is True and (b != b) is True)

    def unmatched(self, items: Iterable[Any], pool: list[Any], within: Any = ()) -> Iterator[Any]:
        """The items with no equal in `pool`. Each match is taken out of it."""
        for item in items:
            at = next((at for at, other in enumerate(pool) if self.equal(item, other, within)), None)
            if at is None:
                yield item
            else:
                del pool[at]

    def _fields(self, a: Any, b: Any, within: Any) -> bool:
        ordered = self._key_order
        if type(a) is type(b) is Fields:
            ordered = ordered or (a.ordered and b.ordered)
            if isinstance(a.source, Counter) and isinstance(b.source, Counter):
                a, b = ({key: count for key, count in side.items() if count != 0} for side in (a, b))
        if len(a) != len(b) or (ordered and list(a) != list(b)):
            return False
        for key, value in a.items():
            other = b.get(key, MISSING)
            if value is not other and not self.equal(value, other, within):
                return False
        return True

    def _items(self, a: Any, b: Any, within: Any) -> bool:
        if len(a) != len(b):
            return False
        if type(a) is Items and not a.ordered:
            if a.kind is set:
                a, b = _likely_pairs(a, b)
            return not any(True for _ in self.unmatched(a, list(b), within))
        return all(one is other or self.equal(one, other, within) for one, other in zip(a, b, strict=True))


def _likely_pairs(a: list[Any], b: list[Any]) -> tuple[list[Any], list[Any]]:
    """Members of two sets in one order, so that matching them takes one pass."""
    return tuple(sorted(side, key=lambda item: hash(item) if item.__hash__ else 0) for side in (a, b))  # type: ignore[return-value]


def _exactly(a: Any, b: Any) -> Any:
    return type(a) is type(b) and a == b


same = Equality(_exactly).equal
"""Tells 1, 1.0 and True apart. The order of a plain dict's keys does not count."""

same_in_order = Equality(_exactly, key_order=True).equal

"""A trial's state change beside the expected one, down to the single values that differ."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from rollmill_envs.grade import Change, Difference, Grade
from rollmill_envs.state.equality import same
from rollmill_envs.state.values import MISSING

_DEEPEST = 8

_Place = tuple[str, str, str]


class Value(NamedTuple):
    """A side that has no such value is MISSING."""

    table: str
    key: str
    path: str
    before: Any
    expected: Any
    actual: Any
    verdict: str
    """A kind of difference, `match`, or `not_graded` where the grader found no fault with what differs."""

    @property
    def wrong(self) -> bool:
        return self.verdict not in ("match", "not_graded")


def compare(grade: Grade) -> list[Value]:
    """Rows with a difference come first. Only the grader's differences count as wrong."""
    done, wanted = _by_field(grade.changes or []), _by_field(grade.expected or [])
    differences = _differences_by_field(grade.differences)
    values = []
    for place in {**differences, **wanted, **done}:
        change, difference = done.get(place) or wanted.get(place), differences.get(place)
        before = change.before if change else MISSING
        if difference:
            expected = before if change and difference.kind == "extra_effect" else difference.expected
            actual = before if change and difference.kind == "missing_effect" else difference.actual
        else:
            expected, actual = (side[place].after if place in side else before for side in (wanted, done))
        verdict = difference.kind if difference else "not_graded"
        found = [
            Value(*place[:2], path, old, want, got, "match" if same(want, got) else verdict)
            for path, old, want, got in _leaves(place[2], (before, expected, actual), _DEEPEST)
        ]
        if difference and not any(value.wrong for value in found):
            found = [Value(*place, before, expected, actual, verdict)]
        values += found
    values.sort(key=lambda value: (not value.wrong, value.verdict == "match"))
    rows = {row: rank for rank, row in enumerate(dict.fromkeys(value[:2] for value in values))}
    return sorted(values, key=lambda value: rows[value[:2]])


def _by_field(changes: Sequence[Change]) -> dict[_Place, Change]:
    found = {}
    for change in changes:
        before = MISSING if change.kind == "added" else change.before
        after = MISSING if change.kind == "removed" else change.after
        for field, old, new in _fields(change.field, before, after):
            found[change.table, change.key, field] = replace(change, before=old, after=new)
    return found


def _differences_by_field(differences: Sequence[Difference]) -> dict[_Place, Difference]:
    found = {}
    for whole in differences:
        sides = (MISSING if side is None and not whole.field else side for side in (whole.expected, whole.actual))
        for field, expected, actual in _fields(whole.field, *sides):
            if field == whole.field or not same(expected, actual):
                found[whole.table, whole.key, field] = replace(whole, expected=expected, actual=actual)
    return found


def _fields(field: str, *sides: Any) -> list[tuple[Any, ...]]:
    """A whole row as its fields."""
    rows: list[Any] = [{} if side is MISSING else side for side in sides]
    if field or not any(rows) or not all(isinstance(row, dict) for row in rows):
        return [(field, *sides)]
    return [(name, *(row.get(name, MISSING) for row in rows)) for name in {**rows[0], **rows[1]}]


def _leaves(path: str, sides: tuple[Any, ...], depth: int) -> Iterator[tuple[Any, ...]]:
    """The parts of (before, expected, actual) that are not the same in all three."""
    kinds = {type(side) for side in sides if side is not MISSING}
    if not depth or kinds not in ({dict}, {list}) or sum(side is MISSING for side in sides) > 1:
        yield path, *sides
        return
    parts = [{} if side is MISSING else side if kinds == {dict} else dict(enumerate(side)) for side in sides]
    for key in {**parts[0], **parts[1], **parts[2]}:
        before, expected, actual = inner = tuple(part.get(key, MISSING) for part in parts)
        if not (same(before, expected) and same(expected, actual)):
            yield from _leaves(f"{path}[{key}]" if kinds == {list} else f"{path}.{key}".lstrip("."), inner, depth - 1)

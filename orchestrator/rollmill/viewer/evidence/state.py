"""A trial's state change beside the expected one, down to the single values that differ."""

from collections.abc import Iterator, Sequence
from difflib import unified_diff
from itertools import islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from rollmill_envs.grade import MORE, Change, Difference, Grade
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

    @property
    def has_lines(self) -> bool:
        """It is a text of several lines, such as a file's."""
        sides = [side for side in (self.before, self.expected, self.actual) if side is not MISSING]
        return all(isinstance(side, str) for side in sides) and any("\n" in side.rstrip() for side in sides)

    def sides_to_diff(self, compared: bool) -> list[str]:
        """Those from which `actual` differs. Without anything to be `compared` with, only `before` counts."""
        sides = ["expected"] * compared + ["before"] * (not compared or self.before != self.expected)
        return [side for side in sides if getattr(self, side) != self.actual]

    def changed_lines(self, side: str) -> list[tuple[str, str]]:
        """From `before` or `expected` to `actual`: each line after its sign, and `@` where a stretch begins."""
        texts = getattr(self, side), self.actual
        end = "\n" * all(text is MISSING or text.endswith("\n") for text in texts)
        old, new = (list[str]() if text is MISSING else text.removesuffix(end).split("\n") for text in texts)
        return [(line[0], line[1:]) for line in diff_lines(old, new)]


def diff_lines(old: Sequence[str], new: Sequence[str]) -> Iterator[str]:
    """A unified diff, without the two lines that name files."""
    return islice(unified_diff(old, new, lineterm="", n=2), 2, None)


def cut_tables(grade: Grade) -> list[str]:
    """Those in which more differs than the grade lists."""
    return sorted({table for entries in (grade.changes, grade.expected, grade.differences) for table in _cut(entries)})


def _cut(entries: Sequence[Change | Difference] | None) -> set[str]:
    return {entry.table for entry in entries or () if entry.key == MORE}


def compare(grade: Grade) -> list[Value]:
    """Rows with a difference come first. Only the grader's differences count as wrong."""
    done, wanted = _by_field(grade.changes or []), _by_field(grade.expected or [])
    differences = _differences_by_field(grade.differences)
    values, listed = [], [(done, _cut(grade.changes)), (wanted, _cut(grade.expected))]
    for place in {**differences, **wanted, **done}:
        unknown = place not in differences and any(place not in side and place[0] in cut for side, cut in listed)
        if place[1] == MORE or unknown:
            continue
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

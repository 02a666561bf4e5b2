"""Where a final state differs from the solution's, apart from unordered and ignored paths and spellings of numbers."""

import json
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from rollmill_envs.grade import Change, Difference
from rollmill_envs.state.diff import by_key, edit_changes, label, shown, split_rows
from rollmill_envs.state.equality import Equality
from rollmill_envs.state.parts import Fields, Items, alias, kind_of, opened
from rollmill_envs.state.snapshot import Snapshot
from rollmill_envs.state.values import MISSING
from rollmill_envs.task import StatePath, Task

_Rules = list[tuple[tuple[str, ...], bool]]
"""What is left of each path, and whether it is ignored rather than unordered."""

_UNORDERED = ((), False)
_IGNORED = ((), True)
_ALL_ROWS_IGNORED = (("*",), True)


def _rounded(value: Any) -> Any:
    return round(float(f"{value:.14g}"), 9) if isinstance(value, float) and not value.is_integer() else value


def _close(a: Any, b: Any) -> Any:
    """A model that writes 250.0 for 250, or adds amounts in another order, has made no mistake."""
    return (type(a) is bool) == (type(b) is bool) and ((a == b) is True or _rounded(a) == _rounded(b))


_FAIR = Equality(_close)
_alike = _FAIR.equal


class _Sides(NamedTuple):
    """One place, before and after, for the solution and the trial. A server may start each session differently."""

    solution_start: Any
    expected: Any
    start: Any
    actual: Any


def real_differences(task: Task, solved: Snapshot, db: Snapshot) -> list[Difference]:
    rules = _rules(task)
    wanted, done = solved.written(), db.written()
    found: list[Difference] = []
    for name in wanted | done:
        ours, theirs = wanted.get(name, ()), done.get(name, ())
        keys = None if ours is None or theirs is None else dict.fromkeys([*ours, *theirs])
        sides = _Sides(*solved.sides(name, keys), *db.sides(name, keys))
        for_table = _under(rules, name)
        if _ALL_ROWS_IGNORED in for_table and by_key(sides.expected, sides.actual):
            continue
        if for_table:
            sides = _Sides(*(_normal(side, for_table) for side in sides))
            if _UNORDERED in for_table:
                sides = _without_new_keys(sides)
        found += _differing((name,), sides)
    return found


def changes_that_count(task: Task, db: Snapshot) -> list[Change]:
    rules = _rules(task)
    changes = []
    for name, keys in db.written().items():
        for_table = _under(rules, name)
        before, after = (_normal(side, for_table) for side in db.sides(name, keys))
        if _UNORDERED in for_table:
            after = _without_new_keys(_Sides(before, before, before, after)).actual
        changes += [change for edit in split_rows(name, before, after) for change in edit_changes(*edit)]
    return changes


def _differing(place: tuple[Any, ...], sides: _Sides, in_new_row: bool = False) -> list[Difference]:
    if _alike(sides.expected, sides.actual):
        return []
    unasked, undone = _alike(sides.solution_start, sides.expected), _alike(sides.start, sides.actual)
    inside = list(_inside(sides, len(place)))
    is_new_row = len(place) == 2 and sides.start is MISSING
    if found := [item for key, part in inside for item in _differing((*place, key), part, is_new_row)]:
        return found
    if (inside or (unasked and undone)) and not _alike(sides.solution_start, sides.start):
        return []  # They differ only in what the two started with.
    kind: Any = (
        "wrong_value" if in_new_row or not (unasked or undone) else "missing_effect" if undone else "extra_effect"
    )
    table, key, field = map(label, (*place, MISSING, MISSING)[:3])
    return [Difference(table, key, field, kind, shown(sides.expected), shown(sides.actual))]


def _inside(sides: _Sides, depth: int) -> Iterator[tuple[Any, _Sides]]:
    """The rows of a table, or the fields of a row that both sides have."""
    if depth == 1 or (depth == 2 and all(isinstance(opened(row), dict) for row in sides[1::2])):
        ends = by_key(sides.expected, sides.actual)
        if ends:
            first, second = ((by_key(start) or [{}])[0] for start in sides[::2])
            for key in {**ends[0], **ends[1]}:
                yield key, _Sides(*(side.get(key, MISSING) for side in (first, ends[0], second, ends[1])))


def _without_new_keys(sides: _Sides) -> _Sides:
    """A table's new rows are paired off by value, and those that are left get numbers for keys."""
    tables: list[Any] = [{} if side is MISSING else side for side in sides]
    if not all(isinstance(table, dict) for table in tables):
        return sides
    wanted, done = (
        sorted((row for key, row in after.items() if key not in before), key=_rough_order)
        for before, after in (tables[:2], tables[2:])
    )
    wanted = list(_FAIR.unmatched(wanted, done))

    def renamed(before: Any, after: Any, new_rows: list[Any]) -> Any:
        if after is MISSING:
            return after
        rows = {key: row for key, row in after.items() if key in before}
        return _like(after, rows | {f"(new row {number})": row for number, row in enumerate(new_rows, 1)}, False)

    return sides._replace(
        expected=renamed(tables[0], sides.expected, wanted), actual=renamed(tables[2], sides.actual, done)
    )


def _rules(task: Task) -> _Rules:
    return [(_parts(path), False) for path in task.unordered] + [(_parts(path), True) for path in task.ignore]


def _parts(path: StatePath) -> tuple[str, ...]:
    return tuple(path.split(".") if isinstance(path, str) else map(str, path))


def _under(rules: _Rules, key: Any, owner: Any = None) -> _Rules:
    name, other = str(key), alias(owner, key)
    return [(path[1:], ignored) for path, ignored in rules if path and (fnmatchcase(name, path[0]) or other == path[0])]


def _normal(value: Any, rules: _Rules) -> Any:
    """Without its ignored parts, and with its unordered ones marked."""
    if not rules:
        return value
    if _IGNORED in rules:
        return MISSING
    parts, ordered = opened(value), _UNORDERED not in rules
    if isinstance(parts, dict):
        fields = ((key, _normal(item, _under(rules, key, parts))) for key, item in parts.items())
        return _like(parts, {key: item for key, item in fields if item is not MISSING}, ordered)
    if isinstance(parts, list):
        items = (_normal(item, _under(rules, index, parts)) for index, item in enumerate(parts))
        kept = [item for item in items if item is not MISSING]
        kind = kind_of(parts) or list
        return Items(kept if ordered else sorted(kept, key=_rough_order), kind, ordered and kind is not set)
    return value


def _like(parts: dict[Any, Any], fields: dict[Any, Any], ordered: bool) -> dict[Any, Any]:
    return Fields(fields, parts.kind, parts.source, ordered and parts.ordered) if type(parts) is Fields else fields


def _rough_order(value: Any) -> str:
    """It puts most equal values in the same place, which makes pairing them quick and their differences readable."""
    return json.dumps(shown(value), sort_keys=True)

"""Where a final state differs from the solution's, apart from unordered and ignored paths and spellings of numbers."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from rollmill_envs.disk.snapshot import DiskSnapshot
from rollmill_envs.errors import InfrastructureError
from rollmill_envs.grade import MORE, Change, Difference
from rollmill_envs.state.diff import by_key, edit_changes, label, shown, split_rows
from rollmill_envs.state.edits import Edits, Place, to_store
from rollmill_envs.state.equality import Equality
from rollmill_envs.state.parts import PLAIN_DICTS, Fields, Items, alias, kind_of, opened
from rollmill_envs.state.snapshot import Snapshot
from rollmill_envs.state.values import MISSING
from rollmill_envs.task import StatePath, Task

_Rules = list[tuple[tuple[str, ...], bool]]
"""What is left of each path, and whether it is ignored rather than unordered."""

_UNORDERED = ((), False)
_IGNORED = ((), True)
_ALL_ROWS_IGNORED = (("*",), True)
_SPARE_ROWS = 10_000
_SIMPLE = frozenset({str, int, float, bool, type(None)})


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
    if isinstance(solved, DiskSnapshot) and isinstance(db, DiskSnapshot):
        for place in solved.captured | db.captured:
            found += _captured_differences(task, place, solved.captured.get(place), db.captured.get(place))
    return found


def rows_needed(task: Task, solved: Snapshot | None, place: Place, has_key: bool) -> int | None:
    """A trial that changed many more rows than the solution has failed, whatever the rest of them hold."""
    if not isinstance(solved, DiskSnapshot):
        return _SPARE_ROWS
    rules = _for_table(task, place)
    if _IGNORED in rules or _ALL_ROWS_IGNORED in rules:
        return _SPARE_ROWS
    if not has_key or any(ignored for _, ignored in rules):
        return None
    return _SPARE_ROWS + (len(solved.captured[place].rows) if place in solved.captured else 0)


def _captured_differences(task: Task, place: Place, wanted: Edits | None, done: Edits | None) -> list[Difference]:
    ours, theirs = wanted.rows if wanted else {}, done.rows if done else {}
    kinds = {edits.keys for edits in (wanted, done) if edits}
    rules = _for_files(task, place[0]) if "path" in kinds else _for_table(task, place)
    if _IGNORED in rules or _ALL_ROWS_IGNORED in rules:
        return []
    start, expected, actual = tables = ({}, {}, {})  # type: ignore[var-annotated]
    for key, (before, _) in (ours | theirs).items():
        for_row = _under_path(rules, key) if "path" in kinds else _under(rules, key)
        rows = (before, *(side[key][1] if key in side else before for side in (ours, theirs)))
        for table, row in zip(tables, rows, strict=True):
            if (row := _normal(row, for_row)) is not MISSING:
                table[key] = row
    if "path" in kinds:
        _drop_bare_folders(start, expected, actual, ours | theirs)
    if kinds == {"rowid"} and _same_rows(expected, actual):
        return []
    sides = _Sides(start, expected, start, actual)
    if _UNORDERED in rules or kinds == {"rowid"}:
        sides = _without_new_keys(sides)
    name = ".".join(place)
    found, left_out = to_store(_differing((name, key), row) for key, row in _inside(sides, 1))
    if not found and done and not done.complete:
        raise InfrastructureError(f"Too many rows of {name} were changed to compare them all.")
    for difference in found:
        difference.file = "path" in kinds
    return [*found, Difference(name, MORE, "", left_out.kind, None, None)] if left_out else found


def _same_rows(expected: dict[Any, Any], actual: dict[Any, Any]) -> bool:
    if len(expected) != len(actual):
        return False
    ours, theirs = (sorted(side.values(), key=_rough_order) for side in (expected, actual))
    return next(_FAIR.unmatched(ours, theirs), MISSING) is MISSING


def _drop_bare_folders(start: dict[str, Any], expected: dict[str, Any], actual: dict[str, Any], paths: Any) -> None:
    """A new folder that was made only for ignored files is ignored with them."""
    ignored = [path for path in paths if path not in start and path not in expected and path not in actual]
    holders = {str(folder) for path in ignored for folder in PurePosixPath(path).parents} - start.keys()
    for side in (expected, actual) if holders else ():
        needed = {str(folder) for path in side.keys() - holders for folder in PurePosixPath(path).parents}
        for folder in (holders - needed) & side.keys():
            if side[folder].get("type") == "folder":
                del side[folder]


def _for_table(task: Task, place: Place) -> _Rules:
    """What is said of a whole database holds for each of its tables."""
    rules = _under(_rules(task), place[0])
    return [rule for rule in rules if not rule[0]] + _under(rules, place[1])


def _for_files(task: Task, folder: str) -> _Rules:
    """File names have dots, so in a text all that follows the folder's name is one pattern."""
    paths = [re.split(r"[./]", path, maxsplit=1) if isinstance(path, str) else path for path in task.ignore]
    rules = _under([(tuple(map(str, path)), True) for path in paths], folder)
    return rules + [rule for rule in _under(_rules(task), folder) if rule == _UNORDERED]


def _under_path(rules: _Rules, path: str) -> _Rules:
    """What is said of a folder holds for all that is in it."""
    names = [path, *map(str, PurePosixPath(path).parents[:-1])] if rules else []
    return [
        (parts[1:], ignored)
        for parts, ignored in rules
        if parts and any(fnmatchcase(name, parts[0].rstrip("/")) for name in names)
    ]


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
    wanted, done = _unpaired(wanted, done)

    def renamed(before: Any, after: Any, new_rows: list[Any]) -> Any:
        if after is MISSING:
            return after
        rows = {key: row for key, row in after.items() if key in before}
        return _like(after, rows | {f"(new row {number})": row for number, row in enumerate(new_rows, 1)}, False)

    return sides._replace(
        expected=renamed(tables[0], sides.expected, wanted), actual=renamed(tables[2], sides.actual, done)
    )


def _unpaired(wanted: list[Any], done: list[Any]) -> tuple[list[Any], list[Any]]:
    """Each side's rows that have no equal on the other. Only rows that agree in their simple fields are compared."""
    rows, simple = wanted + done, []
    if rows and PLAIN_DICTS.issuperset(map(type, rows)):
        simple = [name for name in rows[0] if _SIMPLE.issuperset(type(row.get(name)) for row in rows)]

    def gist(row: Any) -> tuple[Any, ...]:
        return tuple(_rounded(value) for name in simple if (value := row.get(name)) == value)  # NaN is left out

    pools, left = defaultdict(list), []
    for place, row in enumerate(done):
        pools[gist(row)].append(place)
    for row in wanted:
        pool = pools[gist(row)]
        if (at := next((at for at, place in enumerate(pool) if _alike(row, done[place])), None)) is None:
            left.append(row)
        else:
            del pool[at]
    return left, [done[place] for place in sorted(chain.from_iterable(pools.values()))]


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

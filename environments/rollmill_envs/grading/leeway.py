"""How a final state may differ from the solution's: in unordered and ignored paths, and in spelling numbers."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from rollmill_envs.grade import Change, Difference
from rollmill_envs.state.diff import Edit, as_data, differences, edit_changes
from rollmill_envs.state.values import MISSING, same
from rollmill_envs.task import StatePath

_Rules = list[tuple[tuple[str, ...], bool]]
"""What is left of each path, and whether it is ignored rather than unordered."""

_UNORDERED = ((), False)
_IGNORED = ((), True)


def changes_that_count(
    edits: Iterable[Edit], unordered: Sequence[StatePath], ignore: Sequence[StatePath]
) -> list[Change]:
    rules = [(_parts(path), False) for path in unordered] + [(_parts(path), True) for path in ignore]
    changes = []
    new_rows = defaultdict(list)
    for table, key, before, after in edits:
        for_table = _under(rules, table)
        if _IGNORED in for_table:
            continue
        for_row = for_table if key is MISSING else _under(for_table, key)
        before, after = _normal(as_data(before), for_row), _normal(as_data(after), for_row)
        if _UNORDERED in for_table and key is not MISSING and before is MISSING and after is not MISSING:
            new_rows[table].append(after)
        else:
            changes += edit_changes(table, key, before, after)
    for table, rows in new_rows.items():
        for number, row in enumerate(sorted(rows, key=_canonical), 1):
            changes += edit_changes(table, f"(new row {number})", MISSING, row)
    return changes


def real_differences(expected: Sequence[Change], actual: Sequence[Change]) -> list[Difference]:
    """A model that writes 250.0 for 250, or adds amounts in another order, has made no mistake."""
    return [
        found
        for found in differences(expected, actual)
        if same(found.expected, found.actual) or not same(_whole(found.expected), _whole(found.actual))
    ]


def _whole(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _whole(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_whole, value))
    if isinstance(value, float) and not value.is_integer():
        value = round(float(f"{value:.14g}"), 9)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _parts(path: StatePath) -> tuple[str, ...]:
    return tuple(path.split(".") if isinstance(path, str) else map(str, path))


def _under(rules: _Rules, key: Any) -> _Rules:
    return [(path[1:], ignored) for path, ignored in rules if path and fnmatchcase(str(key), path[0])]


def _normal(value: Any, rules: _Rules) -> Any:
    if not rules:
        return value
    if _IGNORED in rules:
        return MISSING
    if isinstance(value, dict):
        fields = ((key, _normal(item, _under(rules, key))) for key, item in value.items())
        return {key: item for key, item in fields if item is not MISSING}
    if isinstance(value, list):
        items = (_normal(item, _under(rules, index)) for index, item in enumerate(value))
        kept = [item for item in items if item is not MISSING]
        return sorted(kept, key=_canonical) if _UNORDERED in rules else kept
    return value


def _canonical(value: Any) -> str:
    return json.dumps(_whole(value), sort_keys=True)

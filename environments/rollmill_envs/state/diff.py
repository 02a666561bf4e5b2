"""Changes keyed by table, row and field, and how two lists of them differ."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import to_jsonable_python

from rollmill_envs.grade import Change, Difference
from rollmill_envs.state.equality import same
from rollmill_envs.state.parts import Items, kind_of, opened
from rollmill_envs.state.values import MISSING

Edit = tuple[str, Any, Any, Any]
"""Table, key, before and after. An absent side is MISSING, as is the key of a top-level value that is no table."""

_JSON_ATOMS = frozenset({str, int, float, bool, type(None)})


def row_changes(table: str, key: Any, before: Any, after: Any) -> list[Change]:
    """One change for each field that differs, or one for the whole row if a side is None or is not a record."""
    return edit_changes(table, key, MISSING if before is None else before, MISSING if after is None else after)


def table_changes(table: str, before: dict[str, Any], after: dict[str, Any]) -> Iterator[Change]:
    """The changes between two plain tables of rows by key."""
    for key in before | after:
        if before.get(key) != after.get(key):
            yield from row_changes(table, key, before.get(key), after.get(key))


def edit_changes(table: str, key: Any, before: Any, after: Any) -> list[Change]:
    old, new = opened(before), opened(after)
    if key is not MISSING and isinstance(old, dict) and kind_of(old) is kind_of(new):
        changes = [_change(table, key, *field) for field in _unequal(old, new)]
        if changes:
            return changes
    return [] if same(before, after) else [_change(table, key, MISSING, before, after)]


def split_rows(table: str, before: Any, after: Any) -> list[Edit]:
    """The edits that turn one top-level value into another: by key or position, if any row tells them apart."""
    if same(before, after):
        return []
    sides = by_key(before, after)
    edits = [(table, *row) for row in _unequal(*sides)] if sides else []
    return edits or [(table, MISSING, before, after)]


def by_key(*values: Any) -> list[dict[Any, Any]] | None:
    """The parts of values of one kind, by name or position. An absent value has none."""
    sides = list(map(opened, values))
    kinds = {kind_of(side) for side in sides if side is not MISSING}
    if len(kinds) != 1 or kinds & {None, set}:
        return None
    return [{} if side is MISSING else side if isinstance(side, dict) else dict(enumerate(side)) for side in sides]


def differences(expected: Sequence[Change], actual: Sequence[Change]) -> list[Difference]:
    """Where two stored lists of changes to the same start disagree. It explains a verdict reached in another way."""
    done = {(change.table, change.key, change.field): change for change in actual}
    found = []
    for want in expected:
        place = (want.table, want.key, want.field)
        got = done.pop(place, None)
        if got is None:
            found.append(Difference(*place, "missing_effect", want.after, want.before))
        elif want.kind == got.kind == "added" and not want.field and type(want.after) is type(got.after) is dict:
            for field, wanted, value in _unequal(want.after, got.after):
                found.append(Difference(*place[:2], field, "wrong_value", shown(wanted), shown(value)))
        elif want.kind != got.kind or not same(want.after, got.after):
            found.append(Difference(*place, "wrong_value", want.after, got.after))
    found.extend(Difference(*place, "extra_effect", got.before, got.after) for place, got in done.items())
    return found


def as_data(value: Any) -> Any:
    """A copy made only of what JSON can hold."""
    if type(value) in _JSON_ATOMS or value is MISSING:
        return value
    if isinstance(value, dict):
        return {str(key): item if type(item) in _JSON_ATOMS else as_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return [item if type(item) in _JSON_ATOMS else as_data(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(as_data, value), key=repr)
    return to_jsonable_python(value, bytes_mode="base64", fallback=_contents)


def _contents(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return as_data(value.__getstate__()) or repr(value)


def _unequal(before: dict[Any, Any], after: dict[Any, Any]) -> Iterator[tuple[Any, Any, Any]]:
    for key, old in before.items():
        new = after.get(key, MISSING)
        if old is not new and not same(old, new):
            yield key, old, new
    if not after.keys() <= before.keys():
        yield from ((key, MISSING, new) for key, new in after.items() if key not in before)


def shown(value: Any, within: tuple[int, ...] = ()) -> Any:
    """A value as a grade stores it: JSON, with secrets masked. It is for people, and decides nothing."""
    if type(value) in _JSON_ATOMS:
        return value
    if value is MISSING:
        return None
    if id(value) in within:
        return "..."
    within = (*within, id(value))
    parts = opened(value)
    if isinstance(parts, dict):
        return {str(key): item if type(item) in _JSON_ATOMS else shown(item, within) for key, item in parts.items()}
    if isinstance(parts, list):
        items = [item if type(item) in _JSON_ATOMS else shown(item, within) for item in parts]
        return sorted(items, key=repr) if type(parts) is Items and parts.kind is set else items
    return to_jsonable_python(parts, bytes_mode="base64", fallback=str)


def label(key: Any) -> str:
    return "" if key is MISSING else str(key)


def _change(table: str, key: Any, field: Any, before: Any, after: Any) -> Change:
    kind: Any = "added" if before is MISSING else "removed" if after is MISSING else "changed"
    return Change(str(table), label(key), label(field), kind, shown(before), shown(after))

"""Changes keyed by table, row and field, and how two lists of them differ."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import to_jsonable_python

from rollmill_envs.grade import Change, Difference
from rollmill_envs.state.values import MISSING, same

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
    if key is MISSING:
        rows = split_rows(table, before, after)
        return [
            change for _, at, old, new in rows for change in edit_changes(table, "" if at is MISSING else at, old, new)
        ]
    if not isinstance(before, dict) or not isinstance(after, dict):
        before, after = as_data(before), as_data(after)
    if isinstance(before, dict) and isinstance(after, dict):
        return [_change(table, key, field, old, new) for field, old, new in _unequal(before, after)]
    return [] if same(before, after) else [_change(table, key, "", before, after)]


def split_rows(table: str, before: Any, after: Any) -> Iterator[Edit]:
    """The edits that turn one top-level value into another: by key for dicts and by position for lists."""
    for kind in (dict, list):
        if all(side is MISSING or isinstance(side, kind) for side in (before, after)):
            for key, old, new in _unequal(_by_key(before), _by_key(after)):
                yield table, key, old, new
            return
    yield table, MISSING, before, after


def differences(expected: Sequence[Change], actual: Sequence[Change]) -> list[Difference]:
    """Where two sets of changes to the same start lead to different states."""
    done = {(change.table, change.key, change.field): change for change in actual}
    found = []
    for want in expected:
        place = (want.table, want.key, want.field)
        got = done.pop(place, None)
        if got is None:
            found.append(Difference(*place, "missing_effect", want.after, want.before))
        elif want.kind == got.kind == "added" and not want.field and type(want.after) is type(got.after) is dict:
            for field, wanted, value in _unequal(want.after, got.after):
                found.append(Difference(*place[:2], field, "wrong_value", _shown(wanted), _shown(value)))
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


def _by_key(value: Any) -> dict[Any, Any]:
    if value is MISSING:
        return {}
    return value if isinstance(value, dict) else dict(enumerate(value))


def _unequal(before: dict[Any, Any], after: dict[Any, Any]) -> Iterator[tuple[Any, Any, Any]]:
    for key, old in before.items():
        new = after.get(key, MISSING)
        if old is not new and not same(old, new):
            yield key, old, new
    if not after.keys() <= before.keys():
        yield from ((key, MISSING, new) for key, new in after.items() if key not in before)


def _shown(value: Any) -> Any:
    return None if value is MISSING else as_data(value)


def _change(table: str, key: Any, field: Any, before: Any, after: Any) -> Change:
    kind: Any = "added" if before is MISSING else "removed" if after is MISSING else "changed"
    return Change(str(table), str(key), str(field), kind, _shown(before), _shown(after))

"""Upstream's notion of equal databases.

It hashes Python's text form of the database, with each list as a tuple and each dict as a tuple of sorted pairs.
So key order is irrelevant, `250`, `250.0` and `"250"` all differ, and `{}` equals `[]`: `==` is no substitute.
"""

from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import Any

Effects = dict[tuple[str, str], str]
"""The text form of each row that is not as it began, by table and key. Equal effects mean equal hashes."""


def _tupled(value: Any) -> Any:
    if isinstance(value, dict):
        return tuple([(key, _tupled(value[key])) for key in sorted(value)])
    return tuple(map(_tupled, value)) if isinstance(value, list) else value


def _row_text(key: str, row: Any) -> str:
    return repr((key, _tupled(row)))


def effects(edits: Iterable[tuple[str, str, Any, Any]]) -> Effects:
    """No tool removes a row, so each has a final value."""
    return {
        (table, key): text
        for table, key, before, after in edits
        if (text := _row_text(key, after)) != _row_text(key, before)
    }


class DatabaseHasher:
    """Gives upstream's hash of the whole database, for comparing with its records. Grading does not need it."""

    def __init__(self, tables: Mapping[str, Mapping[str, Any]]) -> None:
        self._texts = {
            table: {key: _row_text(key, tables[table][key]) for key in sorted(tables[table])}
            for table in sorted(tables)
        }

    def hash(self, changed: Effects) -> str:
        tables = []
        for table, base in self._texts.items():
            rows = base | {key: text for (owner, key), text in changed.items() if owner == table}
            tables.append(f"({table!r}, {_tuple_text([rows[key] for key in sorted(rows)])})")
        return sha256(_tuple_text(tables).encode()).hexdigest()


def _tuple_text(items: list[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"

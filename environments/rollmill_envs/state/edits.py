"""What a trial changed outside its tables: rows of a database, or files."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import msgspec

from rollmill_envs.grade import MORE, Change, Difference
from rollmill_envs.state.diff import edit_changes

T = TypeVar("T", Change, Difference)

_MOST_ROWS, _MOST_BYTES = 1000, 2 << 20

Place = tuple[str, ...]
"""A folder's name in the state, or a database's and its table's."""


class Content:
    """A value that is compared by one text, such as its digest, and shown as another."""

    __slots__ = ("compared", "shown")

    def __init__(self, compared: str, shown: str) -> None:
        self.compared, self.shown = compared, shown

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Content) and self.compared == other.compared

    def __hash__(self) -> int:
        return hash(self.compared)

    def __str__(self) -> str:
        return self.shown


@dataclass(frozen=True, slots=True)
class Edits:
    rows: dict[Any, tuple[Any, Any]]
    """Before and after, for the keys where they differ. An absent side is MISSING."""
    keys: Literal["primary", "rowid", "path"]
    """Rowids say nothing about a row, so only the rows' values are graded."""
    complete: bool = True
    """False if so many rows differ that only some were read."""


def stored_changes(edits: dict[Place, Edits]) -> list[Change]:
    changes = []
    for place, edited in edits.items():
        table = ".".join(place)
        stored, left_out = to_store(edit_changes(table, key, *sides) for key, sides in edited.rows.items())
        changes += [*stored, Change(table, MORE, "", "changed", None, None)] if left_out else stored
    return changes


def to_store(by_row: Iterable[list[T]]) -> tuple[list[T], T | None]:
    """As much of one table's entries as a grade lists, and the first that it leaves out."""
    stored: list[T] = []
    size = 0
    for number, entries in enumerate(filter(None, by_row)):
        if number == _MOST_ROWS or size > _MOST_BYTES:
            return stored, entries[0]
        stored += entries
        size += len(msgspec.json.encode(entries))
    return stored, None

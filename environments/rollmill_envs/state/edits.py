"""What a trial changed outside its tables: rows of a database, or files."""

from dataclasses import dataclass
from typing import Any, Literal

from rollmill_envs.grade import Change
from rollmill_envs.state.diff import edit_changes

MOST_STORED = 1000
"""Rows of one table that a grade lists."""
MORE = "(more)"
"""The key of an entry that stands for the rest."""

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
        for number, (key, sides) in enumerate(edited.rows.items()):
            if number == MOST_STORED:
                changes.append(Change(table, MORE, "", "changed", None, None))
                break
            changes += edit_changes(table, key, *sides)
    return changes

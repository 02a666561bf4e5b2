"""What a story expects of the final state. Each effect is a goal, which a trial may meet, attempt or leave."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any, NamedTuple

from rollmill_tasks.office.apps.records import ASSISTANT, Row
from rollmill_tasks.office.apps.workspace import Mail, Share
from rollmill_tasks.office.story.wording import Wording, is_only


class Touched(NamedTuple):
    """A row that a trial added, changed or removed."""

    table: str
    key: str
    before: Row | None
    after: Row | None


def flat(row: Mapping[str, Any]) -> Row:
    """A row with a spreadsheet's cells as fields of their own."""
    return {name: value for name, value in row.items() if name != "cells"} | dict(row.get("cells", {}))


def _holds(actual: Any, expected: Any) -> bool:
    if actual == expected:
        return True
    if isinstance(expected, list):
        return set(actual) - {ASSISTANT} == set(expected)
    if isinstance(expected, datetime):
        return bool(actual == expected.isoformat())
    if isinstance(expected, bool) or not isinstance(expected, str | int | float | date) or actual is None:
        return False
    return is_only(str(actual), expected)


def _wrong(row: Row, fields: Mapping[str, Any]) -> list[str]:
    values = flat(row)
    return [
        f"{name} is {values.get(name)}, not {expected}"
        for name, expected in fields.items()
        if not _holds(values.get(name), expected)
    ]


@dataclass(frozen=True, slots=True)
class Edit:
    """These fields of an existing row get these values. With `fields` None, the row is deleted."""

    table: str
    key: str
    fields: Mapping[str, Any] | None

    @property
    def name(self) -> str:
        return f"{self.key} is deleted" if self.fields is None else f"{self.key} has the right {', '.join(self.fields)}"

    def attempts(self, touched: Sequence[Touched]) -> list[Touched]:
        """The row, if it was changed and lost nothing that it should keep."""
        return [row for row in touched if (row.table, row.key) == (self.table, self.key) and self._spares_the_rest(row)]

    def _spares_the_rest(self, row: Touched) -> bool:
        if row.before is None or row.after is None or self.fields is None:
            return self.fields is None
        before = flat(row.before)
        return all(
            _holds(value, before.get(name)) for name, value in flat(row.after).items() if name not in self.fields
        )

    def problem(self, touched: Sequence[Touched]) -> str | None:
        row = next((row for row in touched if (row.table, row.key) == (self.table, self.key)), None)
        if row is None:
            return "it was left as it was"
        if row.after is None:
            return None if self.fields is None else "it was deleted"
        return "it is still there" if self.fields is None else "; ".join(_wrong(row.after, self.fields)) or None


def _added(touched: Sequence[Touched], table: str) -> list[tuple[Touched, Row]]:
    return [(row, row.after) for row in touched if row.table == table and row.before is None and row.after is not None]


@dataclass(frozen=True, slots=True)
class Addition:
    """One new row has these values, and has no rival. With a `wording` it is a message, and they are its address."""

    name: str
    table: str
    fields: Mapping[str, Any]
    wording: Wording | None = None
    key: str = ""
    """A further field that says which goal a row is meant for."""

    def attempts(self, touched: Sequence[Touched]) -> list[Touched]:
        """New rows that concern the right account, channel or the like, whatever their other values. Best first."""
        aiming = ("channel", "public", "email" if self.table == Share.table else self.key)
        target = {name: value for name, value in self.fields.items() if name.endswith("_id") or name in aiming}
        found = [each for each in _added(touched, self.table) if not _wrong(each[1], target)]
        found.sort(key=lambda each: len(_wrong(each[1], self.fields)))
        return [row for row, values in found if values.get("status") != "void"]

    def problem(self, touched: Sequence[Touched]) -> str | None:
        if len(rows := self.attempts(touched)) != 1:
            return f"there are {len(rows)}"
        row = rows[0].after or {}
        return self.wording.problem(row["text"]) if self.wording else "; ".join(_wrong(row, self.fields)) or None


@dataclass(frozen=True, slots=True)
class Delivery:
    """Exactly one email reaches this address, alone or among others, as `to` or as `cc`."""

    address: str
    wording: Wording

    @property
    def name(self) -> str:
        return f"one email to {self.address} gives the right facts"

    def attempts(self, touched: Sequence[Touched]) -> list[Touched]:
        return [row for row, mail in _added(touched, Mail.table) if self.address in mail["to"] + mail["cc"]]

    def problem(self, touched: Sequence[Touched]) -> str | None:
        if len(rows := self.attempts(touched)) != 1:
            return f"there are {len(rows)}"
        mail = rows[0].after or {}
        return self.wording.problem(f"{mail['subject']}\n{mail['body']}")


Effect = Edit | Addition | Delivery

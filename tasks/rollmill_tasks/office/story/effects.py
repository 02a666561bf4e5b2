"""What a story expects of the final state. Each effect is a goal, and whatever none explains is a side effect."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any, NamedTuple

from rollmill_tasks.office.apps.records import ASSISTANT, Row
from rollmill_tasks.office.apps.workspace import Mail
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

    def explains(self, row: Touched) -> bool:
        if (row.table, row.key) != (self.table, self.key):
            return False
        if row.before is None or row.after is None or self.fields is None:
            return self.fields is None and row.after is None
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


def _added(touched: Sequence[Touched], table: str) -> list[Row]:
    return [row.after for row in touched if row.table == table and row.before is None and row.after is not None]


@dataclass(frozen=True, slots=True)
class Addition:
    """Exactly one new row has these values. With a `wording` it is a message, and the values are its address."""

    name: str
    table: str
    fields: Mapping[str, Any]
    wording: Wording | None = None

    def explains(self, row: Touched) -> bool:
        return any(not _wrong(added, self.fields) for added in _added([row], self.table))

    def problem(self, touched: Sequence[Touched]) -> str | None:
        added = _added(touched, self.table)
        matching = [row for row in added if not _wrong(row, self.fields)]
        if len(matching) == 1:
            return self.wording.problem(matching[0]["text"]) if self.wording else None
        if added and not matching:
            return min(("; ".join(_wrong(row, self.fields)) for row in added), key=len)
        return f"there are {len(matching)}"


@dataclass(frozen=True, slots=True)
class Delivery:
    """Exactly one email reaches this address, alone or among others, as `to` or as `cc`."""

    address: str
    wording: Wording

    @property
    def name(self) -> str:
        return f"one email to {self.address} gives the right facts"

    def problem(self, touched: Sequence[Touched]) -> str | None:
        mails = [mail for mail in _added(touched, Mail.table) if self.address in mail["to"] + mail["cc"]]
        if len(mails) != 1:
            return f"there are {len(mails)}"
        return self.wording.problem(f"{mails[0]['subject']}\n{mails[0]['body']}")


Effect = Edit | Addition | Delivery


def stray_recipients(effects: Sequence[Effect], touched: Sequence[Touched], requester: str) -> Iterator[str]:
    """Who got an email and should not have. Copying the requester in does no harm."""
    expected = {effect.address for effect in effects if isinstance(effect, Delivery)}
    for mail in _added(touched, Mail.table):
        reached = set(mail["to"] + mail["cc"])
        yield from sorted(reached - expected - ({requester, ASSISTANT} if reached & expected else set()))


def side_effects(effects: Sequence[Effect], touched: Sequence[Touched]) -> Iterator[str]:
    """The ids of rows, other than emails, that changed in a way that nobody asked for."""
    writes = [effect for effect in effects if not isinstance(effect, Delivery)]
    for row in touched:
        if row.table != Mail.table and not any(write.explains(row) for write in writes):
            yield row.key

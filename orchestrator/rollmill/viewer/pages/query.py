"""A page's address, which holds all of its state."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from multidict import MultiMapping

from rollmill.reducer.html.rendering import link
from rollmill.reducer.report import Report
from rollmill.viewer.data.snapshot import Snapshot
from rollmill_envs.errors import InputError
from rollmill_envs.hints import check_choice

PAGE_ROWS = 100
LONGEST_SEARCH = 200


class Paging(NamedTuple):
    number: int
    total: int

    @property
    def rows(self) -> slice:
        return slice((self.number - 1) * PAGE_ROWS, min(self.number * PAGE_ROWS, self.total))


class Query:
    def __init__(self, path: str, values: MultiMapping[str]) -> None:
        self.path = path
        self._values = values

    def text(self, name: str) -> str:
        return self._values.get(name, "")

    def texts(self, name: str) -> list[str]:
        return list(dict.fromkeys(filter(None, self._values.getall(name, []))))

    def choice(self, name: str, choices: Sequence[str]) -> str:
        """The first is the default."""
        value = self.text(name) or choices[0]
        check_choice(name, value, choices)
        return value

    def choices(self, name: str, choices: Sequence[str]) -> list[str]:
        for value in self.texts(name):
            check_choice(name, value, choices)
        return self.texts(name)

    def number(self, name: str) -> int | None:
        text = self.text(name)
        if text and not (text.removeprefix("-").isdecimal() and len(text) < 19):
            raise InputError(f"{name} must be a whole number, not {text!r}.")
        return int(text) if text else None

    def suite(self, report: Report) -> str:
        return self.choice("suite", [remarks.suite for remarks in report.suites])

    def report(self, snapshot: Snapshot) -> Report:
        """Against the baseline that the address names."""
        return snapshot.against(self.choice("baseline", ["", *(arm.arm for arm in snapshot.report.arms)]))

    def named(self, *prefixes: str) -> dict[str, str]:
        """The values whose names start so."""
        return {name: self.text(name) for name in self._values if name.startswith(prefixes) and self.text(name)}

    @property
    def search(self) -> str:
        text = self.text("q").strip()
        if len(text) > LONGEST_SEARCH:
            raise InputError(f"A search can have at most {LONGEST_SEARCH} characters.")
        return text

    def paging(self, total: int) -> Paging:
        return Paging(max(1, min(self.number("page") or 1, -(-total // PAGE_ROWS))), total)

    def link(self, path: str, /, **values: Any) -> str:
        """Another page's address, with the same baseline."""
        return link(path, **values | {"baseline": self.text("baseline")})

    def but(self, /, **changes: Any) -> str:
        """This page's address, with some values changed."""
        return link(self.path, **{name: self.texts(name) for name in self._values} | {"page": None} | changes)

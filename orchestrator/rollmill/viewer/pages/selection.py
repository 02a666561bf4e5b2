"""Choosing a suite's arms, and the trials that a page's filters leave."""

from typing import NamedTuple

import numpy as np

from rollmill.reducer.estimates import Array
from rollmill.reducer.records import ArmSummary
from rollmill.viewer.data.index import OUTCOMES
from rollmill.viewer.data.search import Search
from rollmill.viewer.data.snapshot import Snapshot
from rollmill.viewer.pages.query import Query

MOST_BESIDE = 5
FILTERS = {
    "task": "task_id",
    "failure": "failure",
    "field": "difference_fields",
    "tool": "error_tools",
    "dropped": "dropped",
}
"""The index column that each name in an address filters."""


class Arm(NamedTuple):
    line: int
    """Its place among all the report's arms."""
    number: int
    """Its number on the suite's pages."""
    summary: ArmSummary

    @property
    def name(self) -> str:
        return self.summary.arm


def arms_of(snapshot: Snapshot, suite: str) -> list[Arm]:
    own = [(line, arm) for line, arm in enumerate(snapshot.report.arms) if arm.suite == suite]
    return [Arm(line, number, arm) for number, (line, arm) in enumerate(own, 1)]


def chosen_arms(query: Query, arms: list[Arm]) -> list[Arm]:
    """In the address's order. None chosen gives an empty list."""
    named = {arm.name: arm for arm in arms}
    return [named[name] for name in query.choices("arm", list(named))]


def trials_of(snapshot: Snapshot, arms: list[Arm]) -> Array:
    kept: Array = snapshot.index.current & np.isin(snapshot.index.line, [arm.line for arm in arms], kind="table")
    return kept


def filtered(snapshot: Snapshot, query: Query, arms: list[Arm]) -> tuple[Array, Search | None]:
    index, kept = snapshot.index, trials_of(snapshot, arms)
    for name, column in FILTERS.items():
        if value := query.text(name):
            kept &= index.having(column, value)
    if (version := query.number("version")) is not None:
        kept &= index.having("policy_version", version)
    if outcome := query.choice("outcome", ["", *OUTCOMES]):
        kept &= index.outcome == OUTCOMES.index(outcome)
    search = snapshot.search(query.search) if query.search else None
    return kept & search.hits if search else kept, search

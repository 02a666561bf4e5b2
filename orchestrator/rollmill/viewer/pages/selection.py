"""Choosing a suite's arms, and the trials that a page's filters leave."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollmill.reducer.estimates import Array
from rollmill.reducer.records import ArmSummary
from rollmill.viewer.data.bounds import within
from rollmill.viewer.data.index import OUTCOMES
from rollmill.viewer.data.search import IN_PROMPTS, PRESENT, Found
from rollmill.viewer.data.snapshot import Snapshot
from rollmill.viewer.pages.query import Query

MOST_BESIDE = 5
FILTERS = {
    "task": "task_id",
    "failure": "failure",
    "stop": "stop_reason",
    "field": "difference_fields",
    "tool": "error_tools",
    "difference": "difference_kinds",
    "dropped": "dropped",
}
"""The index column that each name in an address filters."""
_MOST_LABELS = 20
_MOST_VALUES = 100


class Labels(NamedTuple):
    """The most common named columns, as `metrics.NAME` and `metadata.KEY`."""

    metrics: list[str]
    metadata: dict[str, list[str]]
    """With each one's values, unless there are too many to offer."""


class Arm(NamedTuple):
    line: int
    """Its place among all the report's arms."""
    number: int
    """Its number on the suite's pages."""
    summary: ArmSummary

    @property
    def name(self) -> str:
        return self.summary.arm


def arms_of(snapshot: Snapshot, query: Query, suite: str) -> list[Arm]:
    own = [(line, arm) for line, arm in enumerate(query.report(snapshot).arms) if arm.suite == suite]
    return [Arm(line, number, arm) for number, (line, arm) in enumerate(own, 1)]


def chosen_arms(query: Query, arms: list[Arm]) -> list[Arm]:
    """In the address's order. None chosen gives an empty list."""
    named = {arm.name: arm for arm in arms}
    return [named[name] for name in query.choices("arm", list(named))]


def trials_of(snapshot: Snapshot, arms: list[Arm]) -> Array:
    kept: Array = snapshot.index.current & np.isin(snapshot.index.line, [arm.line for arm in arms], kind="table")
    return kept


def filtered(snapshot: Snapshot, query: Query, arms: list[Arm]) -> tuple[Array, Found | None]:
    index, kept = snapshot.index, trials_of(snapshot, arms)
    for name, column in FILTERS.items():
        if value := query.text(name):
            kept &= index.having(column, value)
    if (version := query.number("version")) is not None:
        kept &= index.having("policy_version", version)
    if outcome := query.choice("outcome", ["", *OUTCOMES]):
        kept &= index.outcome == OUTCOMES.index(outcome)
    if run := query.choice("run", ["", *snapshot.runs]):
        kept &= index.having("run", list(snapshot.runs).index(run))
    for name, value in query.named("metadata.").items():
        kept &= index.having(name, value)
    for name, conditions in query.named("metrics.").items():
        kept &= within(index.column(name).to_numpy(), conditions)
    if not query.search:
        return kept, None
    found = snapshot.find(query.search, kept)
    return found.where >= (PRESENT if query.choice("prompts", ["", "no"]) else IN_PROMPTS), found


def labels_of(snapshot: Snapshot) -> Labels:
    def values_of(name: str) -> list[str]:
        values = snapshot.index.column(name).unique().drop_null()
        return list(values.take(natural_order(values)).to_pylist()) if len(values) <= _MOST_VALUES else []

    def read() -> Labels:
        metrics, metadata = (
            [f"{column}.{key}" for key in sorted(snapshot.index.keys(column)[:_MOST_LABELS])]
            for column in ("metrics", "metadata")
        )
        return Labels(metrics, {name: values_of(name) for name in metadata})

    return snapshot.remember("labels", read)


def natural_order(texts: Any) -> Array:
    """Shorter numbers first, so that 9 comes before 10."""
    keys = pa.table({"stem": pc.ascii_rtrim(texts, "0123456789"), "length": pc.binary_length(texts), "text": texts})
    order: Array = pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names]).to_numpy()
    return order.astype(np.intp)


def summaries(snapshot: Snapshot, positions: Array) -> list[dict[str, Any]]:
    """Each with the `key` that names it in an address. Two runs of one sweep share their trial ids."""
    labels = list(snapshot.runs)
    return [
        row | {"key": {"id": row["trial_id"], "run": labels[row["run"]] if len(labels) > 1 else None}}
        for row in snapshot.index.summaries(positions)
    ]

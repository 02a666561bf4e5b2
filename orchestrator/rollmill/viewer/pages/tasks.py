"""The grid of tasks by arms."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollmill.reducer.estimates import Array
from rollmill.reducer.records import Grid
from rollmill.viewer.data.index import FAILED, mask
from rollmill.viewer.data.snapshot import Snapshot
from rollmill.viewer.pages.query import Query
from rollmill.viewer.pages.selection import MOST_BESIDE, Arm, arms_of, chosen_arms, filtered, trials_of

SORTS = {
    "disagreement": "Disagreement between arms",
    "flakiness": "Flakiness",
    "hardest": "Hardest first",
    "lost": "Lost against the first arm",
    "gained": "Gained against the first arm",
    "task": "Task id",
}
SHOWS = {
    "all": "All tasks",
    "failing": "With a failure",
    "flaky": "Flaky in some arm",
    "disputed": "Arms disagree",
    "unsolved": "Never passed",
    "errors": "With an error",
}


class _Tasks(NamedTuple):
    grid: Grid
    ids: Any
    domains: Any
    natural_order: Array


class Measures(NamedTuple):
    """For each task, over the arms that have scored it."""

    rate: Array
    flakiness: Array
    """The mean of 4p(1 - p): 1 when every arm passes half of its repeats."""
    disagreement: Array
    """The best arm's pass rate less the worst's."""
    change: Array
    """The other arms' mean pass rate less the first's."""


def measure(passes: Array, scored: Array) -> Measures:
    known = scored > 0
    rates = passes / np.maximum(scored, 1)

    def mean(values: Array, counted: Array) -> Array:
        means: Array = values.sum(1) / np.maximum(counted.sum(1), 1)
        return means

    spread = np.maximum(rates.max(1) - np.where(known, rates, 1).min(1), 0)
    change = np.where(known[:, 0] & known[:, 1:].any(1), mean(rates[:, 1:], known[:, 1:]) - rates[:, 0], 0)
    return Measures(mean(rates, known), mean(4 * rates * (1 - rates), known), spread, change)


def headings(names: Sequence[str]) -> tuple[list[str], list[list[str]]]:
    """Arms' names as stacks of levels, and beside them the factors' names where all the arms share those."""
    stacks = [[part.rpartition("=") for part in name.split(",")] for name in names]
    factors = {tuple(factor for factor, _, _ in stack) for stack in stacks}
    if len(factors) > 1:
        return [], [name.split(",") for name in names]
    return list(factors.pop()), [[level for _, _, level in stack] for stack in stacks]


def _tasks(snapshot: Snapshot, suite: str) -> _Tasks:
    grid = snapshot.report.grid(suite)
    ids = pa.array(grid.task_ids, pa.string())
    # Shorter numbers first, so that 9 comes before 10.
    keys = pa.table({"stem": pc.ascii_rtrim(ids, "0123456789"), "length": pc.binary_length(ids), "id": ids})
    order = pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names]).to_numpy().astype(np.intp)
    return _Tasks(grid, ids, pa.array(grid.domains, pa.string()), order)


def _reasons(snapshot: Snapshot, arms: list[Arm], ids: Any) -> dict[str, list[tuple[str, int]]]:
    """For each of these tasks, how many of these arms' trials failed in each way."""
    index = snapshot.index
    failed = trials_of(snapshot, arms) & (index.outcome == FAILED) & index.among("task_id", ids)
    counts = index.table.select(["task_id", "failure"]).filter(failed).drop_null()
    counts = counts.group_by(["task_id", "failure"]).aggregate([([], "count_all")])
    reasons: dict[str, list[tuple[str, int]]] = {}
    for row in sorted(counts.to_pylist(), key=lambda row: (-row["count_all"], row["failure"])):
        reasons.setdefault(row["task_id"], []).append((row["failure"], row["count_all"]))
    return reasons


def tasks(snapshot: Snapshot, query: Query) -> dict[str, Any]:
    suite = query.suite(snapshot.report)
    grid, ids, domains, order = snapshot.remember(("tasks", suite), lambda: _tasks(snapshot, suite))
    arms = arms_of(snapshot, suite)
    shown = chosen_arms(query, arms) or arms
    columns = [arm.number - 1 for arm in shown]
    passes, scored, errors = grid.passes[:, columns], grid.scored[:, columns], grid.errors[:, columns]
    measures = measure(passes, scored)

    show = query.choice("show", list(SHOWS))
    kept: Any = {
        "all": np.ones(len(ids), bool),
        "failing": (passes < scored).any(1),
        "flaky": measures.flakiness > 0,
        "disputed": measures.disagreement > 0,
        "unsolved": scored.any(1) & ~passes.any(1),
        "errors": errors.any(1),
    }[show]
    if part := query.text("name").strip():
        kept &= mask(pc.match_substring(ids, part, ignore_case=True))
    if domain := query.text("domain"):
        kept &= mask(pc.equal(domains, domain))
    search = None
    if query.search:
        hits, search = filtered(snapshot, query, shown)
        matched = snapshot.index.table["task_id"].filter(hits).unique().dictionary_decode()
        kept &= mask(pc.is_in(ids, matched))

    sorts = [name for name in SORTS if len(shown) > 1 or name not in ("disagreement", "lost", "gained")]
    sort = query.choice("sort", list(SORTS))
    sort = sort if sort in sorts else sorts[0]
    order = order[kept[order]]
    if sort != "task":
        key = {
            "disagreement": -measures.disagreement,
            "flakiness": -measures.flakiness,
            "hardest": np.where(scored.any(1), measures.rate, 2),
            "lost": measures.change,
            "gained": -measures.change,
        }[sort]
        order = order[np.argsort(key[order].round(9), kind="stable")]
    paging = query.paging(len(order))
    rows = [
        {
            "id": grid.task_ids[task],
            "domain": grid.domains[task],
            "cells": list(zip(passes[task].tolist(), scored[task].tolist(), errors[task].tolist(), strict=True)),
            "measures": Measures(*(values[task] for values in measures)),
        }
        for task in order[paging.rows]
    ]
    return {
        "suite": suite,
        "arms": arms,
        "shown": shown,
        "headings": headings([arm.name for arm in shown]),
        "rows": rows,
        "reasons": _reasons(snapshot, shown, ids.take(order[paging.rows])) if len(shown) <= MOST_BESIDE else {},
        "paging": paging,
        "search": search,
        "task_count": len(ids),
        "domains": sorted(domains.unique().drop_null().to_pylist()),
        "sort": sort,
        "sorts": {name: SORTS[name] for name in sorts},
        "shows": SHOWS,
    }

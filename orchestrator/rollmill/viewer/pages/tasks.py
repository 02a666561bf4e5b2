"""The grid of tasks by arms."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollmill.compare.edits import Edits
from rollmill.reducer.estimates import Array
from rollmill.reducer.records import ArmSummary, Grid
from rollmill.viewer.data.index import FAILED, mask
from rollmill.viewer.data.snapshot import Snapshot
from rollmill.viewer.pages.query import Query
from rollmill.viewer.pages.selection import (
    MOST_BESIDE,
    Arm,
    arms_of,
    chosen_arms,
    filtered,
    labels_of,
    natural_order,
    trials_of,
)
from rollmill_envs.errors import InputError
from rollmill_envs.protocol import CONDITIONS

SORTS = {
    "disagreement": "Disagreement between arms",
    "flakiness": "Flakiness",
    "hardest": "Hardest first",
    "lost": "Lost against arm {}",
    "gained": "Gained against arm {}",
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
    """For each task, over the arms that have scored it. NaN where that leaves nothing to measure."""

    rate: Array
    flakiness: Array
    """The mean of 4p(1 - p): 1 when every arm passes half of its repeats."""
    disagreement: Array
    """The best arm's pass rate less the worst's."""
    change: Array
    """The other arms' mean pass rate less the first arm's."""


def measure(passes: Array, scored: Array, first: int, runs: Array, refused: Array) -> Measures:
    """`first` is the column that `change` starts from. On `refused` tasks, only arms of one run are compared."""
    known, rates = scored > 0, passes / np.maximum(scored, 1)

    def mean(values: Array, counted: Array) -> Array:
        return np.where(counted.any(1), (values * counted).sum(1) / np.maximum(counted.sum(1), 1), np.nan)

    def spread(among: Array) -> Array:
        return np.where(among.sum(1) > 1, (rates * among).max(1) - np.where(among, rates, 1).min(1), np.nan)

    disagreement = spread(known)
    if refused.any():
        disagreement[refused] = np.fmax.reduce([spread(known & (runs == run)) for run in set(runs)])[refused]
    others = known & (np.arange(len(runs)) != first) & (~refused[:, None] | (runs == runs[first]))
    change = np.where(known[:, first], mean(rates, others) - rates[:, first], np.nan)
    return Measures(mean(rates, known), mean(4 * rates * (1 - rates), scored > 1), disagreement, change.round(9))


def headings(arms: Sequence[ArmSummary]) -> list[tuple[str, list[tuple[str, int]]]]:
    """Arms' names as rows of levels, each with the number of arms that it spans, under any factor that all share."""
    prefixed = all(arm.arm.startswith(f"{arm.run}/") for arm in arms)
    names = [arm.arm.removeprefix(f"{arm.run}/" * prefixed).split(",") for arm in arms]
    parts = [[part.rpartition("=") for part in name] for name in names]
    factors = [factor for factor, _, _ in parts[0]]
    if all([factor for factor, _, _ in own] == factors for own in parts):
        names = [[level for _, _, level in own] for own in parts]
    else:
        factors = [""] * max(map(len, names))
    stacks = [[arm.run] * prefixed + name + [""] * len(factors) for arm, name in zip(arms, names, strict=True)]
    return [
        (factor, [(above[-1], len(list(own))) for above, own in groupby(stack[: depth + 1] for stack in stacks)])
        for depth, factor in enumerate(["run"] * prefixed + factors)
    ]


def _tasks(snapshot: Snapshot, suite: str) -> _Tasks:
    grid = snapshot.report.grid(suite)
    ids = pa.array(grid.task_ids, pa.string())
    return _Tasks(grid, ids, pa.array(grid.domains, pa.string()), natural_order(ids))


def _metadata(snapshot: Snapshot, arms: list[Arm], ids: Any) -> dict[str, dict[str, str]]:
    """Of each of these tasks, as its latest trial has it."""
    index = snapshot.index
    own = trials_of(snapshot, arms) & index.among("task_id", ids) & mask(index.table["metadata"].is_valid())
    latest = index.table.select(["task_id"]).append_column("at", [np.arange(len(own))]).filter(own)
    rows = index.summaries(latest.group_by("task_id").aggregate([("at", "max")])["at_max"].to_numpy())
    return {row["task_id"]: row["metadata"] for row in rows}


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


def _edits(snapshot: Snapshot, suite: str, runs: set[str]) -> tuple[list[str], set[str]]:
    """Between these runs: the edited parts that all tasks share, and the tasks with edits of their own."""
    found: list[Edits] = []
    for old, new in pairwise(label for label in snapshot.comparable if label in runs):
        with suppress(InputError):  # They have no arm in common.
            found += [one for one in snapshot.comparison(old, new).changes if one.suite == suite]
    parts = {part for one in found for part in one.suite_parts} - CONDITIONS
    return sorted(parts), {task for one in found for task in one.edited_tasks}


def tasks(snapshot: Snapshot, query: Query) -> dict[str, Any]:
    suite = query.suite(snapshot.report)
    grid, ids, domains, order = snapshot.remember(("tasks", suite), lambda: _tasks(snapshot, suite))
    arms = arms_of(snapshot, query, suite)
    shown = chosen_arms(query, arms) or arms
    first = next((at for at, arm in enumerate(shown) if arm.summary.baseline and not query.texts("arm")), 0)
    columns = [arm.number - 1 for arm in shown]
    passes, scored, errors = grid.passes[:, columns], grid.scored[:, columns], grid.errors[:, columns]
    refused = np.isin(grid.codes, snapshot.report.edited_tasks(suite, [arm.name for arm in shown]))
    runs, by_id = np.array([arm.summary.run for arm in shown]), query.choice("pair", ["", "id"]) == "id"
    measures = measure(passes, scored, first, runs, refused & (not by_id))
    suite_parts, own_edits = _edits(snapshot, suite, set(runs)) if refused.any() else ([], set())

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
    if query.search or query.named("metadata.", "metrics."):
        hits, search = filtered(snapshot, query, shown)
        matched = snapshot.index.table["task_id"].filter(hits).unique().dictionary_decode()
        kept &= mask(pc.is_in(ids, matched))

    sorts = [name for name in SORTS if len(shown) > 1 or name not in ("disagreement", "lost", "gained")]
    # The address may come from a suite that has more arms.
    sort = query.choice("sort", [*SORTS, *(f"arm-{n}" for n in range(1, len(snapshot.report.arms) + 1))])
    by_arm = {f"arm-{arm.number}": at for at, arm in enumerate(shown)}
    sort = sort if sort in sorts or sort in by_arm else sorts[0]
    order = order[kept[order]]
    if sort in by_arm:
        with np.errstate(invalid="ignore"):  # An unscored task has NaN, which comes last.
            order = order[np.argsort(passes[order, by_arm[sort]] / scored[order, by_arm[sort]], kind="stable")]
    elif sort != "task":
        key = {
            "disagreement": -measures.disagreement,
            "flakiness": -measures.flakiness,
            "hardest": measures.rate,
            "lost": measures.change,
            "gained": -measures.change,
        }[sort]
        order = order[np.argsort(key[order].round(9), kind="stable")]
    paging = query.paging(len(order))
    listed, labels = ids.take(order[paging.rows]), labels_of(snapshot)
    metadata = _metadata(snapshot, shown, listed) if labels.metadata else {}
    rows = [
        {
            "id": grid.task_ids[task],
            "domain": grid.domains[task],
            "cells": list(zip(passes[task].tolist(), scored[task].tolist(), errors[task].tolist(), strict=True)),
            "measures": {name: None if np.isnan(of[task]) else of[task] for name, of in measures._asdict().items()},
            "edited": refused[task] and (not suite_parts or grid.task_ids[task] in own_edits),
            "metadata": metadata.get(grid.task_ids[task], {}),
        }
        for task in order[paging.rows]
    ]
    return {
        "suite": suite,
        "arms": arms,
        "shown": shown,
        "headings": headings([arm.summary for arm in shown]),
        "rows": rows,
        "reasons": _reasons(snapshot, shown, listed) if len(shown) <= MOST_BESIDE else {},
        "paging": paging,
        "search": search,
        "refused": int(refused.sum()),
        "suite_parts": suite_parts,
        "task_count": len(ids),
        "domains": sorted(domains.unique().drop_null().to_pylist()),
        "sort": sort,
        "sorts": {name: SORTS[name].format(shown[first].number) for name in sorts}
        | ({sort: f"Hardest for {sort.replace('-', ' ')}"} if sort in by_arm else {}),
        "first": shown[first],
        "labels": labels,
        "shows": SHOWS,
    }

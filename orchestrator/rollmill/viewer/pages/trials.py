"""The list of trials, one trial, and one task's arms side by side."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rollmill.reducer.estimates import Array
from rollmill.reducer.html.rendering import link
from rollmill.viewer.data.index import ERROR, FAILED, PASSED
from rollmill.viewer.data.snapshot import Snapshot
from rollmill.viewer.evidence.conversation import line_up, turns_of
from rollmill.viewer.evidence.state import Value, compare
from rollmill.viewer.pages.query import Query
from rollmill.viewer.pages.selection import FILTERS, MOST_BESIDE, Arm, arms_of, chosen_arms, filtered, trials_of
from rollmill_envs.errors import InputError
from rollmill_envs.grade import Grade

_MOST_REPEATS = 40
_MOST_ATTEMPTS = 5


class Trial(NamedTuple):
    arm: Arm
    summary: dict[str, Any]
    record: dict[str, Any]
    grade: Grade | None


class Repeats(NamedTuple):
    """One arm's trials of one task."""

    arm: Arm
    listed: list[dict[str, Any]]
    passes: int
    scored: int
    total: int


def trials(snapshot: Snapshot, query: Query) -> dict[str, Any]:
    suite = query.suite(snapshot.report)
    arms = arms_of(snapshot, suite)
    kept, search = filtered(snapshot, query, chosen_arms(query, arms) or arms)
    positions = np.flatnonzero(kept)
    paging = query.paging(len(positions))
    return {
        "suite": suite,
        "arms": {arm.line: arm for arm in arms},
        "rows": _summaries(snapshot, positions[paging.rows]),
        "paging": paging,
        "search": search,
        "filters": {name: query.text(name) for name in (*FILTERS, "version") if query.text(name)},
    }


def address_of_worst(snapshot: Snapshot, query: Query) -> str:
    """The trial behind a cell of the grid: a failure if there is one, and one that the search found if any is."""
    arms = arms_of(snapshot, query.suite(snapshot.report))
    arms = chosen_arms(query, arms) or arms
    positions = _task_positions(snapshot, arms, query.text("task"))
    if query.search and (hits := snapshot.search(query.search).hits[positions]).any():
        positions = positions[hits]
    worst = _first(snapshot, positions, FAILED, ERROR, PASSED)
    return link("/trial", **_summaries(snapshot, worst)[0]["key"], q=query.search)


def trial(snapshot: Snapshot, query: Query) -> dict[str, Any]:
    index = snapshot.index
    stored = _stored_rows(snapshot, query)
    own = stored[index.current[stored]]
    suite = snapshot.report.arms[index.line[own[0]]].suite
    arms = arms_of(snapshot, suite)
    shown = _load(snapshot, arms, own)
    arm, task_id = shown[0].arm, shown[0].summary["task_id"]
    positions = _task_positions(snapshot, arms, task_id)
    if shown[0].summary["outcome"] == "failed":
        passing = positions[index.outcome[positions] == PASSED]
        baselines = [other.line for other in arms if other.summary.baseline]
        nearest = np.lexsort((~np.isin(index.line[passing], baselines), index.line[passing] != arm.line))
        shown += _load(snapshot, arms, passing[nearest[:1]])
    reference, state = _state([one.grade for one in shown if one.grade])
    attempts = stored[index.outcome[stored] == ERROR]
    return {
        "suite": suite,
        "task_id": task_id,
        "shown": shown,
        "lines": line_up([turns_of(one.record) for one in shown]),
        "reference": reference,
        "state": state,
        "repeats": _repeats(snapshot, arm, positions),
        "attempts": [index.row(position) for position in attempts[-_MOST_ATTEMPTS:]],
        "attempt_count": len(attempts),
        "arm_count": len(arms),
    }


def _state(grades: list[Grade]) -> tuple[str | None, list[Value]]:
    """The first's state change, and what it is compared with. Checks expect no one state, so a pass stands in."""
    if not grades:
        return None, []
    own, *passing = grades
    if own.expected is not None or own.differences:
        return "expected", compare(own)
    if own.changes is not None and passing and passing[0].changes is not None:
        return "passing", compare(msgspec.structs.replace(own, expected=passing[0].changes))
    return None, compare(own)


def stored_record(snapshot: Snapshot, query: Query) -> dict[str, Any]:
    stored = _stored_rows(snapshot, query)
    record = snapshot.index.row(stored[snapshot.index.current[stored]][0])
    return record | {name: json.loads(record[name]) for name in ("messages", "grade", "timeline") if record.get(name)}


def task(snapshot: Snapshot, query: Query) -> dict[str, Any]:
    suite, task_id = query.suite(snapshot.report), query.text("task")
    arms = arms_of(snapshot, suite)
    positions = _task_positions(snapshot, arms, task_id)
    repeats = [_repeats(snapshot, arm, positions) for arm in arms]
    chosen = chosen_arms(query, arms) or _most_telling([own for own in repeats if own.total])
    typical = []
    for arm in chosen[:MOST_BESIDE]:
        own = repeats[arm.number - 1]
        usual = (PASSED, FAILED) if 2 * own.passes > own.scored else (FAILED, PASSED)
        typical += _first(snapshot, positions[snapshot.index.line[positions] == arm.line], *usual, ERROR).tolist()
    shown = _load(snapshot, arms, np.array(typical, np.intp))
    return {
        "suite": suite,
        "task_id": task_id,
        "repeats": repeats,
        "chosen": chosen,
        "most_beside": MOST_BESIDE,
        "shown": shown,
        "lines": line_up([turns_of(one.record) for one in shown]),
    }


def _most_telling(repeats: Sequence[Repeats]) -> list[Arm]:
    """The baseline, and the arm that differs most from it on this task."""

    def rate(own: Repeats) -> float:
        return own.passes / max(own.scored, 1)

    first, *others = sorted(repeats, key=lambda own: not own.arm.summary.baseline)
    others.sort(key=lambda own: (not own.scored, -abs(rate(own) - rate(first))))
    return [own.arm for own in (first, *others[:1])]


def _stored_rows(snapshot: Snapshot, query: Query) -> Array:
    """A trial's result and its attempts."""
    index, labels = snapshot.index, list(snapshot.runs)
    found = index.having("trial_id", query.text("id")) & (index.line >= 0)
    if not found.any():
        raise InputError(f"There is no trial with the id {query.text('id')!r} here. Is this link for another run?")
    positions = np.flatnonzero(found)
    runs = index.table["run"].take(positions).to_numpy()
    run = query.choice("run", [labels[number] for number in dict.fromkeys(runs)]) if len(labels) > 1 else labels[0]
    return np.compress(runs == labels.index(run), positions)


def _task_positions(snapshot: Snapshot, arms: list[Arm], task_id: str) -> Array:
    """In order of repeat."""
    positions = np.flatnonzero(trials_of(snapshot, arms) & snapshot.index.having("task_id", task_id))
    if not len(positions):
        raise InputError(f"No trial of the task {task_id!r} has ended here.")
    return positions[np.argsort(snapshot.index.table["repeat"].take(positions).to_numpy(), kind="stable")]


def _first(snapshot: Snapshot, positions: Array, *outcomes: int) -> Array:
    """At most one position, with the first of these outcomes that any has."""
    return np.concatenate([positions[snapshot.index.outcome[positions] == outcome][:1] for outcome in outcomes])[:1]


def _repeats(snapshot: Snapshot, arm: Arm, positions: Array) -> Repeats:
    own = positions[snapshot.index.line[positions] == arm.line]
    counts = np.bincount(snapshot.index.outcome[own], minlength=3).tolist()
    listed = _summaries(snapshot, own[:_MOST_REPEATS])
    return Repeats(arm, listed, counts[PASSED], counts[PASSED] + counts[FAILED], len(own))


def _summaries(snapshot: Snapshot, positions: Array) -> list[dict[str, Any]]:
    """Each with the `key` that names it in an address. Two runs of one sweep share their trial ids."""
    labels = list(snapshot.runs)
    return [
        row | {"key": {"id": row["trial_id"], "run": labels[row["run"]] if len(labels) > 1 else None}}
        for row in snapshot.index.summaries(positions)
    ]


def _load(snapshot: Snapshot, arms: list[Arm], positions: Array) -> list[Trial]:
    by_line, loaded = {arm.line: arm for arm in arms}, []
    for summary in _summaries(snapshot, positions):
        record, grade = snapshot.index.row(summary["position"]), None
        if summary["outcome"] != "error":
            verdict = {"reward": record["reward"], "passed": record["passed"]}
            grade = msgspec.convert(verdict | json.loads(record["grade"] or "{}"), Grade)
        loaded.append(Trial(by_line[summary["line"]], summary, record, grade))
    return loaded

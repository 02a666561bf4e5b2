"""One trial, and one task's arms side by side."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow.compute as pc

from rollmill.reducer.comparisons import hashes_differ
from rollmill.reducer.estimates import Array
from rollmill.reducer.forks import finding_in_words
from rollmill.reducer.records import ArmSummary
from rollmill.runtime.fork import STEP
from rollmill.store.manifest import ForkRecord
from rollmill.viewer.data.index import ERROR, FAILED, PASSED, mask
from rollmill.viewer.data.snapshot import Snapshot
from rollmill.viewer.evidence.alignment import line_up
from rollmill.viewer.evidence.conversation import turns_of
from rollmill.viewer.evidence.state import Value, compare, cut_tables
from rollmill.viewer.evidence.texts import grade_of
from rollmill.viewer.evidence.turns import SIDE_CALL
from rollmill.viewer.pages.query import Query
from rollmill.viewer.pages.selection import MOST_BESIDE, Arm, arms_of, chosen_arms, filtered, summaries, trials_of
from rollmill_envs.errors import InputError
from rollmill_envs.grade import Grade

_MOST_REPEATS = 40


class Trial(NamedTuple):
    arm: Arm
    summary: dict[str, Any]
    record: dict[str, Any]
    grade: Grade | None


class Forks(NamedTuple):
    """One run of a trial's forks."""

    run: str
    changes: list[str]
    steps: dict[int, ArmSummary]
    """By the number of replies that they kept."""
    finding: str | None
    lost_at: int | None


class Parent(NamedTuple):
    fork: ForkRecord
    run: str | None
    """None if it is not among the viewed runs."""
    kept: int


class Repeats(NamedTuple):
    """One arm's trials of one task."""

    arm: Arm
    listed: list[dict[str, Any]]
    passes: int
    scored: int
    total: int


def address_of_worst(snapshot: Snapshot, query: Query) -> str:
    """The trial behind a cell of the grid: a failure if there is one, and one that the filters leave if any is."""
    arms = arms_of(snapshot, query, query.suite(snapshot.report))
    arms = chosen_arms(query, arms) or arms
    positions = _task_positions(snapshot, arms, query.text("task"))
    if (hits := filtered(snapshot, query, arms)[0][positions]).any():
        positions = positions[hits]
    worst = _first(snapshot, positions, FAILED, ERROR, PASSED)
    return query.link("/trial", **summaries(snapshot, worst)[0]["key"], q=query.search)


def trial(snapshot: Snapshot, query: Query) -> dict[str, Any]:
    index = snapshot.index
    stored = _stored_rows(snapshot, query)
    own = stored[index.current[stored]]
    suite = snapshot.report.arms[index.line[own[0]]].suite
    arms = arms_of(snapshot, query, suite)
    shown = _load(snapshot, arms, own)
    arm, task_id = shown[0].arm, shown[0].summary["task_id"]
    positions = _task_positions(snapshot, arms, task_id)
    if shown[0].summary["outcome"] == "failed":
        passing = positions[index.outcome[positions] == PASSED]
        baselines = [other.line for other in arms if other.summary.baseline]
        nearest = np.lexsort((~np.isin(index.line[passing], baselines), index.line[passing] != arm.line))
        shown += _load(snapshot, arms, passing[nearest[:1]])
    edited = len(shown) > 1 and _edited(*shown)
    reference, state = _state([one.grade for one in shown[: 1 if edited else 2] if one.grade])
    attempts = index.read(stored[index.outcome[stored] == ERROR], ["kind", "error", "traceback"])
    forks, (parent, marks) = _forks_of(snapshot, shown[0]), _origin(snapshot, shown[0])
    marks |= {step: "The trial was lost here" for one in forks if (step := one.lost_at)}
    return {
        "suite": suite,
        "task_id": task_id,
        "shown": shown,
        "lines": line_up([turns_of(one.record) for one in shown]),
        "edited": edited,
        "reference": reference,
        "state": state,
        "cut_tables": cut_tables(own_grade) if (own_grade := shown[0].grade) else [],
        "repeats": _repeats(snapshot, arm, positions),
        "attempts": [attempt for _, rows in attempts for attempt in rows.to_pylist()],
        "arm_count": len(arms),
        "forks": forks,
        "parent": parent,
        "marks": marks,
    }


def _edited(one: Trial, other: Trial) -> bool:
    """Between their runs. Then what one trial started from says nothing of the other's state."""
    return one.summary["run"] != other.summary["run"] and hashes_differ(
        one.record["task_hash"], other.record["task_hash"]
    )


def _forks_of(snapshot: Snapshot, trial: Trial) -> list[Forks]:
    """Among the viewed runs."""
    found, own = [], (snapshot.runs[trial.arm.summary.run].manifest.id, trial.summary["trial_id"])
    for label, run in snapshot.runs.items():
        if (fork := run.manifest.fork) and (fork.run_id, fork.trial_id) == own:
            arms = [arm for arm in snapshot.report.arms if arm.run == label]
            finding = finding_in_words(fork) if fork.step is None else None
            steps = {int(arm.factors[STEP]): arm for arm in arms}
            found.append(Forks(label, fork.changes, steps, finding, fork.finding.step if fork.finding else None))
    return found


def _origin(snapshot: Snapshot, trial: Trial) -> tuple[Parent | None, dict[int, str]]:
    """For a fork: the trial that it comes from, and a mark for its first reply of its own."""
    if not (fork := snapshot.runs[trial.arm.summary.run].manifest.fork):
        return None, {}
    kept = int(trial.arm.summary.factors[STEP])
    label = next((label for label, run in snapshot.runs.items() if run.manifest.id == fork.run_id), None)
    return Parent(fork, label, kept), {kept + 1: "The fork goes on from here"}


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
    turns = [one for turn in turns_of(record) for one in (turn, *turn.side_calls)]
    record["side_calls"] = msgspec.to_builtins([turn for turn in turns if turn.role == SIDE_CALL])
    record["also_sent"] = [
        {"step": turn.number, "messages": msgspec.to_builtins(turn.request)}
        for turn in turns
        if turn.request and turn.role != SIDE_CALL
    ]
    del record["record"]
    decoded = ("messages", "user_calls", "grade", "timeline")
    return record | {name: json.loads(record[name]) for name in decoded if record.get(name)}


def task(snapshot: Snapshot, query: Query) -> dict[str, Any]:
    suite, task_id = query.suite(snapshot.report), query.text("task")
    arms = arms_of(snapshot, query, suite)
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
    ids, start = index.table["trial_id"], query.text("id").strip()
    found = index.having("trial_id", start) & (index.line >= 0)
    if start and not found.any():
        found = mask(pc.starts_with(ids, start.lower())) & (index.line >= 0)
    if not found.any():
        raise InputError(f"There is no trial with the id {start!r} here. Is this link for another run?")
    positions = np.flatnonzero(found)
    if len(several := ids.take(positions).unique()) > 1:
        raise InputError(f"Several ids start with {start!r}, such as {several[0]} and {several[1]}. Give more of it.")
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
    listed = summaries(snapshot, own[:_MOST_REPEATS])
    return Repeats(arm, listed, counts[PASSED], counts[PASSED] + counts[FAILED], len(own))


def _load(snapshot: Snapshot, arms: list[Arm], positions: Array) -> list[Trial]:
    by_line, loaded = {arm.line: arm for arm in arms}, []
    for summary in summaries(snapshot, positions):
        record = snapshot.index.row(summary["position"])
        loaded.append(Trial(by_line[summary["line"]], summary, record, grade_of(record)))
    return loaded

"""What one pass over a run keeps: a few bytes for each trial, and running totals for the rest."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rollmill.reducer.estimates import Array, EarlyStop
from rollmill.store.manifest import CellRecord

# Text is held as codes, with 0 for null.
TRIAL = np.dtype(
    [
        ("task_id", "i4"),
        ("group", "i4"),
        ("domain", "i4"),
        ("task_hash", "i4"),
        ("repeat", "i4"),
        ("duration_s", "f4"),
        ("reward", "f8"),
        ("passed", "?"),
        ("restarted", "?"),
    ]
)


def with_metrics(names: Sequence[str]) -> np.dtype[Any]:
    """A trial that lacks a metric has NaN."""
    return np.dtype([*TRIAL.descr, ("metrics", [(name, "f8") for name in names])]) if names else TRIAL


@dataclass(frozen=True)
class MetricScores:
    values: Array
    """Of the trials that have it."""
    means: Array
    variances: Array
    """Of each task, or NaN."""

    @classmethod
    def of(cls, values: Array, task: Array, tasks: int) -> "MetricScores":
        known = ~np.isnan(values)
        values, task = values[known], task[known]
        counts = np.bincount(task, minlength=tasks).astype(float)
        counts[counts == 0] = np.nan
        means = np.bincount(task, values, tasks) / counts
        return cls(values, means, np.bincount(task, np.square(values - means[task]), tasks) / counts)


class Scale(NamedTuple):
    """The values that a metric takes in all lines of a suite."""

    low: float
    high: float
    is_rate: bool


@dataclass(frozen=True)
class TaskScores:
    """One entry for each task with a result, in the order of their codes."""

    task_id: Array
    group: Array
    domain: Array
    task_hash: Array
    scored: Array
    passes: Array
    mean_reward: float | None
    metrics: dict[str, MetricScores]

    @classmethod
    def of(cls, trials: Array) -> "TaskScores":
        codes, task, scored = np.unique(trials["task_id"], return_inverse=True, return_counts=True)
        example = np.empty(len(codes), np.intp)
        example[task] = np.arange(len(trials))
        group, domain, task_hash = (trials[name][example] for name in ("group", "domain", "task_hash"))
        passes = np.bincount(task[trials["passed"]], minlength=len(codes)).astype(np.int32)
        reward = float(np.mean(np.bincount(task, trials["reward"]) / scored)) if len(codes) else None
        names = trials["metrics"].dtype.names if trials.dtype != TRIAL else None
        every = {name: MetricScores.of(trials["metrics"][name], task, len(codes)) for name in names or ()}
        metrics = {name: metric for name, metric in every.items() if len(metric.values)}
        return cls(codes, group, domain, task_hash, scored.astype(np.int32), passes, reward, metrics)

    @property
    def rates(self) -> Array:
        rates: Array = self.passes / self.scored
        return rates


def restart_bounds(trials: Array) -> tuple[float, float]:
    """The pass rate if every restarted trial had failed, and if every one had passed."""
    _, task, scored = np.unique(trials["task_id"], return_inverse=True, return_counts=True)
    passed, restarted = trials["passed"], trials["restarted"]
    low, high = (np.mean(np.bincount(task, passes) / scored) for passes in (passed & ~restarted, passed | restarted))
    return float(low), float(high)


def families(task_id: Array, group: Array) -> Array | None:
    """A code for each task's sample, or None if every task is its own."""
    return np.where(group > 0, -group, task_id) if group.any() else None


@dataclass(eq=False)
class Tally:
    """The trials behind one line of a report."""

    run: str
    cell: CellRecord
    suite: str
    arm: str
    slice: str | None = None
    planned: int = 0
    saved: int = 0
    """Trials that `stop_early` took out of the plan."""
    provisional: bool = False
    open_ended: bool = False
    """There is no set number of repeats."""
    reused_from: str | None = None
    forked_from: str | None = None
    """The id of the trial from which these go on."""
    trials: Array = field(default_factory=lambda: np.empty(0, TRIAL))
    errors: Array = field(default_factory=lambda: np.empty(0, TRIAL))
    """Trials with a failed attempt and no row."""
    sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    known: Counter[str] = field(default_factory=Counter)
    """How many trials each of `sums` covers."""
    labels: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    scales: dict[str, Scale] = field(default_factory=dict)

    @cached_property
    def scores(self) -> TaskScores:
        return TaskScores.of(self.trials)

    @property
    def stop(self) -> EarlyStop | None:
        return EarlyStop(self.cell.stopped_after, self.cell.repeats) if self.cell.stopped_after else None

    def first_repeats(self, repeats: int) -> TaskScores:
        return TaskScores.of(self.trials.compress(self.trials["repeat"] < repeats))

    def mean(self, column: str) -> float | None:
        return self.sums[column] / self.known[column] if self.known[column] else None

    def total(self, column: str) -> float | None:
        """None unless every trial has a value."""
        return self.sums[column] if 0 < self.known[column] == len(self.trials) else None


def pooled(parts: Sequence[Tally], cell: CellRecord) -> Tally:
    """Several arms' trials as those of one, which `cell` describes."""
    whole = replace(
        parts[0],
        cell=cell,
        arm=cell.arm,
        planned=sum(part.planned for part in parts),
        saved=sum(part.saved for part in parts),
        provisional=any(part.provisional for part in parts),
        reused_from=next((part.reused_from for part in parts if part.reused_from), None),
        trials=np.concatenate([part.trials for part in parts]),
        errors=np.concatenate([part.errors for part in parts]),
        sums=defaultdict(float),
        known=Counter(),
        labels=defaultdict(Counter),
    )
    if cell.stopped_after:  # or else the arms that ran longest would weigh most
        whole.scores = whole.first_repeats(cell.stopped_after // len(parts))
    for part in parts:
        whole.known.update(part.known)
        for column, value in part.sums.items():
            whole.sums[column] += value
        for column, counts in part.labels.items():
            whole.labels[column].update(counts)
    return whole

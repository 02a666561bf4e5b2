"""The rule of `stop_early`: which arms' verdicts the rest of the plan is unlikely to change. It does no I/O.

The constants are calibrated by simulation. After changing one, run `python -m tests.perf.stop_early`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np

from rollmill.reducer.distributions import t_quantile
from rollmill.reducer.estimates import ALPHA, Array, EarlyStop, paired_test, spread

_MOST_LOOKS = 20
"""Each look is another chance of a wrong stop, so a longer plan is looked at every few repeats."""
_MARGIN = 1.5
"""A verdict must hold if the remaining repeats move the difference by this many of their standard deviations."""
_SAFE_MARGIN = 3.0
"""The same for a difference that is only just significant."""
_LEAST_MARGIN = 0.8
"""For giving up, where noise is a small part of the full plan's error. Few sweeps then come close to the bar."""
_UNSEEN_FLIPS = 1.0
"""Repeats that have all agreed so far do not show that the next will."""


@dataclass(eq=False)
class Arm:
    """One arm's results on one suite."""

    task_ids: Sequence[str]
    stopped_after: int | None = None
    outcomes: list[Array] = field(default_factory=list)
    """For each repeat that has begun, 1 or 0 for each task, or NaN without a score."""

    def repeat(self, index: int) -> Array:
        while len(self.outcomes) <= index:
            self.outcomes.append(np.full(len(self.task_ids), np.nan, np.float32))
        return self.outcomes[index]

    def first(self, repeats: int, tasks: Array) -> Array:
        found = np.full((repeats, len(tasks)), np.nan)
        for index, outcomes in enumerate(self.outcomes[:repeats]):
            found[index] = outcomes[tasks]
        return found


class TaskLabel(NamedTuple):
    table: str | None
    """Tasks outside the headline score have verdicts of their own."""
    group: str | None


class _Pairing(NamedTuple):
    """Where an arm and the baseline have the tasks that they share."""

    ours: Array
    theirs: Array
    families: Array | None


class _Outlook(NamedTuple):
    """A comparison now, and what the full plan would make of it."""

    delta: float
    p_value: float
    drift: float
    """The standard deviation of the full plan's difference about this one."""
    final_error: float
    noise_share: float
    """Of the full plan's variance."""
    freedom: int

    def stays_different(self, comparisons: int) -> bool:
        margin = _MARGIN if self.p_value < ALPHA / (3 * comparisons + 2) else _SAFE_MARGIN
        return self.p_value < ALPHA / comparisons and abs(self.delta) - margin * self.drift > self._needed(comparisons)

    def stays_undecided(self, comparisons: int, looks: int) -> bool:
        margin = _LEAST_MARGIN + (_MARGIN - _LEAST_MARGIN) * self.noise_share
        margin *= 1 - 0.8 * (1 / looks - 1 / _MOST_LOOKS)  # fewer looks can each risk more
        reach = abs(self.delta) + margin * self.drift
        return self.p_value >= ALPHA / comparisons and reach < self._needed(comparisons)

    def _needed(self, comparisons: int) -> float:
        return t_quantile(1 - ALPHA / 2 / comparisons, self.freedom) * self.final_error


class StoppingRule:
    """For the arms of one suite, which advance together."""

    def __init__(self, baseline: Arm, others: Sequence[Arm], labels: Mapping[str, TaskLabel], ceiling: int) -> None:
        """`labels` are those of the baseline's tasks."""
        self._baseline, self._others, self._ceiling = baseline, others, ceiling
        self._tables = [
            {arm: pairing for arm in others if (pairing := _pairing(arm, baseline, labels, table))}
            for table in dict.fromkeys(label.table for label in labels.values())
        ]
        self._step = ceil(ceiling / _MOST_LOOKS)
        self.repeats = self._step if any(self._tables) else ceiling
        """What each running arm needs for the next look."""

    @property
    def is_over(self) -> bool:
        return self.repeats >= self._ceiling or self._baseline.stopped_after is not None

    def look(self) -> None:
        """Stop what can be stopped after `repeats`. An arm that holds later repeats goes on until they are whole."""
        ready = {arm for arm in self._others if not arm.stopped_after and len(arm.outcomes) <= self.repeats}
        ready &= {arm for table in self._tables for arm in table}
        for table in self._tables:
            if ready & table.keys():
                outlooks = {arm: self._outlooks(arm, pairing) for arm, pairing in table.items()}
                ready -= table.keys() - _settled(outlooks, ceil(self._ceiling / self._step))
        for arm in ready:
            arm.stopped_after = self.repeats
        stops = [arm.stopped_after for arm in self._others if arm.stopped_after]
        if stops and len(stops) == len(self._others):
            longest = max(*stops, len(self._baseline.outcomes))
            self._baseline.stopped_after = longest if longest < self._ceiling else None
        self.repeats = min(self.repeats + self._step, self._ceiling)

    def _outlooks(self, arm: Arm, pairing: _Pairing) -> list[_Outlook]:
        """Errors may go with outcomes, so trials without a score are taken both for the arm and against it."""
        repeats = arm.stopped_after or self.repeats
        ours, theirs = arm.first(repeats, pairing.ours), self._baseline.first(repeats, pairing.theirs)
        if np.isnan(ours + theirs).any():
            cases = [(np.nan_to_num(ours, nan=luck), np.nan_to_num(theirs, nan=1 - luck)) for luck in (0, 1)]
        else:
            cases = [(ours, theirs)]
        return [_outlook(*case, pairing.families, self._ceiling) for case in cases]


def _pairing(arm: Arm, baseline: Arm, labels: Mapping[str, TaskLabel], table: str | None) -> _Pairing | None:
    """None if there are too few samples for a verdict."""
    place = {task: at for at, task in enumerate(arm.task_ids)}
    shared = {task: at for at, task in enumerate(baseline.task_ids) if task in place and labels[task].table == table}
    codes: dict[str | int, int] = {}
    families = [codes.setdefault(labels[task].group or at, len(codes)) for task, at in shared.items()]
    if len(codes) < 2:
        return None
    ours, theirs = np.array([place[task] for task in shared]), np.array(list(shared.values()))
    return _Pairing(ours, theirs, np.array(families) if len(codes) < len(shared) else None)


def _outlook(arm: Array, baseline: Array, families: Array | None, ceiling: int) -> _Outlook:
    """Further repeats average away the noise within tasks, but not the differences between tasks."""
    (repeats, tasks), differences = arm.shape, arm - baseline
    now = paired_test(arm.mean(axis=0), baseline.mean(axis=0), families, EarlyStop(repeats, ceiling))
    found = spread(differences.mean(axis=0), families)
    # One repeat cannot tell the two apart, so all of its scatter may be noise.
    scatter = differences.var(axis=0, ddof=1).mean() if repeats > 1 else differences.var(ddof=1)
    noise = (float(scatter) + _UNSEEN_FLIPS / (tasks * repeats)) / tasks
    # Overrating the lasting part would give up on real differences, so it is taken one standard error low.
    doubt = sqrt(2 / found.freedom * repeats / max(1, repeats - 1))
    final = max(0.0, found.variance * (1 - doubt) - noise / repeats) + noise / ceiling
    drift = sqrt(noise * (1 / repeats - 1 / ceiling))
    return _Outlook(now.delta, now.p_value, drift, sqrt(final), noise / ceiling / final, found.freedom)


def _settled(outlooks: Mapping[Arm, Sequence[_Outlook]], looks: int) -> set[Arm]:
    """Under Holm's correction, each difference that is found lowers the bar for the others."""
    different: set[Arm] = set()
    while more := {
        arm
        for arm, cases in outlooks.items()
        if arm not in different
        and len({case.delta > 0 for case in cases}) == 1
        and all(case.stays_different(len(outlooks) - len(different)) for case in cases)
    }:
        different |= more
    likely = {arm for arm, cases in outlooks.items() if any(case.p_value < ALPHA for case in cases)}
    return different | {
        arm
        for arm, cases in outlooks.items()
        if all(case.stays_undecided(len(outlooks) - len(likely - {arm}), looks) for case in cases)
    }

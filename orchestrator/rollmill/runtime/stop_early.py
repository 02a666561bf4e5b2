"""`stop_early` as a source of trials: a suite's arms run a repeat, and wait for the rule's look at all of it."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rollmill.reducer.stopping import Arm, StoppingRule, TaskLabel
from rollmill.runtime.schedule import Schedule, Source
from rollmill.store.manifest import CellRecord
from rollmill.store.recovery import Done
from rollmill.sweep.plan import Plan, Selection
from rollmill_envs.digest import digest
from rollmill_workers.messages import Lease
from rollmill_workers.rows import ErrorRow, Row


@dataclass(eq=False)
class _Suite:
    positions: Sequence[int]
    rule: StoppingRule
    live: int = 0


class StopEarly:
    """Its decisions go into the plan's manifest, which the caller stores."""

    def __init__(self, plan: Plan, trials: Source, schedule: Schedule | None, done: Mapping[int, Done]) -> None:
        """`schedule` is the part of `trials` that can be held back. The rest are replays of another run."""
        self._plan, self._cells, self._trials, self._schedule = plan, plan.manifest.cells, trials, schedule
        self._places = {one: {task: at for at, task in enumerate(one.task_ids)} for one in set(plan.selections)}
        self._arms = [Arm(list(self._places[selection])) for selection in plan.selections]
        for position, scored in done.items():
            self._load(position, scored)
        positions = defaultdict(list)
        for position, cell in enumerate(self._cells):
            positions[cell.suite].append(position)
        self._suites = {name: _Suite(own, self._rule(own)) for name, own in positions.items()}
        self._idle = asyncio.Event()
        for suite in self._suites.values():
            self._apply(suite)
        self.look(self._due())

    @property
    def remaining(self) -> int:
        return self._trials.remaining

    @property
    def open_ended(self) -> bool:
        return bool(self._due())

    def take(self, admit: Callable[[int], bool]) -> Lease | None:
        if lease := self._trials.take(admit):
            self._suites[self._cells[lease.cell].suite].live += 1
        return lease

    def ended(self, lease: Lease, result: Row | ErrorRow) -> bool:
        outcomes = self._arms[lease.cell].repeat(lease.repeat)
        if isinstance(result, Row):
            outcomes[self._places[self._plan.selections[lease.cell]][lease.task_id]] = result.passed
        self._leave(lease)
        return self._trials.ended(lease, result)

    def take_spares(self, group: int, count: int) -> list[Lease]:
        spares = self._schedule.take_spares(group, count) if self._schedule else []
        for lease in spares:  # a look must wait for these too
            self._suites[self._cells[lease.cell].suite].live += 1
        return spares

    def settle_spares(self, started: list[Lease], unused: list[Lease]) -> None:
        assert self._schedule
        self._schedule.settle_spares(started, unused)
        for lease in unused:
            self._leave(lease)

    def _leave(self, lease: Lease) -> None:
        suite = self._suites[self._cells[lease.cell].suite]
        suite.live -= 1
        if not suite.live:
            self._idle.set()

    async def until_due(self) -> list[_Suite]:
        """The suites that wait for a look."""
        while not (due := self._due()):
            self._idle.clear()
            await self._idle.wait()
        return due

    def look(self, due: Sequence[_Suite]) -> bool:
        """Return whether an arm was stopped."""
        before = [cell.stopped_after for cell in self._cells]
        for suite in due:
            while self._is_due(suite):
                suite.rule.look()
                self._apply(suite)
        return before != [cell.stopped_after for cell in self._cells]

    def _due(self) -> list[_Suite]:
        return list(filter(self._is_due, self._suites.values()))

    def _is_due(self, suite: _Suite) -> bool:
        schedule = self._schedule
        replays_left = self._trials.remaining > (schedule.remaining if schedule else 0)
        waiting = schedule and any(map(schedule.has_waiting, suite.positions))
        return not (suite.rule.is_over or suite.live or replays_left or waiting)

    def _apply(self, suite: _Suite) -> None:
        for position in suite.positions:
            arm = self._arms[position]
            self._cells[position].stopped_after = arm.stopped_after
            if self._schedule:
                self._schedule.allow(position, arm.stopped_after or max(suite.rule.repeats, len(arm.outcomes)))

    def _load(self, position: int, scored: Done) -> None:
        places = self._places[self._plan.selections[position]]
        tasks = np.array([places[task_id] for task_id in scored.task_ids], int)[scored.tasks]
        for repeat in np.unique(scored.repeats):
            own = scored.repeats == repeat
            self._arms[position].repeat(repeat)[tasks[own]] = scored.passed[own]

    def _rule(self, positions: Sequence[int]) -> StoppingRule:
        """Stored decisions hold while the arms, their tasks, the baseline and the ceiling are those that they had."""
        cells, arms = self._cells, self._arms
        baseline = next(at for at in positions if cells[at].baseline)
        labels = _labels(self._plan.selections[baseline], cells[baseline])
        tasks = {cells[at].id: sorted(arms[at].task_ids) for at in positions}
        basis = digest([self._plan.repeats, cells[baseline].id, sorted(tasks.items()), sorted(labels.items())])
        holds = all(cells[at].stop_basis == basis for at in positions)
        for at in positions:
            arms[at].stopped_after = cells[at].stopped_after if holds else None
            cells[at].stop_basis = basis
        others = [arms[at] for at in positions if at != baseline]
        return StoppingRule(arms[baseline], others, labels, self._plan.repeats)


def _labels(selection: Selection, cell: CellRecord) -> dict[str, TaskLabel]:
    labels = {}
    for task_id in selection.task_ids:
        try:
            domain, group, _ = selection.labels(task_id)
        except Exception:  # a generated task that cannot be made is an error of its own trials
            domain = group = None
        labels[task_id] = TaskLabel(domain if domain in cell.aside_domains else None, group)
    return labels

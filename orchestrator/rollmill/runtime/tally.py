"""The running totals behind `Progress`."""

import os
import time
from collections import Counter, deque
from collections.abc import Mapping

from rollmill.progress import ArmProgress, Progress
from rollmill.store.reader import StoredRun
from rollmill.store.recovery import Done
from rollmill.sweep.plan import Plan
from rollmill_workers.rows import ErrorRow, Row

_RATE_WINDOW_S = 60.0


class _Rate:
    """Of the trials that end, over the last minute or the last ten."""

    def __init__(self) -> None:
        self.ended = 0
        self._history: deque[tuple[float, int]] = deque()

    def per_second(self, now: float) -> float:
        history = self._history
        history.append((now, self.ended))
        while now - history[0][0] > _RATE_WINDOW_S and self.ended - history[1][1] >= 10:
            history.popleft()
        since, ended = history[0]
        return (self.ended - ended) / (now - since) if now > since else 0.0


class Tally:
    def __init__(self, plan: Plan, done: Mapping[int, Done]) -> None:
        manifest, self._groups = plan.manifest, plan.job.model_groups
        arms = [ArmProgress(cell.suite, cell.arm, cell.planned, cell.simulated) for cell in manifest.cells]
        for position, scored in done.items():
            arms[position].scored, arms[position].passed = len(scored.repeats), int(scored.passed.sum())
        self.progress = Progress(arms=arms, pid=os.getpid())
        self._cells = manifest.cells
        self.errors = 0
        self._rate, self._group_rates = _Rate(), {group: _Rate() for group in self._groups}
        self._started = time.monotonic()

    def count(self, cell: int, result: Row | ErrorRow) -> None:
        arm = self.progress.arms[cell]
        self._rate.ended += 1
        self._group_rates[self._groups[cell]].ended += 1
        if isinstance(result, Row):
            arm.scored += 1
            arm.passed += result.passed
        else:
            arm.errors += 1
            self.errors += 1
            self.progress.last_error = result.error

    def keep_only(self, run: StoredRun) -> None:
        """After a failed write, only what became durable counts as scored."""
        from rollmill.query.tables import open_tables

        with open_tables(run) as tables:
            counts = tables.rows(
                "SELECT suite, arm, count(*) AS scored, count(*) FILTER (passed) AS passed FROM trials GROUP BY ALL"
            )
            kept = {(row["suite"], row["arm"]): (row["scored"], row["passed"]) for row in counts}
        for arm in self.progress.arms:
            arm.scored, arm.passed = kept.get((arm.suite, arm.arm), (0, 0))

    def update(self, left: int) -> Progress:
        now, progress = time.monotonic(), self.progress
        if self._cells[0].stop_basis:  # `stop_early` shortens the plan, and offers it a repeat at a time
            for arm, cell in zip(progress.arms, self._cells, strict=True):
                arm.planned = cell.planned
            left = sum(arm.planned - arm.scored - arm.errors for arm in progress.arms)
        if progress.state != "starting":
            progress.trials_per_s = self._rate.per_second(now)
            progress.seconds_left = self._seconds_left(left, now)
        progress.updated_at, progress.elapsed_s = time.time(), now - self._started
        return progress

    def _seconds_left(self, left: int, now: float) -> float | None:
        """Until the last group of models is done. Those that have yet to end a trial go at the others' rate."""
        rates = {group: rate.per_second(now) for group, rate in self._group_rates.items()}
        if not self.progress.trials_per_s:
            return None
        unscored: Counter[int] = Counter()
        for group, arm in zip(self._groups, self.progress.arms, strict=True):
            unscored[group] += arm.planned - arm.scored - arm.errors
        offered = min(1, left / max(1, unscored.total()))  # a regrade, for one, has only some of them
        slowest = max((count / rates[group] for group, count in unscored.items() if rates[group]), default=0)
        return max(left / self.progress.trials_per_s, offered * slowest)

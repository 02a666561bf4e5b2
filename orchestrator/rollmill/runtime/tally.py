"""The running totals behind `Progress`."""

import os
import time
from collections import deque
from collections.abc import Mapping

from rollmill.progress import ArmProgress, Progress
from rollmill.store.manifest import Manifest
from rollmill.store.reader import StoredRun
from rollmill.store.recovery import Done
from rollmill_workers.rows import ErrorRow, Row

_RATE_WINDOW_S = 60.0


class Tally:
    def __init__(self, manifest: Manifest, done: Mapping[int, Done]) -> None:
        arms = [ArmProgress(cell.suite, cell.arm, cell.planned, cell.simulated) for cell in manifest.cells]
        for position, scored in done.items():
            arms[position].scored, arms[position].passed = len(scored.repeats), int(scored.passed.sum())
        self.progress = Progress(arms=arms, pid=os.getpid())
        self._cells = manifest.cells
        self.errors = 0
        self._ended = 0
        self._started = time.monotonic()
        self._history: deque[tuple[float, int]] = deque()

    def count(self, cell: int, result: Row | ErrorRow) -> None:
        arm = self.progress.arms[cell]
        self._ended += 1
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
        now, progress, history = time.monotonic(), self.progress, self._history
        if self._cells[0].stop_basis:  # `stop_early` shortens the plan, and offers it a repeat at a time
            for arm, cell in zip(progress.arms, self._cells, strict=True):
                arm.planned = cell.planned
            left = sum(arm.planned - arm.scored - arm.errors for arm in progress.arms)
        if progress.state != "starting":
            history.append((now, self._ended))
            while now - history[0][0] > _RATE_WINDOW_S and self._ended - history[1][1] >= 10:
                history.popleft()
            since, ended = history[0]
            progress.trials_per_s = (self._ended - ended) / (now - since) if now > since else 0.0
        progress.seconds_left = left / progress.trials_per_s if progress.trials_per_s else None
        progress.updated_at, progress.elapsed_s = time.time(), now - self._started
        return progress

"""What the coordinator knows of its workers, and of the trials that are live on them."""

import heapq
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from rollmill.cluster.link import Link
from rollmill.progress import LiveTrial
from rollmill.runtime.schedule import SpareSource
from rollmill_workers.host.capacity import first_capacity
from rollmill_workers.job import Cell
from rollmill_workers.messages import Lease, Load, Policy

_SLOWEST = 10
_SPARES = 1.5
"""For each trial that a worker's latest report scored."""
_TURNOVER = 0.02
"""Where a smaller share of the trials ends between two reports, spares would save little."""


@dataclass(eq=False)
class WorkerState:
    """One worker's life."""

    id: str
    link: Link
    alone: bool
    """It runs one trial and ends."""
    live: dict[str, Lease] = field(default_factory=dict)
    spares: dict[str, Lease] = field(default_factory=dict)
    """Offered with the latest orders."""
    scored: Counter[int] = field(default_factory=Counter)
    """In its latest report, by group of models."""
    ready: bool = False
    poked: bool = False
    tearing_down: bool = False
    large_rows: bool = False
    """It has handed in enough at once to be worth staging."""
    policy: Policy | None = None
    """The last that it has confirmed."""
    load: Load = field(default_factory=lambda: Load(first_capacity()))
    cancel: list[str] = field(default_factory=list)

    def take_spares(self, source: SpareSource) -> None:
        # A run ends when no trial is live, whatever spares are out.
        if self.live and not self.load.shortage and self.scored.total() >= _TURNOVER * len(self.live):
            for group, count in self.scored.items():
                for lease in source.take_spares(group, math.ceil(count * _SPARES)):
                    self.spares[lease.trial_id] = lease

    def settle_spares(self, source: SpareSource | None, started_ids: list[str]) -> int:
        """Count those as live, give the others back, and say how many started."""
        spares, self.spares, self.scored = self.spares, {}, Counter()
        if source and spares:
            started = list(map(spares.pop, started_ids))
            self.live.update((lease.trial_id, lease) for lease in started)
            source.settle_spares(started, list(spares.values()))
        return len(started_ids)


def cancel_trial(workers: Collection[WorkerState], prefix: str) -> list[str]:
    """Return some live trials whose ids start so, and end the trial if there is only one."""
    for worker in workers:
        if prefix in worker.live:
            worker.cancel.append(prefix)
            return [prefix]
    found = ((trial_id, worker) for worker in workers for trial_id in worker.live if trial_id.startswith(prefix))
    matches = list(islice(found, 2))
    if len(matches) == 1:
        matches[0][1].cancel.append(matches[0][0])
    return [trial_id for trial_id, _ in matches]


def slowest_trials(workers: Iterable[WorkerState], cells: Sequence[Cell]) -> Iterator[LiveTrial]:
    waiting = (worker for worker in workers if worker.load.oldest)
    # With some to spare, since a worker's oldest trial may have ended since it said so.
    slowest = heapq.nlargest(2 * _SLOWEST, waiting, key=lambda worker: worker.load.oldest[0].seconds)
    waits = ((wait, worker) for worker in slowest for wait in worker.load.oldest if wait.trial_id in worker.live)
    for wait, worker in heapq.nlargest(_SLOWEST, waits, key=lambda pair: pair[0].seconds):
        lease = worker.live[wait.trial_id]
        cell = cells[lease.cell]
        yield LiveTrial(lease.trial_id, cell.suite, cell.arm, lease.task_id, lease.repeat, wait.seconds, wait.reason)

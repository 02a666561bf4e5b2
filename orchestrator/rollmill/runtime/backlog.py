"""The trials that wait for a worker, and what becomes of a lost worker's. A state machine without I/O."""

from collections import Counter, deque
from collections.abc import Callable

import msgspec

from rollmill.cluster.link import WorkerLost
from rollmill.runtime.schedule import Source, take_first
from rollmill_workers.job import Cell
from rollmill_workers.messages import Lease, Stored
from rollmill_workers.rows import ErrorRow

_UNEXPLAINED_DEATHS = 5
"""A trial that was there at this many deaths that pointed to nobody becomes a suspect, so that requeues end."""


class Backlog:
    def __init__(self, source: Source, records: dict[str, Stored], admit: Callable[[int], bool]) -> None:
        self._source, self._admit = source, admit
        self._records = records
        """What earlier attempts left of trials that have not ended in this process."""
        self.suspects: deque[Lease] = deque()
        """Each runs next in a process of its own."""
        self._requeued: deque[Lease] = deque()
        self._accused: set[str] = set()
        self._witnessed: Counter[str] = Counter()

    @property
    def size(self) -> int:
        return self._source.remaining + len(self._requeued) + len(self.suspects)

    def take(self) -> Lease | None:
        return take_first(self._requeued, self._admit) if self._requeued else self._source.take(self._admit)

    @property
    def has_requeued(self) -> bool:
        return bool(self._requeued)

    def take_suspect(self) -> Lease | None:
        return take_first(self.suspects, self._admit)

    def with_replay(self, lease: Lease) -> Lease:
        """The run's own record of a trial comes before one that its source brought from another run."""
        if (own := self._records.get(lease.trial_id)) is None:
            return lease
        if lease.stored and lease.stored.mode == "regrade":
            own = msgspec.structs.replace(lease.stored, entries=own.entries or lease.stored.entries)
        return msgspec.structs.replace(lease, stored=own)

    def add_records(self, records: dict[str, list[bytes]]) -> None:
        for trial_id, entries in records.items():
            if entries:
                self._records.setdefault(trial_id, Stored("resume", entries)).entries = entries

    def put_back(self, lease: Lease, lost: WorkerLost, suspects: set[str], *, alone: bool) -> bool:
        """Return False instead if the trial is to blame: it has now taken down a process of its own."""
        trial_id, queue = lease.trial_id, self._requeued
        if trial_id in suspects:
            if alone and (lost.how == "hung" or trial_id in self._accused):
                return False
            self._accused.add(trial_id)
            queue = self.suspects
        elif not suspects and lost.how != "node_lost":
            self._witnessed[trial_id] += 1
            if self._witnessed[trial_id] >= _UNEXPLAINED_DEATHS:
                queue = self.suspects
        queue.append(lease)
        return True

    def forget(self, trial_id: str) -> None:
        self._accused.discard(trial_id)
        self._witnessed.pop(trial_id, None)
        self._records.pop(trial_id, None)


def crash_error(cell: Cell, lease: Lease, lost: WorkerLost) -> ErrorRow:
    verb = "hung" if lost.how == "hung" else "crashed"
    return lease.failed(cell, "crash", f"the trial {verb} a worker that ran nothing else: {lost}")

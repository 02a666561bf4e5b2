"""The order in which a plan's trials start. A state machine without I/O, whose size is that of the matrix.

Within a cell, every task gets a repeat before any gets the next. Cells advance by equal shares of their size.
Cells that use the same endpoints form a group, and a free slot goes to the group with the fewest live trials,
so a slow endpoint cannot collect all the slots.
"""

import heapq
from bisect import bisect_left, insort
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Protocol

from rollmill.runtime.breaker import CircuitBreaker
from rollmill.store.identities import trial_id
from rollmill.store.recovery import Done
from rollmill.sweep.plan import Plan, Selection, trial_seed
from rollmill_workers.messages import Lease
from rollmill_workers.rows import ErrorRow, Row

_UNEVEN = 1.1
"""A group may keep its slots while it has up to this multiple of the fewest that another has, and one more."""


class Source(Protocol):
    """Where the coordinator gets its trials."""

    @property
    def remaining(self) -> int:
        """Trials that could be taken now."""

    @property
    def open_ended(self) -> bool:
        """More may come later, so the run goes on until it is stopped."""

    def take(self, admit: Callable[[int], bool]) -> Lease | None:
        """The next trial of a cell that `admit` accepts."""

    def ended(self, lease: Lease, result: Row | ErrorRow) -> bool:
        """Return whether to record the result now. The source may amend it first."""


class SpareSource(Protocol):
    """A source whose trials may be offered to a worker before there is a slot for them."""

    def take_spares(self, group: int, count: int) -> list[Lease]:
        """Up to so many trials of one of `Job.model_groups`, unless its slots are due to another."""

    def settle_spares(self, started: list[Lease], unused: list[Lease]) -> None:
        """The first are now live, and the others wait again."""


@dataclass
class _ModelGroup:
    live: int = 0
    cells: list[tuple[float, int]] = field(default_factory=list)
    """A heap of each unfinished cell's progress and position."""

    @property
    def rank(self) -> tuple[int, float, int]:
        return self.live, *self.cells[0]


class Schedule:
    open_ended = False

    def __init__(self, plan: Plan, done: Mapping[int, Done]) -> None:
        self._plan = plan
        self._missing: list[Iterator[int]] = []
        self._left: list[int] = []
        """For each cell, the trials that are allowed and not yet taken."""
        self._allowed = [plan.repeats] * len(plan.job.cells)
        self._scored = {position: _by_repeat(scored) for position, scored in done.items()}
        self._unused: defaultdict[int, list[Lease]] = defaultdict(list)
        """By cell, the spares that came back, with the next one last."""
        self._groups = groups = {number: _ModelGroup() for number in plan.job.model_groups}
        self._group_of = [groups[number] for number in plan.job.model_groups]
        self.breakers = [CircuitBreaker() for _ in plan.job.cells]
        for position, selection in enumerate(plan.selections):
            size, scored = len(selection.task_ids) * plan.repeats, done.get(position)
            self._missing.append(_missing(selection, size, scored) if scored else iter(range(size)))
            self._left.append(size - len(scored.repeats) if scored else size)
            self._queue(position)
        self._ranks = sorted(group.rank for group in groups.values() if group.cells)
        """Kept in order, as sorting them for each trial would be slow with many models."""
        self.remaining = sum(self._left)

    def take(self, admit: Callable[[int], bool]) -> Lease | None:
        for _, _, position in self._ranks:
            if admit(position):
                group = self._group_of[position]
                self._unrank(group)
                group.live += 1
                lease = self._next(group)
                self._rank(group)
                return lease
        return None

    def take_spares(self, group: int, count: int) -> list[Lease]:
        """They are not live, or a quick model would seem to have more than its share of the slots."""
        own, spares = self._groups[group], list[Lease]()
        if own.cells and (fewest := self._ranks[0][0]) and own.live <= fewest * _UNEVEN + 1:
            self._unrank(own)
            while own.cells and len(spares) < count:
                spares.append(self._next(own))
            self._rank(own)
        return spares

    def settle_spares(self, started: list[Lease], unused: list[Lease]) -> None:
        numbers, returned = self._plan.job.model_groups, defaultdict[int, set[int]](set)
        groups = {numbers[lease.cell] for lease in chain(started, unused)}
        for number in groups:
            self._unrank(self._groups[number])
        for lease in started:
            self._group_of[lease.cell].live += 1
        for lease in reversed(unused):
            if self._put_back(lease):
                returned[numbers[lease.cell]].add(lease.cell)
        for number, positions in returned.items():
            self._queue_again(self._groups[number], positions)
        for number in groups:
            self._rank(self._groups[number])

    def ended(self, lease: Lease, result: Row | ErrorRow) -> bool:
        group, breaker = self._group_of[lease.cell], self.breakers[lease.cell]
        self._unrank(group)
        group.live -= 1
        was_open = breaker.is_open
        breaker.ended(lease.trial_id, not isinstance(result, ErrorRow))
        if was_open and not breaker.is_open:
            self.remaining += self._left[lease.cell]
            self._queue(lease.cell)
        self._rank(group)
        return True

    def allow(self, position: int, repeats: int) -> None:
        """Offer only a cell's first `repeats`, which must hold all that was taken from it."""
        group = self._group_of[position]
        change = self._unscored(position, repeats) - self._unscored(position, self._allowed[position])
        self._allowed[position] = repeats
        self._left[position] += change
        if self.breakers[position].is_open:
            return
        self._unrank(group)
        self.remaining += change
        self._queue_again(group, {position})
        self._rank(group)

    def has_waiting(self, position: int) -> bool:
        return self._left[position] > 0 and not self.breakers[position].is_open

    def _unscored(self, position: int, repeats: int) -> int:
        scored = sum(self._scored.get(position, [])[:repeats])
        return len(self._plan.selections[position].task_ids) * repeats - scored

    @property
    def stopped(self) -> list[int]:
        """The cells whose further trials were not tried, since nearly all were ending in an error."""
        return [at for at, breaker in enumerate(self.breakers) if breaker.is_open and self._left[at]]

    def _unrank(self, group: _ModelGroup) -> None:
        if group.cells:
            del self._ranks[bisect_left(self._ranks, group.rank)]

    def _rank(self, group: _ModelGroup) -> None:
        if group.cells:
            insort(self._ranks, group.rank)

    def _next(self, group: _ModelGroup) -> Lease:
        position = heapq.heappop(group.cells)[1]
        self.remaining -= 1
        self._left[position] -= 1
        unused, breaker = self._unused.get(position), self.breakers[position]
        lease = unused.pop() if unused else self._lease(position, next(self._missing[position]))
        breaker.began(lease.trial_id)
        if breaker.is_open:
            self.remaining -= self._left[position]
        else:
            self._queue(position)
        return lease

    def _put_back(self, lease: Lease) -> bool:
        """Return whether its cell's trials may be taken."""
        position, breaker = lease.cell, self.breakers[lease.cell]
        was_open = breaker.is_open
        breaker.withdrawn(lease.trial_id)
        self._unused[position].append(lease)
        self._left[position] += 1
        if not breaker.is_open:
            self.remaining += self._left[position] if was_open else 1
        return not breaker.is_open

    def _queue_again(self, group: _ModelGroup, positions: set[int]) -> None:
        group.cells = sorted(entry for entry in group.cells if entry[1] not in positions)
        for position in positions:
            self._queue(position)

    def _queue(self, position: int) -> None:
        if left := self._left[position]:
            size = len(self._plan.selections[position].task_ids) * self._plan.repeats
            heapq.heappush(self._group_of[position].cells, (1 - left / size, position))

    def _lease(self, position: int, ordinal: int) -> Lease:
        task_ids = self._plan.selections[position].task_ids
        repeat, task = divmod(ordinal, len(task_ids))
        return lease_for(self._plan, position, task_ids[task], repeat)


def take_first(queue: deque[Lease], admit: Callable[[int], bool]) -> Lease | None:
    """`Source.take`, for trials that wait in a queue."""
    return queue.popleft() if queue and admit(queue[0].cell) else None


def lease_for(plan: Plan, position: int, task_id: str, repeat: int) -> Lease:
    cell, task_hash = plan.job.cells[position], plan.selections[position].task_hash(task_id)
    seed = cell.fork.seed if cell.fork else trial_seed(plan.seed, cell.suite, task_id, repeat)
    first = plan.first_hashes[position] if plan.first_hashes else None
    first_hash = first.of(task_id, plan.selections[position].identity(task_id)) if first else task_hash
    return Lease(trial_id(cell.id, first_hash, plan.seed, repeat), position, task_id, task_hash, repeat, seed)


def _by_repeat(done: Done) -> list[int]:
    import numpy as np

    return list(np.bincount(done.repeats).tolist())


def _missing(selection: Selection, size: int, done: Done) -> Iterator[int]:
    """The ordinals between those that are done."""
    import numpy as np

    task_ids = selection.task_ids
    find = task_ids.index if selection.suite.info.generated else {id: at for at, id in enumerate(task_ids)}.__getitem__
    tasks = np.array([find(task_id) for task_id in done.task_ids], int)
    edges = np.concatenate([[-1], np.sort(done.repeats * len(task_ids) + tasks[done.tasks]), [size]])
    gaps = np.flatnonzero(np.diff(edges) > 1)
    return chain.from_iterable(map(range, edges[gaps] + 1, edges[gaps + 1]))

"""A feed's tasks: their seeded order, and their names for trainers that choose their own."""

from bisect import bisect_right
from collections.abc import Iterator
from hashlib import blake2b
from itertools import accumulate

from rollmill.sweep.plan import Plan
from rollmill_envs.digest import digest
from rollmill_envs.errors import InputError

_ROUNDS = 6


class Tasks:
    """Every task of every cell comes once in each epoch. Nothing is listed, so a suite may be huge."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._ends = list(accumulate(len(selection.task_ids) for selection in plan.selections))
        self.size = self._ends[-1]
        self._half_bits = ((self.size - 1).bit_length() + 1) // 2
        self._suites = [cell.suite for cell in plan.job.cells]
        self._listed: dict[int, frozenset[str]] = {}
        self.order_id = digest([plan.seed, self._suites, self._ends])
        """Positions mean the same to two feeds that agree on this."""

    def at(self, position: int) -> tuple[int, str]:
        """The cell and the task at a position of the endless order."""
        epoch, index = divmod(position, self.size)
        while (index := self._shuffle(epoch, index)) >= self.size:
            pass
        cell = bisect_right(self._ends, index)
        return cell, self._plan.selections[cell].task_ids[index - (self._ends[cell - 1] if cell else 0)]

    def names(self) -> Iterator[str]:
        """Task ids, as `suite/id` where there are several suites."""
        several = len(set(self._suites)) > 1
        for suite, selection in zip(self._suites, self._plan.selections, strict=True):
            yield from (f"{suite}/{task_id}" if several else task_id for task_id in selection.task_ids)

    def find(self, name: str) -> tuple[int, str]:
        if not isinstance(name, str):
            raise InputError(f"a task id is a string, such as {next(self.names())!r}, and not {name!r:.200}.")
        found = [
            (cell, task_id)
            for cell, suite in enumerate(self._suites)
            for task_id in {name, name.removeprefix(f"{suite}/")}
            if self._has(cell, task_id)
        ]
        if not found:
            raise InputError(f"the sweep has no task {name[:200]!r}. Its first is {next(self.names())!r}.")
        if len(found) > 1:
            cells = [self._plan.job.cells[cell] for cell, _ in found]
            places = " and ".join(f"arm {cell.arm} of {cell.suite}" for cell in cells[:2])
            raise InputError(f"task {name!r} is in {places}. Write it as SUITE/{name}, and give a suite one arm.")
        return found[0]

    def _has(self, cell: int, task_id: str) -> bool:
        ids = self._plan.selections[cell].task_ids
        if not isinstance(ids, list | tuple):
            return task_id in ids
        if cell not in self._listed:
            self._listed[cell] = frozenset(ids)
        return task_id in self._listed[cell]

    def _shuffle(self, epoch: int, index: int) -> int:
        """A Feistel network: a seeded permutation of the numbers below a power of four."""
        mask = (1 << self._half_bits) - 1
        left, right = index >> self._half_bits, index & mask
        for round_ in range(_ROUNDS):
            noise = blake2b(b"%d %d %d %d" % (self._plan.seed, epoch, round_, right), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) & mask)
        return left << self._half_bits | right

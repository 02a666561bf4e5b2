"""A feed's tasks: their seeded order, and their names for trainers that choose their own."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from itertools import accumulate, zip_longest

from rollmill.feed.engine.mix import Mix
from rollmill.sweep.plan import Plan
from rollmill_envs.digest import digest
from rollmill_envs.errors import InputError

_ROUNDS = 6


class Cycle:
    """Every task of the cells, by default all, comes once in each epoch. Nothing is listed, so a suite may be huge."""

    def __init__(self, plan: Plan, cells: Sequence[int] | None = None) -> None:
        self._plan, self._cells = plan, cells or range(len(plan.selections))
        self._ends = list(accumulate(len(plan.selections[cell].task_ids) for cell in self._cells))
        self.size = self._ends[-1]
        self._half_bits = ((self.size - 1).bit_length() + 1) // 2
        self.id = digest([plan.seed, [plan.job.cells[cell].suite for cell in self._cells], self._ends])
        """Positions mean the same in two cycles that agree on this."""

    def at(self, position: int) -> tuple[int, str]:
        """The cell and the task at a position of the endless order."""
        epoch, index = divmod(position, self.size)
        while (index := self._shuffle(epoch, index)) >= self.size:
            pass
        part = bisect_right(self._ends, index)
        cell = self._cells[part]
        return cell, self._plan.selections[cell].task_ids[index - (self._ends[part - 1] if part else 0)]

    def _shuffle(self, epoch: int, index: int) -> int:
        """A Feistel network: a seeded permutation of the numbers below a power of four."""
        mask = (1 << self._half_bits) - 1
        left, right = index >> self._half_bits, index & mask
        for round_ in range(_ROUNDS):
            noise = blake2b(b"%d %d %d %d" % (self._plan.seed, epoch, round_, right), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) & mask)
        return left << self._half_bits | right


class Tasks:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._suites = [cell.suite for cell in plan.job.cells]

    def names(self, mix: Mix | None = None) -> Iterator[str]:
        """Task ids, as `suite/id` where there are several suites. Generated ones may be endless, so come last."""
        several, selections = len(set(self._suites)) > 1, self._plan.selections

        def of(cell: int) -> Iterator[str]:
            ids = (task_id for task_id in selections[cell].task_ids if not mix or mix.trains(cell, task_id))
            return (f"{self._suites[cell]}/{task_id}" if several else task_id for task_id in ids)

        generated = []
        for cell in mix.trained if mix else range(len(self._suites)):
            if selections[cell].suite.info.generated:
                generated.append(of(cell))
            else:
                yield from of(cell)
        yield from (name for names in zip_longest(*generated) for name in names if name is not None)

    def matches(self, name: object) -> list[tuple[int, str]]:
        """Each cell that has the task, with its id there."""
        if not isinstance(name, str):
            raise InputError(f"a task id is a string, such as {next(self.names())!r}, and not {name!r:.200}.")
        found = [
            (cell, task_id)
            for cell, suite in enumerate(self._suites)
            for task_id in dict.fromkeys([name, name.removeprefix(f"{suite}/")])
            if self._plan.selections[cell].has(task_id)
        ]
        if not found:
            raise InputError(f"the sweep has no task {name[:200]!r}. Its first is {next(self.names())!r}.")
        return found

    def find(self, name: str) -> tuple[int, str]:
        if len(found := self.matches(name)) > 1:
            cells = [self._plan.job.cells[cell] for cell, _ in found]
            places = " and ".join(f"arm {cell.arm} of {cell.suite}" for cell in cells[:2])
            raise InputError(f"task {name!r} is in {places}. Write it as SUITE/{name}, and give a suite one arm.")
        return found[0]

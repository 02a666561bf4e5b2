"""A resolved sweep. Trials are never listed: each is a cell, a task and a repeat."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from msgspec import structs

from rollmill.store.manifest import Manifest
from rollmill_envs.digest import digest
from rollmill_envs.protocol import BaseSuite
from rollmill_workers.job import Job


@dataclass(frozen=True, eq=False)
class Selection:
    """The tasks that a sweep takes from one loaded suite."""

    suite: BaseSuite
    task_ids: Sequence[str]
    """Lazy for a generated suite."""
    suite_hash: str
    """Of what the tasks share, apart from the conditions under which they are posed. A cell's id covers those."""
    _hashes: dict[str, str] = field(default_factory=dict)

    def task_hash(self, task_id: str) -> str:
        known = self._hashes.get(task_id)
        if known is None:
            known = digest([self.suite_hash, task_id, self.suite.task_identity(task_id)])
            if not self.suite.info.generated:
                self._hashes[task_id] = known
        return known


@dataclass(frozen=True)
class Plan:
    job: Job
    selections: tuple[Selection, ...]
    """One for each of `job.cells`, as are `manifest.cells`. Cells on the same suite and options share one."""
    repeats: int
    seed: int
    manifest: Manifest
    notices: tuple[str, ...] = ()
    """Choices made for the user, to be said before the run."""

    @property
    def size(self) -> int:
        return sum(len(selection.task_ids) for selection in self.selections) * self.repeats

    def renamed(self, arms: Sequence[str]) -> "Plan":
        """The same plan, with these names for its cells' arms."""
        cells = tuple(replace(cell, arm=arm) for cell, arm in zip(self.job.cells, arms, strict=True))
        records = [
            structs.replace(cell, arm=arm, stored_arm=arm) for cell, arm in zip(self.manifest.cells, arms, strict=True)
        ]
        return replace(self, job=replace(self.job, cells=cells), manifest=structs.replace(self.manifest, cells=records))


def trial_id(cell_id: str, task_hash: str, seed: int, repeat: int) -> str:
    return digest(f"{cell_id} {task_hash} {seed} {repeat}".encode())


def trial_seed(seed: int, suite: str, task_id: str, repeat: int) -> int:
    """Arms share it, which pairs their trials; a new grader leaves it alone, so that old trials still replay."""
    return int(digest(f"{seed} {repeat} {suite} {task_id}".encode())[:8], 16) >> 1

"""A resolved sweep. Trials are never listed: each is a cell, a task and a repeat."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from rollmill.store.identities import FirstHashes, task_hash
from rollmill.store.manifest import Manifest
from rollmill_envs.digest import digest
from rollmill_envs.protocol import BaseSuite
from rollmill_envs.secret_filter import hide
from rollmill_workers.job import Job

Labels = tuple[str | None, str | None, dict[str, str] | None]
"""A task's domain, group and metadata."""


@dataclass(frozen=True, eq=False)
class Selection:
    """The tasks that a sweep takes from one loaded suite."""

    suite: BaseSuite
    task_ids: Sequence[str]
    """Lazy for a generated suite."""
    suite_hash: str
    """Of what the tasks share, apart from the conditions under which they are posed. A cell's id covers those."""
    _identities: dict[str, Mapping[str, str]] = field(default_factory=dict)
    _hashes: dict[str, str] = field(default_factory=dict)
    _labels: dict[str, Labels] = field(default_factory=dict)

    def has(self, task_id: str) -> bool:
        return task_id in self._selected

    def sample(self, size: int) -> list[str]:
        """At most so many task ids, evenly spaced."""
        return [self.task_ids[at] for at in sorted({len(self.task_ids) * part // size for part in range(size)})]

    @cached_property
    def _selected(self) -> Container[str]:
        ids = self.task_ids
        return ids if self.suite.info.generated and not isinstance(ids, list | tuple) else frozenset(ids)

    @cached_property
    def suite_identity(self) -> Mapping[str, str]:
        """Unlike `suite_hash`, it leaves out the user's code and options."""
        return self.suite.identity()

    def identity(self, task_id: str) -> Mapping[str, str]:
        known = self._identities.get(task_id)
        if known is None:
            known = self.suite.task_identity(task_id)
            if not self.suite.info.generated:
                self._identities[task_id] = known
        return known

    def task_hash(self, task_id: str) -> str:
        known = self._hashes.get(task_id)
        if known is None:
            known = task_hash(self.suite_hash, task_id, self.identity(task_id))
            if not self.suite.info.generated:
                self._hashes[task_id] = known
        return known

    def labels(self, task_id: str) -> Labels:
        if task_id not in self._labels:
            task = self.suite.describe(task_id)
            metadata = task.metadata and {hide(key): hide(value) for key, value in task.metadata.items()}
            self._labels[task_id] = task.domain and hide(task.domain), task.group and hide(task.group), metadata
        return self._labels[task_id]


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
    agent_sources: tuple[str, ...] = ()
    """The files of the user's agents."""
    first_hashes: tuple[FirstHashes | None, ...] = ()
    """For each cell of a run that has accepted a change, what its trial ids rest on."""
    entries: tuple[int, ...] = ()
    """For each cell, its place in the sweep's `suites`."""

    @property
    def size(self) -> int:
        return sum(len(selection.task_ids) for selection in self.selections) * self.repeats

    @property
    def is_feed(self) -> bool:
        return self.manifest.kind == "feed"

    @property
    def stops_early(self) -> bool:
        return bool(self.manifest.sweep.get("stop_early"))

    def with_manifest(self, manifest: Manifest) -> "Plan":
        """The same plan, with cells that write their rows under the manifest's ids and stored names."""
        pairs = zip(self.job.cells, manifest.cells, strict=True)
        cells = tuple(replace(cell, id=record.id, arm=record.stored_arm) for cell, record in pairs)
        return replace(self, job=replace(self.job, cells=cells), manifest=manifest)


def trial_seed(seed: int, suite: str, task_id: str, repeat: int) -> int:
    """Arms share it, which pairs their trials; a new grader leaves it alone, so that old trials still replay."""
    return int(digest(f"{seed} {repeat} {suite} {task_id}".encode())[:8], 16) >> 1

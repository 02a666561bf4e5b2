"""`tasks.json`, the digests of each task's parts, and the trial ids that rest on them.

A trial keeps the id that it first had. So when a resume accepts a change, the digests from before it are kept too.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from rollmill.store.folder import Folder
from rollmill.store.manifest import CellRecord, Manifest
from rollmill_envs.digest import digest
from rollmill_envs.protocol import CONDITIONS

Identities = dict[str, Mapping[str, str]]
"""By task id, the digests of the task's parts."""
TaskFile = dict[str, Identities]
"""By a cell's `tasks_key`, which cells with the same tasks share; and by `first_key`, where those have changed."""


def suite_hash(identity: Mapping[str, str]) -> str:
    """Of what a suite's tasks share, apart from the conditions under which they are posed. A cell's id covers those."""
    return digest({name: part for name, part in identity.items() if name not in CONDITIONS})


def task_hash(suite_hash: str, task_id: str, identity: Mapping[str, str] | None) -> str:
    return digest([suite_hash, task_id, identity])


def trial_id(cell_id: str, task_hash: str, seed: int, repeat: int) -> str:
    return digest(f"{cell_id} {task_hash} {seed} {repeat}".encode())


def first_key(cell: CellRecord) -> str:
    return f"{cell.id} at first"


@dataclass(frozen=True)
class FirstHashes:
    """The task hashes on which one cell's trial ids rest."""

    suite_hash: str
    tasks: Identities

    def of(self, task_id: str, identity_now: Mapping[str, str]) -> str:
        return task_hash(self.suite_hash, task_id, self.tasks.get(task_id, identity_now))


def read_tasks(folder: Folder) -> TaskFile | None:
    try:
        return msgspec.json.decode(folder.read("tasks.json"), type=TaskFile)
    except (FileNotFoundError, ValueError):
        return None


def write_tasks(folder: Folder, tasks: TaskFile) -> None:
    folder.publish("tasks.json", msgspec.json.encode(tasks))


def stored_identities(manifest: Manifest, cell: CellRecord, tasks: TaskFile) -> Identities:
    """A cell's tasks as they were when it last ran."""
    if cell.tasks_key or cell.id in tasks:
        return tasks.get(cell.tasks_key or cell.id, {})
    # Format 1 does not say whose tasks a cell shares: they are those of the cell that is most like it.
    kin = [
        c for c in manifest.cells if c.id in tasks and (c.suite, c.suite_identity) == (cell.suite, cell.suite_identity)
    ]
    closest = max(kin, key=lambda other: len(other.factors.items() & cell.factors.items()), default=None)
    return tasks[closest.id] if closest else {}


def first_hashes(manifest: Manifest, cell: CellRecord, tasks: TaskFile) -> FirstHashes:
    identities = stored_identities(manifest, cell, tasks) | tasks.get(first_key(cell), {})
    return FirstHashes(cell.first_suite_hash or suite_hash(cell.suite_identity), identities)

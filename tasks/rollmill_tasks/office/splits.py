"""Task ids. An id names its family and seeds its story, so a task is made from the id alone."""

from collections.abc import Sequence
from typing import Any

from rollmill_envs.task import LazyIds
from rollmill_tasks.office.families import FAMILIES, Family

TEST_TASKS = 300
_TRAIN_ROUNDS = 10**12


def family_of(task_id: str) -> Family:
    return FAMILIES[task_id.rpartition(".")[0]]


class TaskIds(LazyIds):
    """Ids such as `sales.close_deal.test-3`, worked out on demand. The families take turns."""

    def __init__(self, families: Sequence[Family], label: str, count: int) -> None:
        super().__init__(count)
        self._names, self._label = [family.name for family in families], label

    def _at(self, position: int) -> str:
        number, turn = divmod(position, len(self._names))
        return f"{self._names[turn]}.{self._label}-{number}"

    def _find(self, task_id: Any) -> int:
        name, _, number = str(task_id).partition(f".{self._label}-")
        if name in self._names and number.isdecimal():
            position = int(number) * len(self._names) + self._names.index(name)
            if self._at(position) == task_id:
                return position
        raise ValueError(f"{task_id!r} is not a task of this split.")


def select_ids(split: str, seed: int, domains: Sequence[str], limit: int | None) -> Sequence[str]:
    if split == "test":
        ids = TaskIds(list(FAMILIES.values()), "test", TEST_TASKS)
        return [task_id for task_id in ids if family_of(task_id).domain in domains][:limit]
    families = [family for family in FAMILIES.values() if family.domain in domains and not family.test_only]
    unbounded = len(families) * _TRAIN_ROUNDS
    return TaskIds(families, f"train{seed}", min(limit or unbounded, unbounded))

"""Task ids. An id names its family and seeds its story, so a task is made from the id alone."""

from collections.abc import Sequence
from typing import Any, overload

from rollmill_tasks.office.families import FAMILIES, Family

TEST_TASKS = 300
_TRAIN_ROUNDS = 10**12


def family_of(task_id: str) -> Family:
    return FAMILIES[task_id.rpartition(".")[0]]


class TaskIds(Sequence[str]):
    """Ids such as `sales.close_deal.test-3`, worked out on demand. The families take turns."""

    def __init__(self, families: Sequence[Family], label: str, count: int) -> None:
        self._names = [family.name for family in families]
        self._label = label
        self._positions = range(count)

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return [self[position] for position in self._positions[index]]
        number, turn = divmod(self._positions[index], len(self._names))
        return f"{self._names[turn]}.{self._label}-{number}"

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        name, _, number = str(value).partition(f".{self._label}-")
        if name in self._names and number.isdecimal():
            position = int(number) * len(self._names) + self._names.index(name)
            if position in self._positions[start:stop] and self[position] == value:
                return position
        raise ValueError(f"{value!r} is not a task of this split.")

    def __contains__(self, value: object) -> bool:
        try:
            self.index(value)
        except ValueError:
            return False
        return True


def select_ids(split: str, seed: int, domains: Sequence[str], limit: int | None) -> Sequence[str]:
    if split == "test":
        ids = TaskIds(list(FAMILIES.values()), "test", TEST_TASKS)
        return [task_id for task_id in ids if family_of(task_id).domain in domains][:limit]
    families = [family for family in FAMILIES.values() if family.domain in domains and not family.test_only]
    unbounded = len(families) * _TRAIN_ROUNDS
    return TaskIds(families, f"train{seed}", min(limit or unbounded, unbounded))

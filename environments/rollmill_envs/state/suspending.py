"""Awaiting a suite's code without holding copies of its tables' indexes while it waits."""

from collections.abc import Awaitable, Generator
from typing import Any

from rollmill_envs.state.snapshot import Snapshot


class Suspending:
    """Very many trials may be waiting, and only the one that runs needs its tables filled. See `Table.fill`."""

    __slots__ = ("_db", "_steps")

    def __init__(self, work: Awaitable[Any], db: Snapshot) -> None:
        self._db = db
        self._steps: Any = work if hasattr(work, "send") else work.__await__()

    def __await__(self) -> Generator[Any, Any, Any]:
        return self  # type: ignore[return-value]

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: Any) -> Any:
        return self._step(self._steps.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self._steps.throw, *error)

    def close(self) -> None:
        self._steps.close()

    def _step(self, advance: Any, *arguments: Any) -> Any:
        for table in self._db.tables_in_use():
            table.fill()
        awaited = advance(*arguments)
        for table in self._db.tables_in_use():
            table.unfill()
        return awaited

"""The coordinator's line to one worker, and the worker that runs in the coordinator's own process."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol

from rollmill.progress import Progress
from rollmill.threads import abandonable
from rollmill_workers.job import Job
from rollmill_workers.messages import JournalEntry


class WorkerLost(Exception):
    """The worker died, hung or went out of reach."""

    def __init__(self, reason: str, how: Literal["died", "hung", "out_of_memory", "node_lost"] = "died") -> None:
        super().__init__(reason)
        self.how = how


class Link(Protocol):
    async def start(self) -> None: ...

    async def exchange(self, orders: bytes) -> bytes: ...

    def wake(self) -> None:
        """Make the exchange under way return."""

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run a function on the worker, beside its event loop. This works until `close`, also after a stop."""

    async def close(self) -> None: ...

    async def suspects(self) -> set[str]:
        """The trials that were inside environment code when the worker was lost."""

    def recent(self) -> Iterable[JournalEntry]:
        """The last entries that the lost worker wrote ahead, which it may not have handed in."""


class Fleet(Protocol):
    """Where workers come from."""

    shared: bool
    """Other sweeps may be running on it."""
    workers: int
    processes: int
    """How many one-trial workers fit at once."""

    def link(self, worker_id: str, job: Job) -> Link: ...

    async def refresh(self, progress: Progress, cores: int) -> None:
        """Look for nodes that joined or left, and say how many cores the run could keep busy."""


class LocalLink:
    def __init__(self, job: Job, scratch: Path | None) -> None:
        from rollmill_workers.host.worker import Worker

        self._worker = Worker(job, scratch)
        self.exchange, self.wake, self.close = self._worker.exchange, self._worker.wake, self._worker.close

    async def start(self) -> None:
        pass

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await abandonable(partial(function, *arguments))

    async def suspects(self) -> set[str]:
        return set()

    def recent(self) -> Iterable[JournalEntry]:
        return ()


class LocalFleet:
    shared = False
    workers = 1
    processes = 0

    def __init__(self, scratch: Path | None = None) -> None:
        self._scratch = scratch

    def link(self, worker_id: str, job: Job) -> Link:
        return LocalLink(job, self._scratch)

    async def refresh(self, progress: Progress, cores: int) -> None:
        pass

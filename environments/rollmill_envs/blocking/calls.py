"""Awaiting synchronous code from a trial."""

import asyncio
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from rollmill_envs.blocking.job import Job, Work
from rollmill_envs.blocking.pool import pool
from rollmill_envs.blocking.scope import Scope
from rollmill_envs.blocking.suite_thread import suite_thread
from rollmill_envs.errors import InfrastructureError
from rollmill_envs.protocol import Activity, TrialContext

_QUICK_S = 0.002
_ENOUGH_JOBS = 16
_TURNS_TO_A_CALL = 3
"""Of the event loop, from a reply's last bytes to the call that it asks for."""


class _Batches:
    """One event loop's jobs, on their way out and back. Waking a thread costs as much as several quick calls."""

    def __init__(self) -> None:
        self._outgoing: list[_AwaitedJob] = []
        self._ended: deque[asyncio.Future[None]] = deque()
        self._collecting = False
        self._last: tuple[asyncio.Future[None], threading.Lock] | None = None
        """The last job of the batch that the loop is waiting for, and what ends that wait."""

    def send(self, job: "_AwaitedJob") -> None:
        if not self._outgoing:
            job.future.get_loop().call_soon(self._gather, 0, 0)
        self._outgoing.append(job)

    def _gather(self, seen: int, quiet_turns: int) -> None:
        """Wait, without ever idling, for the calls of replies that have already arrived."""
        count = len(self._outgoing)
        quiet_turns = quiet_turns + 1 if count == seen else 0
        if count < _ENOUGH_JOBS and quiet_turns < _TURNS_TO_A_CALL:
            self._outgoing[0].future.get_loop().call_soon(self._gather, count, quiet_turns)
        else:
            self._flush()

    def _flush(self) -> None:
        jobs, self._outgoing = self._outgoing, []
        if not suite_thread.is_idle():
            suite_thread.submit(jobs)
            return
        # Quick calls cost less if the loop waits for them than if both threads keep trading the interpreter's lock.
        done = threading.Lock()
        done.acquire()
        self._last, self._collecting = (jobs[-1].future, done), True
        try:
            suite_thread.submit(jobs)
            done.acquire(timeout=_QUICK_S)
        finally:
            self._last = None
            self._collect()

    def send_back(self, future: asyncio.Future[None]) -> None:
        self._ended.append(future)
        if (last := self._last) and last[0] is future:
            last[1].release()
        if not self._collecting:
            self._collecting = True
            with suppress(RuntimeError):  # The loop has closed.
                future.get_loop().call_soon_threadsafe(self._collect)

    def _collect(self) -> None:
        self._collecting = False
        while self._ended:
            if not (future := self._ended.popleft()).done():
                future.set_result(None)


_batches: WeakKeyDictionary[asyncio.AbstractEventLoop, _Batches] = WeakKeyDictionary()


def _new_batches(loop: asyncio.AbstractEventLoop) -> _Batches:
    for ref in _batches.keyrefs():
        if (other := ref()) and other.is_closed():  # Jobs that it left behind refer to it, so the weak key never dies.
            _batches.pop(other, None)
    return _batches.setdefault(loop, _Batches())


class _AwaitedJob(Job):
    __slots__ = ("batches", "future")

    def __init__(self, name: str, work: Work, trial: TrialContext) -> None:
        Job.__init__(self, name, work, trial.block_timeout, trial.activity)
        loop = asyncio.get_running_loop()
        self.future: asyncio.Future[None] = loop.create_future()
        self.batches = _batches.get(loop) or _new_batches(loop)

    def wanted(self) -> bool:
        return not self.future.done() and Job.wanted(self)  # A cancelled task leaves only at its next step.

    def notify(self) -> None:
        self.batches.send_back(self.future)


async def run_blocking(name: str, work: Work, scope: Scope, trial: TrialContext, parallel: bool = False) -> Any:
    """Run `work` on the suite thread, or on the pool if `parallel`. Messages call it `name`."""
    job = _AwaitedJob(name, partial(scope.context().run, work), trial)
    try:
        if parallel or suite_thread.is_current():  # The suite thread cannot wait for itself.
            pool.submit(job)
        else:
            job.batches.send(job)
        await job.future
    finally:
        job.leave()
    if job.error is None:
        return job.value
    if isinstance(job.error, StopIteration):  # From a bare next(). A coroutine cannot carry it.
        raise LookupError("nothing matches") from job.error
    if isinstance(job.error, Exception):
        raise job.error
    raise escaped(name, job.error) from job.error


def escaped(name: str, error: BaseException) -> InfrastructureError:
    """The trial's error for an exception that would otherwise end the process."""
    return InfrastructureError(f"{name} raised {error!r}.")


@contextmanager
def queueing(activity: Activity) -> Iterator[None]:
    activity.pause()
    try:
        yield
    finally:
        activity.resume()

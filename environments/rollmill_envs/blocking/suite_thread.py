"""The thread that imports users' files and then runs their synchronous functions, one call at a time."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar, cast

from rollmill_envs.blocking.delays import Delays
from rollmill_envs.blocking.job import Job, Work
from rollmill_envs.protocol import Activity

T = TypeVar("T")


class _BlockingJob(Job):
    __slots__ = ("ended",)

    def __init__(self, work: Work) -> None:
        super().__init__("Loading", work, math.inf, Activity())
        self.ended = threading.Event()

    def notify(self) -> None:
        self.ended.set()


class SuiteThread:
    """While it is stuck in native code a substitute runs the queue, and hands it back if the first thread returns."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._sleeping: set[int] = set()
        """The pipe that wakes each waiting thread."""
        self._queue: deque[Job] = deque()
        self._threads: list[int | None] = []
        """Oldest first."""
        self._stuck: set[int] = set()
        self._on_duty: int | None = None
        self._busy: int | None = None
        self._delays = Delays()
        self._locals: dict[int, tuple[object, dict[str, Any]]] = {}

    def is_current(self) -> bool:
        return threading.get_ident() in self._threads

    def is_idle(self) -> bool:
        return not (self._busy or self._queue)

    @property
    def backlog(self) -> int:
        return len(self._queue)

    def submit(self, jobs: Iterable[Job]) -> None:
        with self._lock:
            self._queue.extend(jobs)
        self._wake()

    def run(self, work: Callable[[], T]) -> T:
        """Run `work` ahead of the queue and with no time limit, and wait for it. Ctrl-C interrupts it."""
        if self.is_current():
            return work()
        job = _BlockingJob(work)
        try:
            with self._lock:
                self._queue.appendleft(job)
            self._wake()
            job.ended.wait()
        finally:
            job.leave()
            job.interrupt()
        if job.error:
            raise job.error
        return cast(T, job.value)

    def keep_locals(self, values: Iterable[object]) -> None:
        """Note what this thread holds in the thread-locals among `values`. A substitute starts with the same."""
        for value in values:
            if issubclass(type(value), threading.local):  # `isinstance` would set off a lazy proxy.
                self._locals[id(value)] = value, vars(value)

    def note_running(self, job: Job, seconds: float) -> None:
        if not isinstance(job, _BlockingJob):
            self._delays.note(job.name, seconds, len(self._queue))

    def write_off(self, thread: int) -> None:
        with self._lock:
            self._stuck.add(thread)
            self._busy = None
            self._choose()

    def _wake(self) -> None:
        """Through a pipe, since a write lets go of the interpreter's lock. A thread that is woken by a `Condition`
        finds that lock taken, and must be woken a second time."""
        with self._lock:
            if self._on_duty is None:
                self._choose()
            sleeping = list(self._sleeping)
        for pipe in sleeping:
            with suppress(BlockingIOError):  # It has been told often enough.
                os.write(pipe, b"!")

    def _choose(self) -> None:
        if len(self._stuck) == len(self._threads):
            # A daemon, like the threads that it starts: a call that never returns must not keep the process alive.
            thread = threading.Thread(target=self._serve, args=os.pipe(), name="rollmill-suite", daemon=True)
            thread.start()
            self._threads.append(thread.ident)
        self._on_duty = next(thread for thread in self._threads if thread not in self._stuck)
        self._wake()

    def _serve(self, woken: int, wake: int) -> None:
        thread = threading.get_ident()
        os.set_blocking(wake, False)
        for local, held in list(self._locals.values()):
            vars(local).update(held)
        while True:
            self._next(thread, woken, wake).run(self)

    def _next(self, thread: int, woken: int, wake: int) -> Job:
        while True:
            with self._lock:
                self._sleeping.discard(wake)
                if self._busy == thread:
                    self._busy = None
                    if self._on_duty != thread:
                        self._wake()
                elif thread in self._stuck:
                    self._stuck.remove(thread)
                    self._choose()
                if self._queue and not self._busy and self._on_duty == thread:
                    self._busy = thread
                    self._delays.calls += 1
                    return self._queue.popleft()
                self._sleeping.add(wake)
            os.read(woken, 4096)


suite_thread = SuiteThread()

"""The threads of tools that are declared parallel."""

import os
import threading
from queue import Empty, SimpleQueue

from rollmill_envs.blocking.job import Job

MAX_THREADS = 2048
_IDLE_S = 10.0


class Pool:
    """Daemon threads. The standard library's pool would keep the process alive for a call that never returns."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._jobs: SimpleQueue[Job] = SimpleQueue()
        self._lock = threading.Lock()
        self._count = 0
        self._spare = 0
        """Idle threads less waiting jobs."""
        self._lost: set[int] = set()

    def submit(self, job: Job) -> None:
        with self._lock:
            self._spare -= 1
            self._jobs.put(job)
            self._grow()

    def note_running(self, job: Job, seconds: float) -> None:
        pass

    def write_off(self, thread: int) -> None:
        with self._lock:
            self._lost.add(thread)
            self._count -= 1
            self._grow()

    def _grow(self) -> None:
        if self._spare < 0 and self._count < MAX_THREADS:
            threading.Thread(target=self._serve, name="rollmill-tool", daemon=True).start()
            self._count += 1
            self._spare += 1

    def _serve(self) -> None:
        thread = threading.get_ident()
        while True:
            try:
                self._jobs.get(timeout=_IDLE_S).run(self)
            except Empty:
                with self._lock:
                    if self._spare > 0:
                        self._spare -= 1
                        self._count -= 1
                        return
                continue
            with self._lock:
                if thread in self._lost:
                    self._lost.remove(thread)
                    return
                self._spare += 1


pool = Pool()

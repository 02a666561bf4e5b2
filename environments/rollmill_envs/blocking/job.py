"""One call on another thread: its states, its time limit and its interruption."""

import ctypes
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

from rollmill_envs.blocking.watchdog import watchdog
from rollmill_envs.errors import BlockTimeout
from rollmill_envs.protocol import Activity

Work = Callable[[], Any]

_REPEAT_S = 1.0
_QUEUED, _RUNNING, _ENDED, _LEFT = range(4)


class _Interrupted(BaseException):
    """Raised inside an overdue call. `except Exception` in the user's code does not stop it."""


class Host(Protocol):
    """The threads that run a job. Both methods are called under the watchdog's lock."""

    def note_running(self, job: "Job", seconds: float) -> None: ...

    def write_off(self, thread: int) -> None:
        """Go on without a thread that ignores interruptions, and may never come back."""


class Job(ABC):
    """Its activity is paused from `__init__` to `leave`, except while the work runs."""

    __slots__ = (
        "_activity", "_host", "_interrupt_at_s", "_ran_s", "_state", "_thread", "_work", "_write_off_at_s",
        "error", "name", "value",
    )  # fmt: skip

    def __init__(self, name: str, work: Work, timeout: float, activity: Activity) -> None:
        self.name, self._work, self._interrupt_at_s, self._activity = name, work, timeout, activity
        self._state = _QUEUED
        self._ran_s: float | None = None
        self._write_off_at_s: float | None = None
        """Set by the first interruption."""
        self.value: Any = None
        self.error: BaseException | None = None
        activity.pause()

    @abstractmethod
    def notify(self) -> None:
        """Tell the caller that `value` or `error` is there. Called once, from any thread."""

    def wanted(self) -> bool:
        return self._state == _QUEUED

    def leave(self) -> None:
        """The caller goes on, with or without the outcome. Work that has not begun never will."""
        with watchdog.lock:
            if self._state != _RUNNING:
                self._activity.resume()
            self._state = _LEFT

    def interrupt(self) -> None:
        """End the time limit now."""
        with watchdog.lock:
            self._interrupt_at_s = 0.0

    def run(self, host: Host) -> None:
        self._host, self._thread = host, threading.get_ident()
        try:
            try:
                with watchdog.lock:
                    if not self.wanted():
                        return
                    self._state = _RUNNING
                    self._activity.resume()
                    watchdog.watch(self._thread, self._tick)
                value = self._work()
            except BaseException as error:
                self._returned(None, error)
            else:
                self._returned(value, None)
        except _Interrupted:  # It struck just as the work returned.
            self._returned(None, None)

    def _returned(self, value: Any, error: BaseException | None) -> None:
        with watchdog.lock:
            watchdog.forget(self._thread)
            if self._write_off_at_s is not None:
                _raise_in(self._thread, None)
            self._end(value, error)

    def _end(self, value: Any, error: BaseException | None) -> None:
        if self._state == _RUNNING:
            self._state, self.value, self.error = _ENDED, value, error
            self._activity.pause()
            self.notify()

    def _tick(self, seconds: float) -> None:
        self._host.note_running(self, seconds)
        # Part of the first tick passed before the work began.
        self._ran_s = ran_s = 0.0 if self._ran_s is None else self._ran_s + seconds
        if ran_s > self._interrupt_at_s:
            if self._write_off_at_s is None:
                limit = self._interrupt_at_s
                self._write_off_at_s = ran_s + max(limit, _REPEAT_S)
                message = f"{self.name} blocked for more than {limit:g} s (run.block_timeout)."
                self._end(None, BlockTimeout(message))
            self._interrupt_at_s = ran_s + _REPEAT_S
            _raise_in(self._thread, _Interrupted)
        if self._write_off_at_s is not None and ran_s > self._write_off_at_s:
            watchdog.forget(self._thread)
            self._host.write_off(self._thread)


def _raise_in(thread: int, error: type[BaseException] | None) -> None:
    """Raise `error` at the thread's next Python instruction. None withdraws one that has not been raised yet."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), error and ctypes.py_object(error))

"""Synchronous user code, run so that it does not stall the event loop.

A hop to a thread costs more than a whole quick tool call. So a function starts on threads, moves onto the loop after a
run of quick calls, and moves back after slow ones. A watchdog interrupts any call that outlasts its limit.
"""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from typing import Any

from rollmill_envs.errors import InfrastructureError
from rollmill_envs.signatures import innermost, name_of

QUICK_S = 0.002
"""What a call may take. Any more is a debt, which quicker calls pay off."""
QUICK_RUN = 16
_CREDIT_S = 0.1
"""The debt that is allowed on the loop: on a busy machine even a quick call is descheduled now and then."""
_MOST_DEBT_S = 20.0
MAX_THREADS = 2048
_IDLE_S = 10.0
_TICK_S = 0.1
_REPEAT_S = 1.0

Work = Callable[[], Any]


class _Interrupted(BaseException):
    """Raised inside an overdue call. `except Exception` in the user's code does not stop it."""


class _Watchdog:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.calls: dict[int, tuple[float, Work | None]] = {}
        """By thread: the deadline, and what to do once it has passed."""
        self.interrupted: set[int] = set()
        self.thread: threading.Thread | None = None

    def watch(self, work: Work, deadline: float, on_overdue: Work | None) -> Any:
        if self.thread is None:
            self.thread = threading.Thread(target=self._patrol, name="rollmill-watchdog", daemon=True)
            self.thread.start()
        thread = threading.get_ident()
        try:
            self.calls[thread] = (deadline, on_overdue)
            return work()
        finally:
            if self.release(thread):
                raise _Interrupted  # The code caught it and went on.

    def release(self, thread: int) -> bool:
        """Stop watching a thread, and say whether it was interrupted."""
        with self.lock:
            self.calls.pop(thread, None)
            if thread not in self.interrupted:
                return False
            _raise_in(thread, None)
            self.interrupted.remove(thread)
            return True

    def _patrol(self) -> None:
        while True:
            sleep(_TICK_S)
            with self.lock:
                now = monotonic()
                for thread, (deadline, on_overdue) in self.calls.copy().items():
                    if deadline < now:
                        self.calls[thread] = (now + _REPEAT_S, None)
                        self.interrupted.add(thread)
                        _raise_in(thread, _Interrupted)
                        if on_overdue:
                            on_overdue()


def _raise_in(thread: int, error: type[BaseException] | None) -> None:
    """Raise `error` at the thread's next Python instruction. None withdraws one that has not been raised yet."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), error and ctypes.py_object(error))


class _Threads:
    """A pool of daemon threads. The standard library's would keep the process alive for a call that never returns."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Work] = SimpleQueue()
        self._lock = threading.Lock()
        self._count = 0
        self._spare = 0
        """Idle threads less waiting jobs."""
        self._lost: set[int] = set()

    def submit(self, job: Work) -> None:
        with self._lock:
            self._spare -= 1
            self._jobs.put(job)
            self._grow()

    def write_off(self, thread: int) -> None:
        """Free the place of a thread that may never come back."""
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
                self._jobs.get(timeout=_IDLE_S)()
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


_watchdog = _Watchdog()
_threads = _Threads()


class Pacer:
    """Decides where the calls of one function run."""

    __slots__ = ("_debt_s", "_is_async", "_name")

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = name_of(function)
        self._is_async = inspect.iscoroutinefunction(function)
        self._debt_s = _CREDIT_S + QUICK_RUN * QUICK_S

    def start(self, work: Work, timeout: float) -> Any:
        """Return the result of `work`, or an awaitable for it, whose result may be awaitable in turn."""
        if self._is_async:
            return work()
        loop = asyncio.get_running_loop()
        if self._debt_s > _CREDIT_S:
            future = loop.create_future()
            _threads.submit(partial(copy_context().run, self._run_for, future, work, timeout))
            return future
        # The function must behave as it did on a thread, where it could call asyncio.run.
        asyncio._set_running_loop(None)
        try:
            return self._run(work, timeout, None)
        finally:
            asyncio._set_running_loop(loop)

    def _run(self, work: Work, timeout: float, on_overdue: Work | None) -> Any:
        started = monotonic()
        try:
            return _watchdog.watch(work, started + timeout, on_overdue)
        except _Interrupted:
            _watchdog.release(threading.get_ident())  # In case it struck during the first release.
            raise self._overdue(timeout) from None
        except StopIteration as error:
            # From a bare next(). Neither futures nor coroutines can carry it.
            raise LookupError("nothing matches") from error
        finally:
            self._debt_s = min(max(self._debt_s + monotonic() - started - QUICK_S, 0.0), _MOST_DEBT_S)

    def _run_for(self, future: asyncio.Future[Any], work: Work, timeout: float) -> None:
        if future.cancelled():
            return
        thread = threading.get_ident()

        def give_up() -> None:
            self._debt_s = _MOST_DEBT_S
            _threads.write_off(thread)
            _deliver(future, future.set_exception, self._overdue(timeout))

        try:
            _deliver(future, future.set_result, self._run(work, timeout, give_up))
        except Exception as error:
            _deliver(future, future.set_exception, error)
        except BaseException as error:
            _deliver(future, future.set_exception, escaped(self._name, error))

    def _overdue(self, timeout: float) -> InfrastructureError:
        return InfrastructureError(f"{self._name} blocked for more than {timeout:g} s.")

    async def call(self, work: Work, timeout: float) -> Any:
        try:
            result = self.start(work, timeout)
            while hasattr(result, "__await__"):
                result = await result
        except SystemExit as error:
            raise escaped(self._name, error) from error
        return result


def escaped(name: str, error: BaseException) -> InfrastructureError:
    """The trial's error for an exception that would otherwise end the process."""
    return InfrastructureError(f"{name} raised {error!r}.")


def _deliver(future: asyncio.Future[Any], setter: Callable[[Any], None], value: Any) -> None:
    with suppress(RuntimeError):  # The loop has closed.
        future.get_loop().call_soon_threadsafe(lambda: None if future.done() else setter(value))


_pacers: dict[Any, Pacer] = {}


def pacer_for(function: Callable[..., Any]) -> Pacer:
    """One pacer for all closures over the same code, so that generated tasks share what was learned."""
    inner = innermost(function)
    key = (getattr(inner, "__code__", type(inner)), inspect.iscoroutinefunction(function))
    return _pacers.get(key) or _pacers.setdefault(key, Pacer(function))

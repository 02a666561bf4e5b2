"""Work that may never return: a call into Ray once its head is gone, a tool's thread, or an agent that never stops."""

import asyncio
import ctypes
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import TypeVar

T = TypeVar("T")
_CLEAN_UP_S = 5.0


class AbandonableExecutor(ThreadPoolExecutor):
    """A loop's default executor that lets the loop close while a tool's `asyncio.to_thread` still blocks."""

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait=False, cancel_futures=cancel_futures)


@contextmanager
def closing_loop(loop: asyncio.AbstractEventLoop) -> Iterator[asyncio.AbstractEventLoop]:
    """Like `asyncio.Runner`, which waits for ever for a task that catches its cancellation and goes on."""
    with closing(loop):
        try:
            yield loop
        finally:
            if tasks := asyncio.all_tasks(loop):
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(tasks, timeout=_CLEAN_UP_S))
            loop.run_until_complete(loop.shutdown_asyncgens())
            loop.run_until_complete(loop.shutdown_default_executor())
            if left := asyncio.all_tasks(loop):
                # Never freed, even at exit: that raises GeneratorExit in them, which they would catch too, and spin.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(left))


async def abandonable(call: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but neither the loop nor the process waits for the thread at its end."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)

"""Threads that may never return: a call into Ray once its head is gone, or one that a tool started."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class AbandonableExecutor(ThreadPoolExecutor):
    """A loop's default executor that lets the loop close while a tool's `asyncio.to_thread` still blocks."""

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait=False, cancel_futures=cancel_futures)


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

"""An event loop on a thread of its own, so that trials go on while the trainer's thread computes."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

import uvloop

from rollmill.threads import closing_loop

T = TypeVar("T")
R = TypeVar("R")


class LoopThread(Generic[T]):
    """Holds an async context open on that loop."""

    def __init__(self, context: AbstractAsyncContextManager[T]) -> None:
        self.opened: Future[T] = Future()
        self.closed: Future[None] = Future()
        for future in (self.opened, self.closed):
            future.set_running_or_notify_cancel()  # A waiter that gives up must not cancel them.
        self._loop = uvloop.new_event_loop()
        self._closing = asyncio.Event()
        threading.Thread(target=self._run, args=(context,), name="rollmill-feed", daemon=True).start()

    def submit(self, work: Coroutine[Any, Any, R]) -> Future[R]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def call(self, function: Callable[[], R]) -> R:
        """Run a quick function on the loop. Unlike an `await`, this cannot be cancelled between effect and result."""

        async def work() -> R:
            return function()

        return self.submit(work()).result()

    def close(self) -> Future[None]:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._closing.set)
        return self.closed

    def _run(self, context: AbstractAsyncContextManager[T]) -> None:
        async def hold() -> None:
            async with context as value:
                self.opened.set_result(value)
                await self._closing.wait()

        try:
            with closing_loop(self._loop):
                self._loop.run_until_complete(hold())
        except BaseException as error:
            (self.closed if self.opened.done() else self.opened).set_exception(error)
        if not self.closed.done():
            self.closed.set_result(None)

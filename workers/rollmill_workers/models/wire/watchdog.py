"""One timer for all the timeouts of a process."""

import asyncio
from typing import Protocol

TICK_S = 0.1


class Watched(Protocol):
    deadline: float
    """On the watchdog's clock. Moving it is all that a call pays for a timeout."""

    def expire(self) -> None: ...


class Watchdog:
    """Sweeps deadlines on a clock that stands still while the event loop does, so our stalls never blame a server."""

    def __init__(self) -> None:
        self.now = 0.0
        self.watched: set[Watched] = set()
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, item: Watched) -> None:
        self.watched.add(item)
        if self._timer is None:
            self._schedule()

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _schedule(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(TICK_S, self._sweep, loop.time())

    def _sweep(self, scheduled_at: float) -> None:
        self._timer = None
        # A deadline may have been set a whole tick after `now` was, so it is judged by the tick before.
        before = self.now
        self.now += min(asyncio.get_running_loop().time() - scheduled_at, 2 * TICK_S)
        for item in [item for item in self.watched if item.deadline <= before]:
            item.expire()
        if self.watched:
            self._schedule()

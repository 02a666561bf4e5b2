"""Spreading calls out evenly, with asyncio-throttle."""

import asyncio
from functools import cache
from weakref import WeakKeyDictionary

from asyncio_throttle import Throttler

_SHORTEST_PERIOD_S = 0.1
"""Timers are too coarse for less, so faster calls go in batches."""


class Pace:
    def __init__(self, rpm: float) -> None:
        batch = max(1, int(rpm / 60 * _SHORTEST_PERIOD_S))
        period_s = 60 * batch / rpm
        self._throttler = Throttler(batch, period_s, retry_interval=period_s / 50)
        self._lines: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()

    async def wait(self) -> None:
        # A throttler polls and keeps no order, so only the first in line waits at it.
        async with self._lines.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            await self._throttler.acquire()


@cache
def pace_of(name: str, rpm: float) -> Pace:
    """The one that this whole process shares."""
    return Pace(rpm)

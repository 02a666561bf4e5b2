"""A worker's one pool of connections.

aiohttp only dials (DNS, TLS, proxies). Its session builds a request, a response and a writer task for each call, which
costs more than the rest of the call and holds the request's body. Its parser runs Python code for each event.
"""

import asyncio
import errno
import math
import os
import resource
import time
from collections import defaultdict, deque
from collections.abc import Awaitable
from contextlib import closing, suppress
from copy import copy
from itertools import chain
from typing import cast

from aiohttp import ClientTimeout, TCPConnector

from rollmill_workers.models.wire.reader import Reader
from rollmill_workers.models.wire.route import Route
from rollmill_workers.models.wire.watchdog import Watchdog

KEEP_ALIVE_S = 15.0
MAX_DIALS = 64
"""At once, to one origin. A crowd of calls then reuses connections, instead of flooding the server with new ones."""
_MANY = 1000
_WANTED_DESCRIPTORS = 1 << 18
_NO_TIMEOUT = ClientTimeout()

_JOINED_BYTES = 256 << 10


class Link:
    """One connection. It is dialling, carrying one call, or idle."""

    __slots__ = ("_dialling", "_expired", "_pool", "deadline", "origin", "reader", "waited_s")

    def __init__(self, pool: "Connections", origin: str) -> None:
        self._pool = pool
        self.origin = origin
        self.deadline = math.inf
        self._expired = -math.inf
        """The latest deadline that has passed."""
        self.waited_s = 0.0
        """How long the present call waited for room in the pool."""
        self.reader: Reader | None = None
        self._dialling: asyncio.Timeout | None = None

    async def dial(self, route: Route, seconds: float) -> Reader:
        self.hang_up()
        self.deadline = self._pool.watchdog.now + seconds
        try:
            async with asyncio.timeout(None) as self._dialling:
                connection = await self._pool.connector.connect(route.dial, [], _NO_TIMEOUT)
        except OSError as error:
            self._pool.dial_failed(self, error)
            raise
        finally:
            self._dialling = None
            self._pool.dialled(self)
        with closing(connection):
            if connection.protocol is None or (transport := connection.transport) is None or transport.is_closing():
                raise ConnectionError("the server hung up")
            early = connection.protocol._tail  # a busy server may refuse before it is asked
            connection.protocol.connection_lost(None)  # so that aiohttp lets go of the transport, and leaves it open
        self.reader = Reader(transport)
        if early:
            self.reader.data_received(early)
        return self.reader

    def write(self, pieces: list[bytes]) -> None:
        assert self.reader
        if self.reader.error:
            return
        if sum(map(len, pieces)) < _JOINED_BYTES:
            self.reader.transport.write(b"".join(pieces))
        else:  # a copy of its images would stay for as long as the server takes to read them
            self.reader.transport.writelines(pieces)

    def more(self) -> Awaitable[None]:
        """Wait for more of the response. What had come by the deadline has been read by now, and may have moved it."""
        assert self.reader
        if self.reader.error:
            raise copy(self.reader.error)  # its traceback would keep the request alive
        if self.deadline <= self._expired:
            raise TimeoutError
        return self.reader.wait()

    def expire(self) -> None:
        self._expired = self.deadline
        if self._dialling is not None:
            self.deadline = math.inf
            self._dialling.reschedule(0)
        elif not self._pool.drop_if_idle(self) and self.reader:
            self.reader.wake()

    def hang_up(self) -> None:
        if self.reader:
            self.reader.hang_up()


class Connections:
    """Holds at most `limit` connections, idle ones included. Calls beyond that wait their turn, on no clock."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit or _spare_descriptors()
        self.watchdog = Watchdog()
        self._connector: TCPConnector | None = None
        self._idle: defaultdict[str, dict[Link, None]] = defaultdict(dict)
        self._new: defaultdict[str, set[Link]] = defaultdict(set)
        self._dialled_this_turn: set[str] = set()
        self._dial_queue: defaultdict[str, deque[asyncio.Future[bool]]] = defaultdict(deque)
        self._busy = 0
        self._waiters: deque[asyncio.Future[None]] = deque()

    @property
    def connector(self) -> TCPConnector:
        if self._connector is None:
            self._connector = TCPConnector(limit=0)
        return self._connector

    @property
    def crowded(self) -> bool:
        return bool(self._waiters)

    async def take(self, origin: str) -> Link:
        """Return an idle connection, or one that is yet to be dialled. Pass it to `give_back` whatever happens."""
        waited_s = 0.0
        if self._busy < self.limit:
            self._busy += 1
        else:
            # Not a coroutine of its own: a million calls may wait here, and each would hold its frame.
            started, waiter = time.monotonic(), asyncio.get_running_loop().create_future()
            self._waiters.append(waiter)
            try:
                await waiter
            except asyncio.CancelledError:
                if not waiter.cancelled():
                    self._pass_room_on()
                raise
            waited_s = time.monotonic() - started
        idle = self._idle[origin]
        if not (idle or self._may_dial(origin)):
            waited_s += await self._wait_to_dial(origin)
        if idle:
            link = idle.popitem()[0]
        else:
            full = len(self.watchdog.watched) >= self.limit
            if full and (spare := next(chain.from_iterable(self._idle.values()), None)):
                self.drop_if_idle(spare)
            link = Link(self, origin)
            self._new[origin].add(link)
            self._dialled_this_turn.add(origin)
            asyncio.get_running_loop().call_soon(self._end_turn, origin)
            self.watchdog.watch(link)
        link.waited_s = waited_s
        return link

    def give_back(self, link: Link) -> None:
        if link.reader and link.reader.reusable:
            link.deadline = self.watchdog.now + KEEP_ALIVE_S
            self._idle[link.origin][link] = None
            self._call_next(link.origin)
        else:
            self._drop(link)
            self.dialled(link)
        self._pass_room_on()

    def dialled(self, link: Link) -> None:
        if link in self._new[link.origin]:
            self._new[link.origin].remove(link)
            self._call_next(link.origin)

    def dial_failed(self, link: Link, error: OSError) -> None:
        if isinstance(error, TimeoutError):
            # Behind a silent host, each call would wait out the timeouts of all those before it.
            while self._dial_queue[link.origin]:
                self._call_next(link.origin, regardless=True)
        elif error.errno == errno.EADDRNOTAVAIL and len(self.watchdog.watched) > _MANY:
            # The machine has run out of ports, so calls must share the connections that there are.
            self.limit = min(self.limit, len(self.watchdog.watched) - MAX_DIALS)

    def drop_if_idle(self, link: Link) -> bool:
        idle = self._idle[link.origin]
        if link not in idle:
            return False
        del idle[link]
        self._drop(link)
        return True

    async def close(self) -> None:
        for link in cast("list[Link]", list(self.watchdog.watched)):
            if not self.drop_if_idle(link):
                link.hang_up()
        self.watchdog.stop()
        if self._connector is not None:
            await self._connector.close()
        await asyncio.sleep(0)  # Transports release their descriptors on the loop's next pass.

    def _may_dial(self, origin: str) -> bool:
        """One dial for each turn of the loop is quick on a worker with time to spare.

        A busy one gets no more throughput from more connections, only longer turns and larger batches.
        """
        return origin not in self._dialled_this_turn and len(self._new[origin]) < MAX_DIALS

    def _end_turn(self, origin: str) -> None:
        self._dialled_this_turn.discard(origin)
        self._call_next(origin)

    def _drop(self, link: Link) -> None:
        self.watchdog.watched.discard(link)
        link.hang_up()

    async def _wait_to_dial(self, origin: str) -> float:
        started, queue = time.monotonic(), self._dial_queue[origin]
        join = queue.append
        while not (self._idle[origin] or self._may_dial(origin)):
            join(waiter := asyncio.get_running_loop().create_future())
            try:
                if await waiter:
                    break
            except asyncio.CancelledError:
                if not waiter.cancelled():
                    self._call_next(origin)
                self._pass_room_on()
                raise
            join = queue.appendleft  # another call was quicker
        return time.monotonic() - started

    def _call_next(self, origin: str, *, regardless: bool = False) -> None:
        queue = self._dial_queue[origin]
        while queue:
            if not (waiter := queue.popleft()).done():
                waiter.set_result(regardless)
                return

    def _pass_room_on(self) -> None:
        while self._waiters and self._busy <= self.limit:
            waiter = self._waiters.popleft()
            if not waiter.done():
                waiter.set_result(None)
                return
        self._busy -= 1


def _spare_descriptors() -> int:
    """Raise the soft limit on descriptors, and return how many can go to connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    ceiling = _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _WANTED_DESCRIPTORS)
    if soft == resource.RLIM_INFINITY:
        soft = ceiling
    for wanted in (ceiling, 10_240):  # macOS may refuse more than the second, whatever its hard limit says.
        if soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                soft = wanted
    kept_for_others = min(soft // 4, 512)
    return max(1, soft - len(os.listdir("/dev/fd")) - kept_for_others)

"""A cap on live sessions that all of a machine's workers share."""

import asyncio
import fcntl
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from weakref import WeakKeyDictionary

from rollmill_envs.blocking.calls import queueing
from rollmill_envs.protocol import Activity

_POLL_S = 0.05


class Slots:
    """Each slot is a lock on a file, which the system frees if its holder dies."""

    def __init__(self, folder: Path, count: int) -> None:
        self._folder = folder
        self._count = count
        self._queues: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()

    @asynccontextmanager
    async def hold(self, activity: Activity, wanted: int = 1) -> AsyncIterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        with queueing(activity):
            # However many trials wait, only the first in line polls.
            async with self._queues.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
                while (held := self._take(wanted)) is None:
                    await asyncio.sleep(_POLL_S)
        with held:
            yield

    def _take(self, wanted: int) -> ExitStack | None:
        """All of them or none, so that two takers cannot block each other."""
        with ExitStack() as held:
            for index in range(self._count):
                file = held.enter_context((self._folder / str(index)).open("a"))
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    file.close()
                    continue
                if (wanted := wanted - 1) == 0:
                    return held.pop_all()
        return None

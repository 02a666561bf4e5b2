"""Making trials' copies without filling the disk, and large ones without holding up other trials."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from weakref import WeakKeyDictionary

from rollmill_envs.blocking.calls import queueing
from rollmill_envs.disk.snapshot import DiskSnapshot, folders_in_use
from rollmill_envs.disk.threads import on_disk
from rollmill_envs.protocol import Activity

_KEPT_FREE = 1 << 30
_LARGE = 1 << 20
_BETWEEN_TURNS = 8 << 20
"""An async tool makes small copies on the event loop, which gets a turn after so many bytes."""
_LOOK_S = 0.05
_WORKERS = os.cpu_count() or 1
"""So many may be counting on the same free space."""


def free_bytes() -> int:
    disk = os.statvfs(tempfile.gettempdir())
    free = disk.f_bavail * disk.f_frsize - min(_KEPT_FREE, disk.f_blocks * disk.f_frsize // 10)
    return min(free, (disk.f_favail - disk.f_files // 100) * 4096) if disk.f_files else free


class _Room:
    def __init__(self) -> None:
        self.claimed = self.since_turn = 0
        self.queues = asyncio.Lock(), asyncio.Lock()


_rooms: WeakKeyDictionary[asyncio.AbstractEventLoop, _Room] = WeakKeyDictionary()
_used_last: dict[tuple[object, str], bool] = {}
"""By a tool or a grader, and the name of a large database or folder."""


@asynccontextmanager
async def copying(
    user: object, dbs: Sequence[DiskSnapshot], activity: Activity, *, has_copies: bool
) -> AsyncIterator[None]:
    """Around a call of a tool or a grader. A large copy that it needed last time is made first, on a thread."""
    uncopied = [(db, name, size) for db in dbs for name, size in db.uncopied.items()]
    large = [(db, name) for db, name, size in uncopied if size > _LARGE]
    async with _room_for(sum(size for *_, size in uncopied), activity, has_copies=has_copies):
        for db, name in large:
            if _used_last.get((user, name)):
                await on_disk(partial(db.copy_now, name), activity)
        try:
            yield
        finally:
            for _, name in large:
                _used_last[user, name] = any(db.has_used(name) for db in dbs)


@asynccontextmanager
async def _room_for(size: int, activity: Activity, *, has_copies: bool) -> AsyncIterator[None]:
    """It waits only while others here will make room. A trial that `has_copies` never waits for theirs to go."""
    loop = asyncio.get_running_loop()
    room = _rooms.get(loop) or _rooms.setdefault(loop, _Room())
    if size:
        with queueing(activity):
            async with room.queues[has_copies]:
                room.since_turn += size
                if room.since_turn > _BETWEEN_TURNS:
                    room.since_turn = 0
                    await asyncio.sleep(0)
                while (room.claimed + size) * _WORKERS > free_bytes() and (
                    room.claimed or (folders_in_use and not has_copies)
                ):
                    await asyncio.sleep(_LOOK_S)
    room.claimed += size
    try:
        yield
    finally:
        room.claimed -= size

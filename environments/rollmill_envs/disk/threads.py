"""The threads that compare and remove trials' files, so that the event loop does not wait for a disk."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

from rollmill_envs.blocking.calls import queueing
from rollmill_envs.disk.snapshot import DiskSnapshot
from rollmill_envs.protocol import Activity

T = TypeVar("T")

_threads = ThreadPoolExecutor(4, "rollmill-disk")


async def on_disk(work: Callable[[], T], activity: Activity) -> T:
    """The work is done even if the caller is cancelled. Its time counts against no timeout."""
    with queueing(activity):
        return await asyncio.shield(asyncio.wrap_future(_threads.submit(work)))


async def discard(snapshots: list[DiskSnapshot], activity: Activity, *, in_use: bool) -> None:
    removals = ExitStack()
    for db in snapshots:
        removals.callback(db.remove, in_use=in_use)
    if any(db.is_on_disk for db in snapshots):
        await on_disk(removals.close, activity)
    else:
        removals.close()

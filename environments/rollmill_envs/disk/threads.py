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
    """Its time counts against no timeout."""
    with queueing(activity):
        return await to_the_end(asyncio.wrap_future(_threads.submit(work)))


async def to_the_end(work: asyncio.Future[T]) -> T:
    """Wait for it, and only then pass on a cancellation."""
    cancelled = None
    while not work.done():
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled from (None if work.cancelled() else work.exception())
    return work.result()


async def discard(snapshots: list[DiskSnapshot], activity: Activity, *, in_use: bool) -> None:
    removals = ExitStack()
    for db in snapshots:
        removals.callback(db.remove, in_use=in_use)
    if any(db.is_on_disk for db in snapshots):
        await on_disk(removals.close, activity)
    else:
        removals.close()

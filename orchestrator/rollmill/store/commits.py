"""From a segment of the journal to its shards. A worker encodes them, and only the driver makes them count.

A worker is told the segment's files, so its shard holds exactly what the coordinator recorded. It writes only under
`journal/staging/`, which nothing reads, so one that was given up can add no row.
"""

import asyncio
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, replace

from rollmill.store.folder import STAGING, Folder, open_folder
from rollmill.store.log import read_files
from rollmill.store.results import TABLES, Table, decode_results, shard_names
from rollmill.store.workers import Workers
from rollmill_workers.frames import payloads
from rollmill_workers.rows import ErrorRow, Row

_PATIENCE_S = 120.0
_HURRY_S = 0.5
_SENT_SEGMENTS = 2
"""At once, to workers that cannot read them. Each costs the driver several times its size in memory."""


@dataclass(frozen=True)
class _Shard:
    table: Table
    name: str
    data: bytes | None
    """None once it is staged."""


class Committer:
    def __init__(self, folder: Folder, workers: Workers, thread: Executor) -> None:
        self._folder, self._workers, self._thread = folder, workers, thread
        self._sending = asyncio.Semaphore(_SENT_SEGMENTS)
        self._deadlines: dict[int, asyncio.Timeout] = {}
        self._last: asyncio.Task[None] | None = None

    def commit(self, number: int, files: dict[str, int], *, by_worker: bool) -> asyncio.Task[None]:
        """Replace a segment's files, given with their sizes, by shards. Damage fails it: its rows count as scored."""
        self._last = asyncio.create_task(self._commit(number, files, by_worker, self._last))
        return self._last

    def commit_left(self, number: int, names: list[str], warn: Callable[[str], None]) -> asyncio.Future[None]:
        """The same for what is intact of an earlier process's segment. Call it before `commit`."""

        def publish() -> None:
            self._publish(number, names, _encode(number, read_files(self._folder, names, warn)))

        return asyncio.wrap_future(self._thread.submit(publish))

    def hurry(self) -> None:
        """Soon stop waiting for the worker that has the oldest segment. Its node may be cut off."""
        if self._deadlines and not (deadline := self._deadlines[min(self._deadlines)]).expired():
            deadline.reschedule(min(deadline.when() or 0, asyncio.get_running_loop().time() + _HURRY_S))

    async def _commit(
        self, number: int, files: dict[str, int], by_worker: bool, earlier: asyncio.Task[None] | None
    ) -> None:
        folder, staged = self._folder, f"{STAGING}/{uuid.uuid4().hex}"
        shards = await self._from_worker(number, files, staged) if by_worker else None

        def publish() -> None:
            if shards is not None and all(shard.data or _has_arrived(folder, shard, staged) for shard in shards):
                return self._publish(number, files, shards, staged)
            for table in TABLES if by_worker else ():
                folder.remove(f"{staged}-{table}")
            return self._publish(number, files, _encode_intact(number, _read(folder, files)))

        if earlier:
            await earlier  # the order of rows says which of a trial's errors is its latest
        await asyncio.wrap_future(self._thread.submit(publish))

    async def _from_worker(self, number: int, files: dict[str, int], staged: str) -> list[_Shard] | None:
        """None leaves it to the driver: whatever became of the worker, the journal still has the rows."""
        folder = self._folder
        try:
            async with asyncio.timeout(_PATIENCE_S) as self._deadlines[number], self._workers.one() as (call, reaches):
                if reaches:
                    return list(await call(_encode_in_place, folder.address, number, files, staged))
                async with self._sending:
                    contents = await asyncio.to_thread(list, _read(folder, files))
                    return list(await call(_encode_intact, number, contents))
        except Exception:
            return None
        finally:
            del self._deadlines[number]

    def _publish(self, number: int, names: Iterable[str], shards: list[_Shard], staged: str = "") -> None:
        folder = self._folder
        for shard in shards:
            if number in shard_names(folder, shard.table):
                continue  # after a crash in mid-commit, or from a process that has taken over the run
            if shard.data:
                folder.publish(shard.name, shard.data)
            else:
                folder.move({f"{staged}-{shard.table}": shard.name})
        for name in names:
            folder.remove(name)


def _has_arrived(folder: Folder, shard: _Shard, staged: str) -> bool:
    """A worker may write through a cache, and the journal's copy of these rows is about to go."""
    from rollmill.store.shards import matches_name

    with suppress(OSError):
        return matches_name(shard.name, folder.read(f"{staged}-{shard.table}"))
    return False


def _read(folder: Folder, files: dict[str, int]) -> Iterator[bytes]:
    for name, size in files.items():
        if len(data := folder.read(name)) != size:  # or a worker's view of it is out of date
            raise OSError(f"{name} is damaged: it has {len(data):,} of {size:,} bytes")
        yield data


def _encode_in_place(address: str, number: int, files: dict[str, int], staged: str) -> list[_Shard]:
    """On a worker."""
    folder = open_folder(address)
    shards = _encode_intact(number, _read(folder, files))
    for shard in shards:
        assert shard.data
        folder.append(f"{staged}-{shard.table}", shard.data)
    return [replace(shard, data=None) for shard in shards]


def _encode_intact(number: int, files: Iterable[bytes]) -> list[_Shard]:
    def refuse(size: int) -> None:
        raise OSError(f"{size:,} bytes of the journal are damaged")

    return _encode(number, (payload for data in files for payload in payloads(data, refuse)))


def _encode(number: int, frames: Iterable[memoryview]) -> list[_Shard]:
    from rollmill.store.shards import encode_shard, row_groups, shard_name

    errors: list[ErrorRow] = []

    def rows() -> Iterable[Row]:
        for results in map(decode_results, frames):
            errors.extend(results.errors)
            yield from results.trials

    shards = []
    tables: dict[Table, Iterable[Row | ErrorRow]] = {"trials": rows(), "errors": errors}
    for table, records in tables.items():
        data, count = encode_shard(table, row_groups(records, table))
        if count:
            shards.append(_Shard(table, shard_name(table, number, data), data))
    return shards

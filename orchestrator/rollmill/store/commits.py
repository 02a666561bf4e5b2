"""From a segment of the journal to its shards. A worker encodes them, and only the driver makes them count.

A worker is told the segment's files, so its shard holds exactly what the coordinator recorded. It writes only under
`journal/staging/`, which nothing reads, so one that was given up can add no row.
"""

import asyncio
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, replace

from rollmill.store.folder import STAGING, Folder, open_folder
from rollmill.store.log import read_files
from rollmill.store.results import Table, decode_results, shard_names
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
    size: int
    data: bytes | None
    """None once it is staged."""


class Committer:
    def __init__(self, folder: Folder, workers: Workers, thread: Executor, warn: Callable[[str], None]) -> None:
        self._folder, self._workers, self._thread, self._warn = folder, workers, thread, warn
        self._sending = asyncio.Semaphore(_SENT_SEGMENTS)
        self._deadlines: dict[int, asyncio.Timeout] = {}
        self._last: asyncio.Task[None] | None = None

    def commit(self, number: int, names: Iterable[str], sizes: dict[str, int] | None = None) -> asyncio.Task[None]:
        """Replace a segment's files by shards. Given the size at which each was written, a worker may encode them."""
        self._last = asyncio.create_task(self._commit(number, list(names), sizes, self._last))
        return self._last

    def hurry(self) -> None:
        """Soon stop waiting for the worker that has the oldest segment. Its node may be cut off."""
        if self._deadlines and not (deadline := self._deadlines[min(self._deadlines)]).expired():
            deadline.reschedule(min(deadline.when() or 0, asyncio.get_running_loop().time() + _HURRY_S))

    async def _commit(
        self, number: int, names: list[str], sizes: dict[str, int] | None, earlier: asyncio.Task[None] | None
    ) -> None:
        staged = f"{STAGING}/{uuid.uuid4().hex}"
        shards = await self._from_worker(number, sizes, staged) if sizes else None
        if earlier:
            await earlier  # the order of rows says which of a trial's errors is its latest
        await asyncio.wrap_future(self._thread.submit(self._publish, number, names, staged, shards))

    async def _from_worker(self, number: int, files: dict[str, int], staged: str) -> list[_Shard] | None:
        """None leaves it to the driver: whatever became of the worker, the journal still has the rows."""
        folder = self._folder
        try:
            async with asyncio.timeout(_PATIENCE_S) as self._deadlines[number], self._workers.one() as (call, reaches):
                if reaches:
                    return list(await call(_encode_in_place, folder.address, number, files, staged))
                async with self._sending:
                    contents = await asyncio.to_thread(lambda: list(map(folder.read, files)))
                    return list(await call(_encode_intact, number, contents))
        except Exception:
            return None
        finally:
            del self._deadlines[number]

    def _publish(self, number: int, names: list[str], staged: str, shards: list[_Shard] | None) -> None:
        folder = self._folder
        if shards is None or not all(self._has_arrived(shard, staged) for shard in shards):
            shards = _encode(number, read_files(folder, names, self._warn))
        for shard in shards:
            if shard.data is None:
                folder.move({_staged_name(staged, shard): shard.name})
            # Only after a crash in mid-commit is one there already, and then the driver has encoded it.
            elif number not in shard_names(folder, shard.table):
                folder.publish(shard.name, shard.data)
        for name in names:
            folder.remove(name)

    def _has_arrived(self, shard: _Shard, staged: str) -> bool:
        """A worker may write through a cache."""
        if shard.data is not None:
            return True
        files, path = self._folder.arrow(_staged_name(staged, shard))
        with suppress(OSError), files.open_input_file(path) as file:
            return bool(file.size() == shard.size)
        return False


def _staged_name(staged: str, shard: _Shard) -> str:
    return f"{staged}-{shard.table}"


def _encode_in_place(address: str, number: int, files: dict[str, int], staged: str) -> list[_Shard]:
    """On a worker, which must see the files at these sizes."""
    folder = open_folder(address)

    def read(name: str) -> bytes:
        if len(data := folder.read(name)) != files[name]:
            raise OSError(f"{name} is out of date here")
        return data

    shards = _encode_intact(number, map(read, files))
    for shard in shards:
        assert shard.data
        folder.append(_staged_name(staged, shard), shard.data)
    return [replace(shard, data=None) for shard in shards]


def _encode_intact(number: int, files: Iterable[bytes]) -> list[_Shard]:
    """On a worker. Only the driver, by its own reading, may pass over a damaged frame."""

    def refuse(size: int) -> None:
        raise OSError(f"{size} bytes of the journal are damaged")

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
            shards.append(_Shard(table, shard_name(table, number, data), len(data), data))
    return shards

"""The one writer of a running sweep. Everything becomes durable in the journal first, and a shard later.

One thread appends to the journal. A second commits shards and compacts, so that neither delays an append.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain

import msgspec

from rollmill.progress import Progress
from rollmill.spend import Ledger, Spend
from rollmill.store.folder import Folder
from rollmill.store.images import ImageWriter
from rollmill.store.lock import Lock
from rollmill.store.log import Segment, segments
from rollmill.store.replies import compact_replies, encode_replies, read_replies, reply_files
from rollmill.store.results import TABLES, Results, read_results, shard_names
from rollmill.store.spend import SpendWriter, read_spend
from rollmill_workers.messages import JournalEntry
from rollmill_workers.rows import ErrorRow, Row

SHARD_BYTES = 128 << 20
SHARD_AGES_S = (60.0, 600.0, 3600.0)
"""The first shards come early, for those who read `trials/` as it lies. The last age holds from then on."""
COMPACT_BYTES = 16 << 20
COMPACT_FILES = 256
_BACKLOG_BYTES = 4 << 20
_FRAME_ROWS = 64
"""Damage to the journal costs whole frames, so they are small."""

_encode = msgspec.msgpack.Encoder().encode


@dataclass
class _Batch:
    results: list[bytes] = field(default_factory=list)
    replies: list[bytes] = field(default_factory=list)
    images: list[JournalEntry] = field(default_factory=list)
    size: int = 0
    progress: bytes | None = None
    log: list[str] = field(default_factory=list)


class Recorder:
    """After a failed write it sets `failure` and writes no more, which leaves the run as a crash would."""

    def __init__(self, folder: Folder, lock: Lock, unfinished: Iterable[str], warn: Callable[[str], None]) -> None:
        self._folder, self._lock, self._warn = folder, lock, warn
        self.failure: str | None = None
        self.ledger, self._spend_writer = Ledger(read_spend(folder)), SpendWriter(folder)
        self._unfinished = set(unfinished)
        """Trials that have journaled replies and no row."""
        self._batch, self._images = _Batch(), ImageWriter(folder)
        self._flushing = asyncio.Lock()
        self._appender = ThreadPoolExecutor(1, "rollmill-journal")
        self._committer = ThreadPoolExecutor(1, "rollmill-shards")
        self._pending: list[Future[None]] = []

        left = segments(folder, "results")
        last = max(chain(left, *(shard_names(folder, table) for table in TABLES)), default=0)
        self._results, self._results_since = Segment(folder, "results", last + 1), time.monotonic()
        self._replies = Segment(folder, "replies", max(segments(folder, "replies"), default=0) + 1)
        self._compacted_bytes = self._log_parts = 0
        self._started = time.strftime("%Y-%m-%dT%H-%M-%SZ", time.gmtime())
        self._ages_s = list(SHARD_AGES_S)
        for number, names in left.items():
            self._pending.append(self._committer.submit(self._commit, number, names))

    async def add(
        self, rows: list[Row], errors: list[ErrorRow], replies: list[JournalEntry], images: Iterable[JournalEntry] = ()
    ) -> None:
        """Queue a worker's report. This waits only while storage is behind."""
        batch = self._batch
        frames = [_encode(Results(rows[start : start + _FRAME_ROWS])) for start in range(0, len(rows), _FRAME_ROWS)]
        if errors:
            frames.append(_encode(Results(errors=errors)))
        batch.results += frames
        batch.size += sum(map(len, frames))
        for image in images:
            batch.images.append(image)
            batch.size += len(image.entry)
        if replies:
            batch.replies.append(encode_replies(replies))
            batch.size += len(batch.replies[-1])
            self._unfinished.update(reply.trial_id for reply in replies)
        self._unfinished.difference_update(row.trial_id for row in rows)
        if batch.size > _BACKLOG_BYTES:
            await self.flush()

    def log(self, lines: list[str]) -> None:
        self._batch.log += lines

    def announce(self, progress: Progress) -> None:
        self._batch.progress = msgspec.json.encode(progress)

    async def flush(self, *, final: bool = False, ledger: bool = False) -> None:
        """Make all that was added durable, and the ledger if due or asked for. The write outlasts a cancellation."""
        await asyncio.shield(self._flush(self._batch, final, ledger or final))

    async def _flush(self, wanted: _Batch, final: bool, ledger: bool) -> None:
        async with self._flushing:
            if wanted is not self._batch and not ledger:
                return  # a flush that began after this was asked for has covered it
            batch, self._batch = self._batch, _Batch()
            if self.failure:
                return
            spend = self.ledger.to_store() if ledger or time.monotonic() >= self.ledger.writable_at else None
            if spend and ledger and not self._folder.appendable:  # only an object store refuses an early write
                await asyncio.sleep(self.ledger.writable_at - time.monotonic())
            # Taken with the batch: a trial's replies may go only once its row is durable.
            unfinished = set(self._unfinished) if final or self._compaction_due() else None
            try:
                await asyncio.wrap_future(self._appender.submit(self._write, batch, spend, unfinished, final))
                if spend:
                    self.ledger.stored(spend, time.monotonic())
                while self._pending and (final or self._pending[0].done() or len(self._pending) > 4):
                    await asyncio.wrap_future(self._pending.pop(0))
            except OSError as error:
                self.failure = f"cannot write to {self._folder.location}: {error.strerror or error}"

    async def replies_of(self, trial_ids: Collection[str]) -> dict[str, list[bytes]]:
        wanted = self._unfinished.intersection(trial_ids)
        if wanted:
            await self.flush()
            with suppress(OSError):  # the trials then begin again
                reading = self._committer.submit(lambda: read_replies(self._folder, reply_files(self._folder), wanted))
                return await asyncio.wrap_future(reading)
        return {}

    async def close(self) -> None:
        await self.flush(final=True)
        for executor in (self._appender, self._committer):
            await asyncio.to_thread(executor.shutdown)

    def _compaction_due(self) -> bool:
        # Waiting for a multiple of what was kept makes the total copying linear, and a fraction of what is written.
        grown = self._replies.size > max(COMPACT_BYTES, 3 * self._compacted_bytes)
        return grown or len(self._replies.names) > COMPACT_FILES

    def _write(self, batch: _Batch, spend: Spend | None, unfinished: set[str] | None, final: bool) -> None:
        folder = self._folder
        self._lock.confirm()
        if spend:
            self._spend_writer.write(spend)
        self._images.add(batch.images)
        if batch.results:
            if not self._results.size:
                self._results_since = time.monotonic()
            self._results.append(batch.results)
        if batch.replies:
            self._replies.append(batch.replies)
        if batch.log:
            self._log_parts += not folder.appendable
            part = f"-{self._log_parts:06}" * (not folder.appendable)
            folder.append(f"logs/{self._started}{part}.jsonl", "\n".join([*batch.log, ""]).encode())
        if batch.progress:
            folder.publish("progress.json", batch.progress, durable=False)

        results = self._results
        aged = time.monotonic() - self._results_since > self._ages_s[0] or len(results.names) > COMPACT_FILES
        if results.size and (final or aged or results.size > SHARD_BYTES):
            self._ages_s = self._ages_s[1:] or self._ages_s
            self._results = Segment(folder, "results", results.number + 1)
            self._pending.append(self._committer.submit(self._commit, results.number, results.names))
        if unfinished is not None:
            self._replies = Segment(folder, "replies", self._replies.number + 2)
            self._pending.append(self._committer.submit(self._compact, self._replies.number - 1, unfinished))

    def _commit(self, number: int, names: list[str]) -> None:
        from rollmill.store.shards import publish_shard, row_groups

        errors: list[ErrorRow] = []

        def rows() -> Iterable[Row]:
            for results in read_results(self._folder, names, self._warn):
                errors.extend(results.errors)
                yield from results.trials

        trials = rows()
        if number not in shard_names(self._folder, "trials"):
            publish_shard(self._folder, "trials", number, row_groups(trials, "trials"))
        for _ in trials:  # a crash came between the two shards
            pass
        if errors and number not in shard_names(self._folder, "errors"):
            publish_shard(self._folder, "errors", number, row_groups(errors, "errors"))
        for name in names:
            self._folder.remove(name)

    def _compact(self, number: int, unfinished: set[str]) -> None:
        self._compacted_bytes = compact_replies(self._folder, number, unfinished)

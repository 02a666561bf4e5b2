"""What counts in a running sweep. Everything becomes durable in the journal first, and a shard later.

One thread appends to the journal. A second commits shards and drops old replies, so that neither delays an append.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain

import msgspec

from rollmill.progress import Progress
from rollmill.spend import Ledger, Spend
from rollmill.store.commits import Committer
from rollmill.store.folder import STAGING, Folder, clear_staging
from rollmill.store.images import ImageWriter
from rollmill.store.lock import Lock
from rollmill.store.log import Segment, segments
from rollmill.store.replies import compact_replies, encode_replies, read_replies, reply_files
from rollmill.store.results import TABLES, Results, shard_names
from rollmill.store.retention import Retention, Span
from rollmill.store.spend import SpendWriter, read_spend
from rollmill.store.workers import Workers
from rollmill_workers.frames import FRAME_ROWS, Packed
from rollmill_workers.messages import JournalEntry
from rollmill_workers.rows import ErrorRow, Row

SHARD_BYTES = 128 << 20
SHARD_AGES_S = (60.0, 600.0, 3600.0)
"""The first shards come early, for those who read `trials/` as it lies. The last age holds from then on."""
SHARD_FILES = 256
WORKER_BYTES = 1 << 20
"""Fewer results cost the driver less to encode than to hand over."""
_BACKLOG_BYTES = 4 << 20
_BACKLOG_JOBS = 8

_encode = msgspec.msgpack.Encoder().encode


@dataclass
class _Batch:
    results: list[bytes] = field(default_factory=list)
    staged: dict[str, int] = field(default_factory=dict)
    results_bytes: int = 0
    """Of both, before compression."""
    replies: list[bytes] = field(default_factory=list)
    images: list[JournalEntry] = field(default_factory=list)
    size: int = 0
    progress: bytes | None = None
    log: list[str] = field(default_factory=list)


class Recorder:
    """After a failed write or read it sets `failure` and writes no more, which leaves the run as a crash would."""

    def __init__(
        self, folder: Folder, lock: Lock, unfinished: Mapping[str, list[bytes]], warn: Callable[[str], None]
    ) -> None:
        self._folder, self._lock = folder, lock
        self.failure: str | None = None
        self.ledger, self._spend_writer = Ledger(read_spend(folder)), SpendWriter(folder)
        self._batch, self._images = _Batch(), ImageWriter(folder)
        self._flushing = asyncio.Lock()
        self._appending = ThreadPoolExecutor(1, "rollmill-journal")
        self._committing = ThreadPoolExecutor(1, "rollmill-shards")
        self.workers = Workers(folder, lock)
        self._committer = Committer(folder, self.workers, self._committing)

        left = segments(folder, "results")
        last = max(chain(left, *(shard_names(folder, table) for table in TABLES)), default=0)
        self._results = Segment(folder, "results", last + 1)
        self._results_bytes, self._results_since = 0, time.monotonic()
        self._retention = Retention(max(segments(folder, "replies"), default=0), unfinished)
        self._replies = Segment(folder, "replies", self._retention.number)
        self._log_parts = 0
        self._started = time.strftime("%Y-%m-%dT%H-%M-%SZ", time.gmtime())
        self._ages_s = list(SHARD_AGES_S)
        self._pending = [self._committer.commit_left(number, names, warn) for number, names in left.items()]

    def add_packed(self, rows: list[Packed], replies: Packed | None) -> None:
        """Queue the part of a report that is stored unread. `add` must follow at once, with its images."""
        if replies:
            self._add_replies(replies.trial_ids, replies.payload())
        for frame in rows:
            if frame.staged:
                self._retention.scored(frame.trial_ids)
                self._batch.staged[f"{STAGING}/{frame.staged}"] = frame.size
                self._batch.results_bytes += frame.size
            else:
                self._add_results(frame.trial_ids, frame.payload(), frame.size)

    async def add(
        self, rows: list[Row], errors: list[ErrorRow], replies: list[JournalEntry], images: Iterable[JournalEntry] = ()
    ) -> None:
        """Queue results and replies. This waits only while storage is behind."""
        batch = self._batch
        if replies:
            self._add_replies([reply.trial_id for reply in replies], encode_replies(replies))
        for start in range(0, len(rows), FRAME_ROWS):
            some = rows[start : start + FRAME_ROWS]
            self._add_results([row.trial_id for row in some], _encode(Results(some)))
        if errors:
            self._add_results([], _encode(Results(errors=errors)))
            self._retention.failed(error.trial_id for error in errors)
        for image in images:
            batch.images.append(image)
            batch.size += len(image.entry)
        if batch.size > _BACKLOG_BYTES or batch.results_bytes > SHARD_BYTES / 2:
            await self.flush()

    def _add_replies(self, trial_ids: list[str], payload: bytes) -> None:
        batch = self._batch
        self._retention.journaled(trial_ids, len(payload), new_file=not (batch.replies or self._folder.appendable))
        batch.replies.append(payload)
        batch.size += len(payload)

    def _add_results(self, scored: list[str], payload: bytes, unpacked_bytes: int | None = None) -> None:
        batch = self._batch
        self._retention.scored(scored)
        batch.results.append(payload)
        batch.size += len(payload)
        batch.results_bytes += unpacked_bytes or len(payload)

    def log(self, lines: list[str]) -> None:
        self._batch.log += lines

    def announce(self, progress: Progress) -> None:
        data = msgspec.json.encode(progress)
        self._batch.progress = data + b" " * (-len(data) % 1024)  # at a steady size, no reader gets it cut short

    async def flush(self, *, ledger: bool = False) -> None:
        """Make all that was added durable, and the ledger if due or asked for. The write outlasts a cancellation."""
        await asyncio.shield(self._flush(self._batch, ledger=ledger))

    async def finish_with_workers(self) -> None:
        """Commit what is worth handing to a worker, while there still are some."""
        await asyncio.shield(self._flush(None, drain_from=WORKER_BYTES))

    async def close(self) -> None:
        try:
            await asyncio.shield(self._flush(None, ledger=True, drain_from=0))
        finally:
            await asyncio.gather(*self._pending, return_exceptions=True)
            await asyncio.to_thread(self._tidy)

    def _tidy(self) -> None:
        self._appending.shutdown()
        self._committing.shutdown()
        with suppress(OSError):
            self._lock.confirm()
            clear_staging(self._folder)  # what workers that were given up had written

    async def replies_of(self, trial_ids: Collection[str]) -> dict[str, list[bytes]]:
        if wanted := self._retention.unfinished_of(trial_ids):
            await self.flush()
            try:
                reading = self._committing.submit(lambda: read_replies(self._folder, reply_files(self._folder), wanted))
                return await asyncio.wrap_future(reading)
            except OSError as error:  # the trials begin again, but only the stored replies will count
                self.failure = self.failure or f"cannot read from {self._folder.location}: {error.strerror or error}"
        return {}

    async def _flush(self, wanted: _Batch | None, *, ledger: bool = False, drain_from: int | None = None) -> None:
        """With `drain_from`, commit the journaled results if they have over so many bytes, and wait for all commits."""
        async with self._flushing:
            if wanted and wanted is not self._batch and not ledger:
                return  # a flush that began after this was asked for has covered it
            if self.failure:
                self._batch = _Batch()
                return
            spend = self.ledger.to_store() if ledger or time.monotonic() >= self.ledger.writable_at else None
            if spend and ledger and not self._folder.appendable:  # only an object store refuses an early write
                await asyncio.sleep(self.ledger.writable_at - time.monotonic())
            # Taken together: a trial's replies may go only once its row is durable.
            batch, self._batch = self._batch, _Batch()
            compaction = self._retention.advance(final=drain_from == 0)
            try:
                await asyncio.wrap_future(self._appending.submit(self._write, batch, spend))
                if spend:
                    self.ledger.stored(spend, time.monotonic())
                self._commit_if_due(batch.results_bytes, drain_from)
                if self._replies.number != self._retention.number:
                    self._replies = Segment(self._folder, "replies", self._retention.number)
                if compaction:
                    self._pending.append(asyncio.wrap_future(self._committing.submit(self._compact, *compaction)))
                backlog = _BACKLOG_JOBS if drain_from is None else 0
                while self._pending and (self._pending[0].done() or len(self._pending) > backlog):
                    if backlog and not self._pending[0].done():  # and meanwhile nothing is journaled
                        self._committer.hurry()
                    await self._pending.pop(0)
            except OSError as error:
                self.failure = f"cannot write to {self._folder.location}: {error.strerror or error}"

    def _write(self, batch: _Batch, spend: Spend | None) -> None:
        folder = self._folder
        self._lock.confirm()
        if spend:
            self._spend_writer.write(spend)
        self._images.add(batch.images)
        if batch.results:
            self._results.append(batch.results)
        if batch.staged:
            self._results.adopt(batch.staged)
        if batch.replies:
            self._replies.append(batch.replies)
        if batch.log:
            self._log_parts += not folder.appendable
            part = f"-{self._log_parts:06}" * (not folder.appendable)
            folder.append(f"logs/{self._started}{part}.jsonl", "\n".join([*batch.log, ""]).encode())
        if batch.progress:
            folder.publish("progress.json", batch.progress, durable=False)

    def _commit_if_due(self, added_bytes: int, over_bytes: int | None) -> None:
        if not self._results_bytes:
            self._results_since = time.monotonic()
        results, size = self._results, self._results_bytes + added_bytes
        aged = time.monotonic() - self._results_since > self._ages_s[0]
        scattered = not self._folder.appendable and len(results.files) > SHARD_FILES
        if size and (aged or scattered or size > (SHARD_BYTES if over_bytes is None else over_bytes)):
            self._pending.append(self._committer.commit(results.number, results.files, by_worker=size > WORKER_BYTES))
            self._ages_s = self._ages_s[1:] or self._ages_s
            self._results, size = Segment(self._folder, "results", results.number + 1), 0
        self._results_bytes = size

    def _compact(self, span: Span, unfinished: set[str]) -> None:
        span.size = compact_replies(self._folder, span.number, unfinished)

"""The results that wait for a worker's next report."""

import asyncio
import os
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from msgspec import Raw, msgpack

from rollmill_workers.frames import FRAME_ROWS, STAGED_BYTES, Packed, frames
from rollmill_workers.messages import Score
from rollmill_workers.redaction import pack_without_secrets
from rollmill_workers.rows import ErrorRow, Row

BATCH = 512
"""The most whole rows in one report. Larger ones only cost memory, here and in the driver."""
_FRAME_BYTES = 2 << 20
"""So many are packed at once, which holds up the event loop for only a moment."""
_BACKLOG_BYTES = 32 << 20

_encode = msgpack.Encoder().encode
_DECODERS = {kind: msgpack.Decoder(kind).decode for kind in (Row, ErrorRow)}


class Outbox:
    def __init__(self, *, compress: bool) -> None:
        self._compress = compress
        self.staging: str | None = None
        self.errors: list[ErrorRow] = []
        self.rows: list[Row] = []
        """Those that the coordinator wants whole."""
        self._to_pack: dict[str, Raw] = {}
        self._to_pack_bytes = 0
        self._packed: list[Packed | Future[Packed]] = []
        self._scores: list[Score] = []
        self._writer = ThreadPoolExecutor(1, "rollmill-rows")
        self._queued_bytes = self._written_bytes = 0

    def __len__(self) -> int:
        return len(self.errors) + len(self.rows) + len(self._scores)

    @property
    def backed_up(self) -> bool:
        """Rows are being made faster than they leave."""
        return len(self) >= 2 * BATCH or self._queued_bytes - self._written_bytes > _BACKLOG_BYTES

    def add(self, result: Row | ErrorRow, *, packed: bool) -> None:
        """A value that fits no column raises here, and so costs no whole report or shard."""
        _DECODERS[type(result)](encoded := pack_without_secrets(result))
        if isinstance(result, ErrorRow):
            self.errors.append(result)
        elif packed:
            self._pack(result, encoded)
        else:
            self.rows.append(result)

    def _pack(self, row: Row, encoded: bytes) -> None:
        self._scores.append(Score(row.reward, row.passed, row.total_cost_usd))
        self._to_pack[row.trial_id] = Raw(encoded)
        self._to_pack_bytes += len(encoded)
        if len(self._to_pack) >= FRAME_ROWS or self._to_pack_bytes >= _FRAME_BYTES:
            self._end_frame()

    def take_whole(self, *, last: bool) -> tuple[list[Row], list[ErrorRow]]:
        count = len(self.rows) if last else BATCH
        rows, errors, self.rows, self.errors = self.rows[:count], self.errors, self.rows[count:], []
        return rows, errors

    async def take_packed(self) -> tuple[list[Packed], list[Score]]:
        """Those that there are at the call, once any that are staged are durable."""
        self._end_frame()
        packed, scores, self._packed, self._scores = self._packed, self._scores, [], []
        return [await asyncio.wrap_future(one) if isinstance(one, Future) else one for one in packed], scores

    def _end_frame(self) -> None:
        if rows := self._to_pack:
            self._to_pack, self._to_pack_bytes = {}, 0
            trial_ids, data = list(rows), _encode(list(rows.values()))
            if self.staging and len(data) >= STAGED_BYTES:
                self._queued_bytes += len(data)
                self._packed.append(self._writer.submit(self._stage, self.staging, trial_ids, data))
            else:
                self._packed.append(Packed.of(trial_ids, data, compress=self._compress))

    def _stage(self, folder: str, trial_ids: list[str], data: bytes) -> Packed:
        """Not compressed: that costs more than the write, and the file lasts only until its shard."""
        name, frame = uuid.uuid4().hex, frames([Packed.of(trial_ids, data, compress=False).payload()])
        try:
            with open(f"{folder}/{name}", "xb") as file:
                file.write(frame)
                file.flush()
                os.fsync(file.fileno())
        except OSError:  # a full disk is for the driver to report
            with suppress(OSError):
                os.unlink(f"{folder}/{name}")
            return Packed.of(trial_ids, data, compress=self._compress)
        finally:
            self._written_bytes += len(data)
        return Packed(trial_ids, len(frame), b"", name)

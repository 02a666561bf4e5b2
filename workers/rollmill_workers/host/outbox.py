"""The results that wait for a worker's next report."""

from rollmill_workers.messages import Score
from rollmill_workers.packed import FRAME_ROWS, Packed
from rollmill_workers.redaction import pack_without_secrets
from rollmill_workers.rows import ErrorRow, Row

BATCH = 512
"""The most whole rows in one report. Larger ones only cost memory, here and in the driver."""
_FRAME_BYTES = 1 << 20
"""So many are packed at once, which frees their memory and holds up the event loop for only a moment."""


class Outbox:
    def __init__(self, *, compress: bool) -> None:
        self._compress = compress
        self.errors: list[ErrorRow] = []
        self.rows: list[Row] = []
        """Those that the coordinator wants whole."""
        self._to_pack: list[Row] = []
        self._to_pack_bytes = 0
        self._packed: list[Packed] = []
        self._scores: list[Score] = []

    def __len__(self) -> int:
        return len(self.errors) + len(self.rows) + len(self._scores)

    def pack(self, row: Row, size: int) -> None:
        self._scores.append(Score(row.reward, row.passed, row.total_cost_usd))
        self._to_pack.append(row)
        self._to_pack_bytes += size
        if len(self._to_pack) >= FRAME_ROWS or self._to_pack_bytes >= _FRAME_BYTES:
            self._end_frame()

    def take_whole(self, *, last: bool) -> tuple[list[Row], list[ErrorRow]]:
        count = len(self.rows) if last else BATCH
        rows, errors, self.rows, self.errors = self.rows[:count], self.errors, self.rows[count:], []
        return rows, errors

    def take_packed(self) -> tuple[list[Packed], list[Score]]:
        self._end_frame()
        frames, scores, self._packed, self._scores = self._packed, self._scores, [], []
        return frames, scores

    def _end_frame(self) -> None:
        if rows := self._to_pack:
            trial_ids = [row.trial_id for row in rows]
            self._packed.append(Packed.of(trial_ids, pack_without_secrets(rows), compress=self._compress))
            self._to_pack, self._to_pack_bytes = [], 0

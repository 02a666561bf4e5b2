"""Searching trials a little at a time, so that no page waits for a large run."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollmill.reducer.estimates import Array
from rollmill.viewer.data.index import Index, mask
from rollmill.viewer.evidence.phrases import Phrase, excerpt
from rollmill.viewer.evidence.texts import SEARCHED, failure_text, shown_text

SECONDS_A_PAGE = 0.2
UNREAD, ABSENT, IN_PROMPTS, PRESENT = range(4)

_READ = (*SEARCHED, "reward", "passed", "timeline")
_EXCERPTS_KEPT = 20_000
_SHORTEST_ID = 8


class Found(NamedTuple):
    """How far a search of some trials has come."""

    where: Array
    """For each position, the most that was found in its trial: UNREAD to PRESENT."""
    searched: int
    total: int

    @property
    def done(self) -> bool:
        return self.searched == self.total


def _as_bytes(column: Any) -> Any:
    if pa.types.is_map(column.type):
        maps = column.combine_chunks()
        column = pc.binary_join(pa.ListArray.from_arrays(maps.offsets, maps.items.fill_null("")), "\n")
    return column.cast(pa.binary())


class Search:
    def __init__(self, index: Index, text: str) -> None:
        self._index, self._phrase = index, Phrase(text)
        self._where = np.full(len(index.table), UNREAD, np.int8)
        self._excerpts: dict[int, tuple[str, str, str]] = {}
        self._listed: set[int] = set()
        self._pending: Iterator[tuple[int, dict[str, Any]]] = iter(())
        """What is left of a row group, so that the next page need not read it again."""
        self._deadline = 0.0
        if len(text) >= _SHORTEST_ID:
            named = index.current & mask(pc.starts_with(index.table["trial_id"], text.lower()))
            self._where[named] = PRESENT
            self._excerpts = dict.fromkeys(np.flatnonzero(named).tolist(), ("trial ", text, ""))

    def advance(self, trials: Array) -> Found:
        """Go on through these trials and their earlier attempts, for as long as one page may take."""
        index, self._deadline = self._index, time.monotonic() + SECONDS_A_PAGE
        wanted = trials.copy()
        wanted[index.attempts] = trials[index.owners]
        if self._examine_pending():
            self._read(wanted & (self._where == UNREAD))
        where = self._where.copy()
        np.maximum.at(where, index.owners, where[index.attempts])
        return Found(where * trials, int(np.count_nonzero(self._where[wanted])), int(np.count_nonzero(wanted)))

    def excerpts(self, positions: Array) -> dict[int, tuple[str, str, str]]:
        """For trials that were found. Those that have to be read again may take several pages."""
        self._listed = set(positions.tolist())
        if self._listed - self._excerpts.keys() and self._examine_pending():
            lacking = np.zeros(len(self._where), bool)
            lacking[list(self._listed - self._excerpts.keys())] = True
            lacking[self._index.attempts] = lacking[self._index.owners]
            self._read(lacking & (self._where > ABSENT))
        return {at: self._excerpts[at] for at in self._listed if at in self._excerpts}

    def _read(self, wanted: Array) -> None:
        for positions, rows in self._index.read(np.flatnonzero(wanted), _READ):
            likely = self._having_clues(rows)
            self._where[positions[~likely]] = ABSENT
            decoded = (row for batch in rows.filter(likely).to_batches(64) for row in batch.to_pylist())
            self._pending = zip(positions[likely].tolist(), decoded, strict=True)
            if not self._examine_pending() or time.monotonic() > self._deadline:
                return

    def _having_clues(self, rows: Any) -> Array:
        """Most rows are ruled out by their stored bytes, which is far quicker than reading them."""
        columns = [_as_bytes(rows[name]) for name in SEARCHED if name in rows.column_names]
        likely = np.ones(len(rows), bool)
        for clue in self._phrase.clues:
            found = np.zeros(len(rows), bool)
            for column in (column for column in columns if column.null_count < len(column)):
                found |= mask(pc.match_substring_regex(column, clue, ignore_case=True))
            likely &= found
        return likely

    def _examine_pending(self) -> bool:
        """False if the page's time ran out."""
        for position, row in self._pending:
            current = self._index.current[position]
            text, own = shown_text(row) if current else (failure_text(row), 0)
            if (match := self._phrase.pattern.search(text)) and match.start() < own:
                match = self._phrase.pattern.search(text, own) or match
            self._where[position] = ABSENT if not match else PRESENT if match.end() > own else IN_PROMPTS
            trial = position if current else self._index.owner_of(position)
            if match and (len(self._excerpts) < _EXCERPTS_KEPT or trial in self._listed):
                self._excerpts.setdefault(trial, excerpt(match))
            if time.monotonic() > self._deadline:
                return False
        return True

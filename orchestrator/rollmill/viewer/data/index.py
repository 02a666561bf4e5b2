"""The small columns of every trial, in memory, and the way from each to its evidence on disk."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from rollmill.reducer.batches import batches
from rollmill.reducer.estimates import Array
from rollmill.reducer.layout import arm_names
from rollmill.reducer.records import ArmSummary
from rollmill.reducer.scan import BATCH_ROWS
from rollmill.store.reader import StoredRun
from rollmill.store.shards import UNREADABLE
from rollmill_envs.errors import InputError

OUTCOMES = ("failed", "passed", "error")
FAILED, PASSED, ERROR = range(3)

_SHARED = ["trial_id", "suite", "arm", "domain", "task_id", "repeat", "started_at", "cost_usd"]
_SCORED = ["passed", "reward", "failure", "steps", "duration_s", "queued_s", "policy_version", "dropped"]
_LISTS = ["difference_fields", "error_tools"]
_CODED = ("task_id", "failure", "dropped")


class Piece(NamedTuple):
    """One row group: the least that can be read to get a transcript."""

    start: int
    rows: int
    fragment: Any
    schema: Any

    def read(self, columns: list[str] | None = None) -> Any:
        try:
            return self.fragment.to_table(self.schema, columns)
        except UNREADABLE as error:
            raise InputError(
                f"Cannot read {self.fragment.path}. If it is damaged, `rollmill resume` runs its trials again."
            ) from error


class Index:
    """A position is a row here: a scored trial, or an attempt that ended in an error."""

    def __init__(self, runs: dict[str, StoredRun], arms: Sequence[ArmSummary]) -> None:
        self.pieces: list[Piece] = []
        self._names = arm_names(runs)
        self._lines = {(arm.suite, arm.arm): line for line, arm in enumerate(arms)}
        parts = []
        for number, (label, run) in enumerate(runs.items()):
            for dataset, columns in ((run.trials, _SHARED + _SCORED + _LISTS), (run.errors, [*_SHARED, "kind"])):
                self._add_pieces(dataset)
                parts += [self._compact(batch, label, number) for batch in batches(dataset, columns, BATCH_ROWS)]
        nothing = pa.RecordBatch.from_pylist([], run.trials.schema).select(_SHARED + _SCORED + _LISTS)
        table = pa.concat_tables([self._compact(nothing, label, 0), *parts], promote_options="default")
        self.table = table.unify_dictionaries().combine_chunks()
        self.line: Array = self.table["line"].to_numpy()
        """Each position's place in the report's arms, or -1."""
        self.outcome: Array = self.table["outcome"].to_numpy()
        self.current = (self.line >= 0) & ~self._superseded()
        """One position for each trial: its result or, without one, its last attempt."""
        self._starts = np.array([piece.start for piece in self.pieces])

    def _add_pieces(self, dataset: Any) -> None:
        for whole in dataset.get_fragments():
            stored = isinstance(whole, ds.ParquetFileFragment)
            for fragment in whole.split_by_row_group() if stored else [whole]:
                start = self.pieces[-1].start + self.pieces[-1].rows if self.pieces else 0
                rows = fragment.row_groups[0].num_rows if stored else fragment.count_rows()
                self.pieces.append(Piece(start, rows, fragment, dataset.schema))

    def _compact(self, batch: Any, label: str, run: int) -> Any:
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        columns["line"] = self._lines_of(label, [columns.pop(name) for name in ("suite", "arm", "domain")])
        columns["run"] = np.full(len(batch), run, np.int16)
        if "kind" in columns:
            columns["failure"], columns["outcome"] = columns.pop("kind"), np.full(len(batch), ERROR, np.int8)
        else:
            columns["outcome"] = columns.pop("passed").cast(pa.int8())
        return pa.table(columns | {name: columns[name].dictionary_encode() for name in _CODED if name in columns})

    def _lines_of(self, label: str, keys: list[Any]) -> Array:
        combined = np.zeros(len(keys[0]), np.int64)
        for key in keys:
            coded = key.dictionary_encode(null_encoding="encode")
            combined = combined * len(coded.dictionary) + coded.indices.to_numpy()
        _, examples, kind = np.unique(combined, return_index=True, return_inverse=True)
        lines = []
        for suite, arm, domain in zip(*(key.take(examples).to_pylist() for key in keys), strict=True):
            name = self._names.get((label, arm), "")
            lines.append(self._lines.get((f"{suite} ({domain})", name), self._lines.get((suite, name), -1)))
        return np.array(lines, np.int32)[kind]

    def _superseded(self) -> Array:
        superseded = np.zeros(len(self.table), bool)
        attempts = self.outcome == ERROR
        if attempts.any():
            ids = self.table["trial_id"]
            rivals = np.flatnonzero(mask(pc.is_in(ids, ids.filter(attempts).unique())))
            rivals = rivals[np.lexsort((-rivals, attempts[rivals]))]
            trial = ids.take(rivals).combine_chunks().dictionary_encode().indices.to_numpy().astype(np.int64)
            _, kept = np.unique(trial << 16 | self.table["run"].to_numpy()[rivals], return_index=True)
            superseded[np.delete(rivals, kept)] = True
        return superseded

    def having(self, column: str, value: str | int) -> Array:
        """Whether each position has this value, or has it in its list."""
        values = self.table[column]
        if column in _LISTS:
            found = np.zeros(len(values), bool)
            found[pc.list_parent_indices(values).filter(pc.equal(pc.list_flatten(values), value)).to_numpy()] = True
            return found
        if column in _CODED:
            return self.among(column, pa.array([value]))
        return mask(pc.equal(values, value))

    def among(self, column: str, wanted: Any) -> Array:
        """Whether each position has one of these values in a column of codes."""
        coded = self.table[column].combine_chunks()
        return mask(pc.is_in(coded.dictionary, wanted).take(coded.indices))

    def summaries(self, positions: Array) -> list[dict[str, Any]]:
        rows = self.table.take(positions).to_pylist()
        return [
            row | {"position": position, "outcome": OUTCOMES[row["outcome"]]}
            for row, position in zip(rows, positions.tolist(), strict=True)
        ]

    def record(self, position: int) -> dict[str, Any]:
        """The whole stored row, without a feed's tokens."""
        piece = self.pieces[np.searchsorted(self._starts, position, "right") - 1]
        table = piece.read([name for name in piece.schema.names if name not in ("tokens", "user_turns")])
        return dict(table.slice(position - piece.start, 1).to_pylist(maps_as_pydicts="strict")[0])


def mask(truths: Any) -> Array:
    """An Arrow column of booleans for numpy, with null as false."""
    values: Array = truths.fill_null(False).to_numpy(zero_copy_only=False)
    return values

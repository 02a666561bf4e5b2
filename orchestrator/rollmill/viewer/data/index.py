"""The small columns of every trial, in memory, and the way from each to its evidence on disk."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollmill.query.tables import Tables, select_list
from rollmill.reducer.estimates import Array
from rollmill.reducer.layout import arm_names
from rollmill.reducer.records import ArmSummary
from rollmill.reducer.scan import BATCH_ROWS
from rollmill.store.manifest import CellRecord
from rollmill.store.results import Table

OUTCOMES = ("failed", "passed", "error")
FAILED, PASSED, ERROR = range(3)

_SHARED = ["position", "cell", "trial_id", "domain", "task_id", "repeat", "started_at", "cost_usd", "metadata"]
_SCORED = ["passed", "reward", "steps", "duration_s", "queued_s", "policy_version", "dropped", "metrics"]
_ENDING = ["failure", "stop_reason"]
_LISTS = ["difference_kinds", "difference_fields", "error_tools"]
_COLUMNS: dict[Table, list[str]] = {"trials": _SHARED + _SCORED + _ENDING + _LISTS, "errors": [*_SHARED, "kind"]}
_EVIDENCE = ("messages", "user_calls", "grade", "timeline", "traceback", "output", "record", "user_instructions")
_CODED = ("task_id", *_ENDING, "dropped")


class StoredTable(NamedTuple):
    """One run's trials or errors, and where they lie in the index."""

    tables: Tables
    name: Table
    start: int
    stored: Array
    """The position in the stored table of each of its rows in the index."""


class Index:
    """A position is a row here: a scored trial, or an attempt that ended in an error."""

    def __init__(self, runs: dict[str, Tables], arms: Sequence[ArmSummary]) -> None:
        self.names = arm_names({label: tables.run for label, tables in runs.items()})
        self._lines = {(arm.suite, arm.arm): line for line, arm in enumerate(arms)}
        self._forks = {arm.arm: line for line, arm in enumerate(arms) if arm.forked_from}
        """Beside other runs, their suite has another name."""
        self.stored_tables: list[StoredTable] = []
        parts: list[Any] = []
        current = []
        for number, (label, tables) in enumerate(runs.items()):
            for name, columns in _COLUMNS.items():
                query = f"SELECT {', '.join(columns)} FROM numbered.{name}"
                with tables.reader(query, size=BATCH_ROWS) as reader:
                    batches = chain([pa.RecordBatch.from_pylist([], reader.schema)], reader)
                    cells = tables.run.manifest.cells
                    part = pa.concat_tables(self._compact(batch, label, number, cells) for batch in batches)
                stored = part["position"].to_numpy()
                self.stored_tables.append(StoredTable(tables, name, sum(map(len, parts)), stored))
                parts.append(part.drop_columns("position"))
                current.append(np.ones(len(part), bool) if name == "trials" else np.isin(stored, _latest(tables)))
        self.table = pa.concat_tables(parts, promote_options="default").unify_dictionaries().combine_chunks()
        self.line: Array = self.table["line"].to_numpy()
        """Each position's place in the report's arms, or -1."""
        self.outcome: Array = self.table["outcome"].to_numpy()
        self.current = (self.line >= 0) & np.concatenate(current)
        """One position for each trial: its result or, without one, its latest error."""
        self.attempts, self.owners = self._earlier_attempts()
        """The positions of the other errors, and those of their trials."""
        del parts
        pa.default_memory_pool().release_unused()

    def _earlier_attempts(self) -> tuple[Array, Array]:
        attempts, owners, ids = [np.empty(0, np.intp)], [np.empty(0, np.intp)], self.table["trial_id"]
        for run in range(len(self.stored_tables) // len(_COLUMNS)):
            own = self.having("run", run) & (self.line >= 0)
            if len(earlier := np.flatnonzero(own & ~self.current)):
                trials = np.flatnonzero(own & self.current & mask(pc.is_in(ids, ids.take(earlier))))
                places = pc.index_in(ids.take(earlier), ids.take(trials))
                attempts.append(earlier[mask(places.is_valid())])
                owners.append(trials[places.drop_null().to_numpy()])
        return np.concatenate(attempts), np.concatenate(owners)

    def owner_of(self, attempt: int) -> int:
        return int(self.owners[np.searchsorted(self.attempts, attempt)])

    def keys(self, column: str) -> list[str]:
        """Those of a map column, the most common first."""
        counts = pa.chunked_array([chunk.keys for chunk in self.table[column].chunks], pa.string()).value_counts()
        return [row["values"] for row in sorted(counts.to_pylist(), key=lambda row: -row["counts"])]

    def column(self, name: str) -> Any:
        """Also `metrics.NAME` and `metadata.KEY`."""
        column, dot, key = name.partition(".")
        if not dot:
            return self.table[name]
        maps = self.table[column].combine_chunks()  # `pc.map_lookup` takes ten times as long.
        entries, places = np.flatnonzero(mask(pc.equal(maps.keys, key))), np.full(len(maps), -1)
        places[np.searchsorted(maps.offsets.to_numpy(), entries, "right") - 1] = entries
        return pa.chunked_array([maps.items.take(pa.array(places, mask=places < 0))])

    def _compact(self, batch: Any, label: str, run: int, cells: Sequence[CellRecord]) -> Any:
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        columns["line"] = self._lines_of(label, cells, columns.pop("cell"), columns.pop("domain"))
        columns["run"] = np.full(len(batch), run, np.int16)
        if "kind" in columns:
            columns["failure"], columns["outcome"] = columns.pop("kind"), np.full(len(batch), ERROR, np.int8)
        else:
            columns["outcome"] = columns.pop("passed").cast(pa.int8())
        return pa.table(columns | {name: columns[name].dictionary_encode() for name in _CODED if name in columns})

    def _lines_of(self, label: str, cells: Sequence[CellRecord], cell_of: Any, domain_of: Any) -> Array:
        coded = domain_of.dictionary_encode(null_encoding="encode")
        domains = coded.dictionary.to_pylist()
        pairs, pair_of = np.unique(coded.indices.to_numpy() * len(cells) + cell_of.to_numpy(), return_inverse=True)
        lines = []
        for pair in pairs.tolist():
            domain, cell = domains[pair // len(cells)], cells[pair % len(cells)]
            name = self.names[label, cell.arm]
            whole = self._lines.get((cell.suite, name), self._forks.get(name, -1))
            lines.append(self._lines.get((f"{cell.suite} ({domain})", name), whole))
        return np.array(lines, np.int32)[pair_of]

    def having(self, column: str, value: str | int) -> Array:
        """Whether each position has this value, or has it in its list."""
        values = self.column(column)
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
        rows = self.table.take(positions).to_pylist(maps_as_pydicts="strict")
        return [
            row | {"position": position, "outcome": OUTCOMES[row["outcome"]]}
            for row, position in zip(rows, positions.tolist(), strict=True)
        ]

    def row(self, position: int) -> dict[str, Any]:
        """The row's small columns, and the evidence that pages show."""
        tables, name, start, stored = next(table for table in reversed(self.stored_tables) if table.start <= position)
        # Not numbered.errors, which may scan every trial to find a domain.
        query = f"SELECT {select_list(name, _EVIDENCE)} FROM source.relabelled('source.{name}') WHERE position = ?"
        (row,) = tables.rows(query, [int(stored[position - start])])
        return row

    def read(self, positions: Array, columns: Collection[str]) -> Iterator[tuple[Array, Any]]:
        """Some stored columns of these sorted positions, a row group at a time. Each table comes with its positions."""
        for tables, name, start, stored in self.stored_tables:
            own = positions[slice(*np.searchsorted(positions, [start, start + len(stored)]))]
            own = own[np.argsort(stored[own - start], kind="stable")]  # A join may have reordered them.
            places = stored[own - start]
            query = f"SELECT COLUMNS(lambda name: name IN ?) FROM source.{name} WHERE position >= ? AND position < ?"
            for rows in tables.sources[name].row_groups if len(own) else ():
                part = slice(*np.searchsorted(places, [rows.start, rows.stop]))
                if part.start < part.stop:
                    with tables.reader(query, [list(columns), rows.start, rows.stop], size=len(rows)) as reader:
                        group = reader.read_all()
                    yield own[part], group.take(places[part] - rows.start)


def _latest(tables: Tables) -> list[int]:
    return [row["position"] for row in tables.rows("FROM source.latest")]


def mask(truths: Any) -> Array:
    """An Arrow column of booleans for numpy, with null as false."""
    values: Array = truths.fill_null(False).to_numpy(zero_copy_only=False)
    return values

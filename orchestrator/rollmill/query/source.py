"""Feeding a run's rows to DuckDB through pyarrow.

DuckDB's own Parquet reader does not verify page checksums, and would download an extension to reach object storage.
"""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from rollmill.store.reader import StoredRun
from rollmill.store.results import Table
from rollmill.store.schema import BULKY, METRIC_NAMES

_READ_ROWS = 1 << 15
"""Small columns are read about this many rows at a time. Bulky ones are read one row group at a time."""


class _Fragment:
    """A shard, or a batch of journaled rows. Its first row has the position `start`."""

    def __init__(self, run: StoredRun, table: Table, fragment: Any, start: int) -> None:
        self._run, self._table, self._fragment = run, table, fragment
        self._is_shard = isinstance(fragment, ds.ParquetFileFragment)
        sizes = [group.num_rows for group in fragment.row_groups] if self._is_shard else [fragment.count_rows()]
        self.bounds = list(accumulate(sizes, initial=start))
        """The position at which each row group starts, and then the end."""
        self.row_groups = range(len(sizes))

    def read(self, row_groups: range, schema: Any) -> Any:
        start, stop = self.bounds[row_groups.start], self.bounds[row_groups.stop]
        stored = [name for name in schema.names if name in self._fragment.physical_schema.names]
        table = self._read_stored(row_groups, stored) if stored else {}
        columns = {name: table[name] for name in stored} | {"position": np.arange(start, stop)}
        # A shard of an earlier format lacks the newer columns.
        arrays = [columns[f.name] if f.name in columns else pa.nulls(stop - start, f.type) for f in schema]
        return pa.Table.from_arrays(arrays, schema=schema)

    def _read_stored(self, row_groups: range, columns: list[str]) -> Any:
        fragment = self._fragment
        if not self._is_shard:
            return fragment.to_table(columns=columns)
        with self._run.reading(f"shard {self._table}/{fragment.path.rpartition('/')[2]}"), fragment.open() as file:
            # At half the cost of the fragment's own scanner.
            shard = pq.ParquetFile(file, metadata=fragment.metadata, page_checksum_verification=True)
            return shard.read_row_groups(row_groups, columns, use_threads=False)

    def has_metrics(self) -> bool:
        """A shard's footer says so, which spares most reports the column."""
        if "metrics" not in self._fragment.physical_schema.names:
            return False
        if not self._is_shard:
            return bool(self._read_stored(self.row_groups, ["metrics"])["metrics"].drop_null())
        footer = self._fragment.metadata
        column = [one.path for one in footer.schema].index(METRIC_NAMES)
        counts = (footer.row_group(group).column(column).statistics for group in self.row_groups)
        return any(count is None or count.num_values for count in counts)

    def row_groups_holding(self, positions: Any) -> list[int]:
        """Those with any of these sorted positions."""
        return list(np.flatnonzero(np.diff(np.searchsorted(positions, self.bounds))).tolist())

    def spans(self) -> Iterator[range]:
        """Consecutive row groups of about `_READ_ROWS` rows."""
        first = 0
        for stop in range(1, len(self.bounds)):
            if self.bounds[stop] - self.bounds[first] >= _READ_ROWS or stop == len(self.row_groups):
                yield range(first, stop)
                first = stop


class Source(ds.InMemoryDataset):  # type: ignore[misc]
    """One table as it is at this moment, with each row's `position` in shard and row order.

    It is a dataset only because DuckDB hands a query's columns and filter to a dataset's `scanner`.
    """

    def __init__(self, run: StoredRun, table: Table, failures: list[BaseException]) -> None:
        dataset = getattr(run, table)
        super().__init__([], dataset.schema.append(pa.field("position", pa.int64())))
        self._failures = failures
        self._fragments: list[_Fragment] = []
        self.row_count = 0
        for fragment in dataset.get_fragments():
            self._fragments.append(_Fragment(run, table, fragment, self.row_count))
            self.row_count = self._fragments[-1].bounds[-1]

    @property
    def row_groups(self) -> list[range]:
        """The positions in each row group, which is the least that can be read to get a transcript."""
        return [range(*part.bounds[group : group + 2]) for part in self._fragments for group in part.row_groups]

    def has_metrics(self) -> bool:
        return any(fragment.has_metrics() for fragment in self._fragments)

    def scanner(self, columns: list[str] | None = None, filter: Any = None) -> Any:
        schema = pa.schema(map(self.schema.field, columns)) if columns else self.schema
        # pyarrow's own scanner would read two million rows ahead, transcripts and all.
        return SimpleNamespace(to_reader=partial(pa.RecordBatchReader.from_batches, schema, self._scan(schema, filter)))

    def _scan(self, schema: Any, filter: Any) -> Iterator[Any]:
        try:
            for table in read_ahead(self._tables(schema, filter)):
                yield from table.to_batches()
        except (Exception, KeyboardInterrupt) as failure:
            self._failures.append(failure)  # DuckDB passes on only its text.
            raise

    def _tables(self, schema: Any, filter: Any) -> Iterator[Any]:
        # An expression does not list its fields, but its text names them all.
        tested = self._columns(set() if filter is None else {"position", *re.findall(r"\w+", str(filter))})
        needed = self._columns({*schema.names, *tested.names})
        if BULKY.isdisjoint(needed.names):
            reads = ((fragment, span) for fragment in self._fragments for span in fragment.spans())
        else:
            reads = ((fragment, range(group, group + 1)) for fragment, group in self._candidates(filter, tested))
        for fragment, span in reads:
            table = fragment.read(span, needed)
            yield (table if filter is None else table.filter(filter)).select(schema.names)

    def _candidates(self, filter: Any, tested: Any) -> Iterator[tuple[_Fragment, int]]:
        """The row groups that may match, so that fetching one trial reads no other row group's transcripts."""
        by_position = tested.names == ["position"]  # Needs no shard, so is tested once for them all.
        matches = _matching(pa.table({"position": np.arange(self.row_count)}), filter) if by_position else None
        for fragment in self._fragments:
            if tested.names and not by_position and BULKY.isdisjoint(tested.names):
                matches = _matching(fragment.read(fragment.row_groups, tested), filter)
            groups = fragment.row_groups if matches is None else fragment.row_groups_holding(matches)
            yield from ((fragment, group) for group in groups)

    def _columns(self, names: set[str]) -> Any:
        return pa.schema(field for field in self.schema if field.name in names)


def read_ahead(batches: Iterator[Any]) -> Iterator[Any]:
    """A thread makes the next batch while the caller works on this one."""
    with ThreadPoolExecutor(1) as reader:
        upcoming = reader.submit(next, batches, None)
        while (batch := upcoming.result()) is not None:
            upcoming = reader.submit(next, batches, None)
            yield batch


def _matching(table: Any, filter: Any) -> Any:
    return np.sort(table.filter(filter)["position"].to_numpy())

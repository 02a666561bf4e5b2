"""Feeding a run's rows to DuckDB through pyarrow.

DuckDB's own Parquet reader does not verify page checksums, and would download an extension to reach object storage.
"""

import re
from collections.abc import Iterator, Sequence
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
from rollmill.store.schema import BULKY

_READ_ROWS = 1 << 17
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

    def row_groups_matching(self, filter: Any, tested: Any) -> Sequence[int]:
        positions = self.read(self.row_groups, tested).filter(filter)["position"].to_numpy()
        return list(np.unique(np.searchsorted(self.bounds, positions, "right") - 1).tolist())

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

    def scanner(self, columns: list[str] | None = None, filter: Any = None) -> Any:
        schema = pa.schema(map(self.schema.field, columns)) if columns else self.schema
        # pyarrow's own scanner would read two million rows ahead, transcripts and all.
        return SimpleNamespace(to_reader=partial(pa.RecordBatchReader.from_batches, schema, self._scan(schema, filter)))

    def _scan(self, schema: Any, filter: Any) -> Iterator[Any]:
        tables = self._tables(schema, filter)
        try:
            with ThreadPoolExecutor(1) as reader:
                upcoming = reader.submit(next, tables, None)
                while (table := upcoming.result()) is not None:
                    upcoming = reader.submit(next, tables, None)
                    yield from table.to_batches()
        except (Exception, KeyboardInterrupt) as failure:
            self._failures.append(failure)  # DuckDB passes on only its text.
            raise

    def _tables(self, schema: Any, filter: Any) -> Iterator[Any]:
        # An expression does not list its fields, but its text names them all.
        tested = set() if filter is None else {"position", *re.findall(r"\w+", str(filter))}
        needed = self._columns({*schema.names, *tested})
        for fragment in self._fragments:
            spans = fragment.spans()
            if not BULKY.isdisjoint(needed.names):
                groups: Sequence[int] = fragment.row_groups
                if tested and BULKY.isdisjoint(tested):  # Fetching one trial reads no other row group's transcripts.
                    groups = fragment.row_groups_matching(filter, self._columns(tested))
                spans = (range(group, group + 1) for group in groups)
            for span in spans:
                table = fragment.read(span, needed)
                yield (table if filter is None else table.filter(filter)).select(schema.names)

    def _columns(self, names: set[str]) -> Any:
        return pa.schema(field for field in self.schema if field.name in names)

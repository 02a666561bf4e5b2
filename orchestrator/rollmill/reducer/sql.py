"""A user's SQL on a run. Answers are streamed, so they may be larger than memory."""

from collections.abc import Callable, Iterator
from typing import Any

import duckdb
import msgspec
import pyarrow as pa
from rich.cells import cell_len

from rollmill.query.tables import open_tables
from rollmill.reducer.formats.documents import csv_text
from rollmill.reducer.formats.tables import one_line
from rollmill.reducer.formats.terminal import padded
from rollmill.store.reader import StoredRun
from rollmill_envs.errors import InputError
from rollmill_envs.hints import check_choice

TABLE_ROWS = 1000
_encode = msgspec.json.Encoder(decimal_format="number").encode


def answer(run: StoredRun, query: str, format: str) -> Iterator[str]:
    """The result of a query on the run's views, as pieces of text."""
    check_choice("format", format, _WRITERS)
    try:
        with open_tables(run) as tables, tables.reader(query) as reader:
            if reader.schema.names:
                yield from _WRITERS[format](reader.schema.names, _rows(reader))
    except (duckdb.Error, OSError, pa.ArrowInvalid) as error:
        raise InputError(f"{error}\n`SHOW TABLES` lists the tables, and `DESCRIBE trials` the columns.") from error


def _rows(reader: Any) -> Iterator[tuple[Any, ...]]:
    for batch in reader:
        yield from zip(*(column.to_pylist(maps_as_pydicts="strict") for column in batch.columns), strict=True)


def _flattened(value: Any) -> Any:
    return _encode(value).decode() if isinstance(value, list | dict) else value


def _table(names: list[str], rows: Iterator[tuple[Any, ...]]) -> Iterator[str]:
    def cell(value: Any) -> str:
        text = "NULL" if value is None else str(round(value, 9) if isinstance(value, float) else _flattened(value))
        return one_line(text if len(text) <= 80 else f"{text[:79]}…")

    lines = [[cell(name) for name in names]]
    lines += ([cell(value) for value in row] for _, row in zip(range(TABLE_ROWS), rows, strict=False))
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    yield from ("  ".join(map(padded, line, widths)).rstrip() + "\n" for line in lines)
    if next(rows, None):
        yield f"These are the first {TABLE_ROWS:,} rows. --format csv gives them all.\n"


def _csv(names: list[str], rows: Iterator[tuple[Any, ...]]) -> Iterator[str]:
    yield csv_text([names])
    yield from (csv_text([[_flattened(value) for value in row]]) for row in rows)


def _objects(names: list[str], rows: Iterator[tuple[Any, ...]]) -> Iterator[str]:
    return (_encode(dict(zip(names, row, strict=True))).decode() for row in rows)


def _jsonl(names: list[str], rows: Iterator[tuple[Any, ...]]) -> Iterator[str]:
    return (f"{text}\n" for text in _objects(names, rows))


def _json(names: list[str], rows: Iterator[tuple[Any, ...]]) -> Iterator[str]:
    yield "["
    yield from (f"{',' if index else ''}\n{text}" for index, text in enumerate(_objects(names, rows)))
    yield "\n]\n"


_WRITERS: dict[str, Callable[[list[str], Iterator[tuple[Any, ...]]], Iterator[str]]] = {
    "table": _table,
    "csv": _csv,
    "json": _json,
    "jsonl": _jsonl,
}

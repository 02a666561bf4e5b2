"""Writing, checking and salvaging Parquet shards. A shard's name ends in the CRC-32 of its bytes."""

import io
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.store.folder import Folder
from rollmill.store.results import SALVAGED, TABLES, Table, shard_names
from rollmill.store.schema import BULKY, ERRORS, METRIC_NAMES, POOL, TRIALS, to_table
from rollmill_workers.rows import Attempt, Row

SCHEMAS = {"trials": TRIALS, "errors": ERRORS}
UNREADABLE = (OSError, pa.ArrowException)

_ROW_GROUP_BYTES = 8 << 20
"""Small enough that fetching one transcript is quick."""
_CHUNK_BYTES = 1 << 20
"""Rows become columns so many at a time, since that takes several times their size."""
_ROW_BYTES = 500
"""Roughly what a row holds beside its messages."""


def row_groups(records: Iterable[Attempt], table: Table) -> Iterator[Any]:
    chunks: list[Any] = []
    chunk: list[Attempt] = []
    size = converted = 0
    for record in records:
        chunk.append(record)
        size += len(record.messages) + len(record.record or b"") + _ROW_BYTES
        size += len(record.grade) if isinstance(record, Row) else 0  # it holds the state that differs
        if size >= min(converted + _CHUNK_BYTES, _ROW_GROUP_BYTES):
            chunks.append(to_table(chunk, SCHEMAS[table]))
            chunk, converted = [], size
        if size >= _ROW_GROUP_BYTES:
            yield pa.concat_tables(chunks)
            chunks, size, converted = [], 0, 0
    if chunk:
        chunks.append(to_table(chunk, SCHEMAS[table]))
    if chunks:
        yield pa.concat_tables(chunks)


def publish_shard(folder: Folder, table: Table, number: int, groups: Iterable[Any]) -> int:
    """Publish Arrow tables as one shard, and count its rows. Without rows there is no file."""
    data, rows = encode_shard(table, groups)
    if rows:
        folder.publish(shard_name(table, number, data), data)
    return rows


def encode_shard(table: Table, groups: Iterable[Any]) -> tuple[bytes, int]:
    schema, sink, rows = SCHEMAS[table], io.BytesIO(), 0
    small = [name for name in schema.names if name not in BULKY]
    with pq.ParquetWriter(
        sink,
        schema,
        compression="zstd",
        memory_pool=POOL,
        use_dictionary=[name for name in small if name != "trial_id"],
        write_statistics=[*small, METRIC_NAMES],
        write_page_checksum=True,
        write_batch_size=64,  # a page ends only between batches, and 1,024 transcripts make a very large one
    ) as writer:
        for group in groups:
            writer.write_table(group)
            rows += len(group)
    POOL.release_unused()
    return sink.getvalue(), rows


def shard_name(table: Table, number: int, data: bytes) -> str:
    return f"{table}/{number:08}{_suffix(data)}"


def _suffix(data: bytes) -> str:
    return f"-{zlib.crc32(data):08x}.parquet"


def matches_name(name: str, data: bytes) -> bool:
    return name.endswith(_suffix(data))


def salvage(folder: Folder, table: Table, number: int, name: str, data: bytes) -> str:
    """Move a damaged shard to `damaged/`, publish its intact row groups again, and say what happened."""
    intact = []
    with suppress(*UNREADABLE):
        shard = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
        for index in range(shard.num_row_groups):
            with suppress(*UNREADABLE, ValueError):
                intact.append(shard.read_row_group(index).cast(SCHEMAS[table]))
    aside = f"damaged/{name.replace('/', '-')}.damaged"
    folder.publish(aside, data)
    # The rows wait outside the table until the damaged shard has gone: a crash neither loses nor doubles them.
    salvaged, rows = encode_shard(table, intact)
    if rows:
        folder.publish(f"{SALVAGED}/{table}-{number}", salvaged)
    folder.remove(name)
    finish_salvage(folder)
    kept = f"shard {name} is damaged and was moved to {aside}; {rows} intact rows are kept"
    return f"{kept}, and its other trials run again" if table == "trials" else kept


def finish_salvage(folder: Folder) -> None:
    for table in TABLES:
        for waiting in folder.names(SALVAGED):
            if match := re.fullmatch(rf"{SALVAGED}/{table}-(\d+)", waiting):
                if int(match[1]) not in shard_names(folder, table):
                    data = folder.read(waiting)
                    folder.publish(shard_name(table, int(match[1]), data), data)
                folder.remove(waiting)

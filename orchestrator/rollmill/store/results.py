"""Results as the journal holds them until their shard is published."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

import msgspec

from rollmill.store.folder import Folder
from rollmill.store.log import read_files
from rollmill_workers.frames import as_packed
from rollmill_workers.rows import ErrorRow, Row

Table = Literal["trials", "errors"]
TABLES: tuple[Table, ...] = ("errors", "trials")
SALVAGED = "journal/salvaged"
"""The intact rows of a damaged shard, on their way back to its table."""


class Results(msgspec.Struct):
    trials: list[Row] = []
    errors: list[ErrorRow] = []


_decode = msgspec.msgpack.Decoder(Results).decode
_decode_rows = msgspec.msgpack.Decoder(list[Row]).decode


def decode_results(payload: memoryview) -> Results:
    return Results(_decode_rows(packed.unpacked())) if (packed := as_packed(payload)) else _decode(payload)


def read_results(
    folder: Folder, names: Iterable[str], on_damage: Callable[[str], None] | None = None
) -> Iterator[Results]:
    return map(decode_results, read_files(folder, names, on_damage))


def shard_names(folder: Folder, table: Table) -> dict[int, str]:
    """Shards by number. Shard N replaces results segment N, which is why no row is ever seen twice."""
    matches = (re.fullmatch(rf"{table}/(\d+)-[0-9a-f]{{8}}\.parquet", name) for name in folder.names(table))
    return {int(match[1]): match[0] for match in matches if match}

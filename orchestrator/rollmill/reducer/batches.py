"""Some columns of a run's dataset, in order and in bounded memory."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from rollmill.store.shards import UNREADABLE
from rollmill_envs.errors import InputError


def batches(dataset: Any, columns: list[str], rows: int) -> Iterator[Any]:
    """Batches of about `rows` rows. A thread reads one ahead, whereas a dataset's scanner runs far ahead."""
    pending = _joined(dataset, columns, rows)
    with ThreadPoolExecutor(1) as reader:
        upcoming = reader.submit(next, pending, None)
        while (batch := upcoming.result()) is not None:
            upcoming = reader.submit(next, pending, None)
            yield batch


def _joined(dataset: Any, columns: list[str], rows: int) -> Iterator[Any]:
    held, count = [], 0
    for fragment in dataset.get_fragments():
        for batch in _read(fragment, dataset.schema, columns, rows):
            held.append(batch)
            count += len(batch)
            if count >= rows:
                yield pa.concat_batches(held)
                held, count = [], 0
    if count:
        yield pa.concat_batches(held)


def _read(fragment: Any, schema: Any, columns: list[str], rows: int) -> Iterator[Any]:
    try:
        if isinstance(fragment, ds.ParquetFileFragment) and fragment.physical_schema.equals(schema):
            # At half the scanner's cost, which is mostly per row group.
            with fragment.open() as file:
                shard = pq.ParquetFile(file, metadata=fragment.metadata, page_checksum_verification=True)
                yield from shard.iter_batches(rows, columns=columns, use_threads=False)
        else:
            yield from fragment.to_batches(schema, columns, batch_size=rows)
    except UNREADABLE as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"Cannot read {fragment.path} ({cause}). If it is damaged, `rollmill resume` runs its trials again."
        ) from error

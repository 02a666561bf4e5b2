"""Claiming a run directory, and writing a whole run at once."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice

from rollmill.store.folder import Folder, clear_staging, open_folder
from rollmill.store.images import ImageWriter
from rollmill.store.lock import Lock, lock_for
from rollmill.store.manifest import Manifest, read_manifest, write_manifest
from rollmill.store.recovery import seal
from rollmill.store.results import Table
from rollmill_envs.errors import InputError
from rollmill_workers.rows import Attempt, ErrorRow, Row

_SHARD_ROWS = 100_000


@contextmanager
def claim(folder: Folder) -> Iterator[Lock]:
    """Hold the run's lock. The directory may be new, or hold a run, or hold files that do not clash with one."""
    lock = lock_for(folder)
    try:
        if read_manifest(folder) is None and (clash := _clash(folder, lock)):
            raise InputError(
                f"{folder.location} has {clash} but no run.json: choose another --out, or restore run.json"
            )
        lock.acquire()
    except OSError as error:
        raise InputError(f"cannot write to {folder.location}: {error}") from error
    try:
        if lock.took_over and read_manifest(folder):
            seal(folder)
        clear_staging(folder)
        yield lock
    finally:
        with suppress(OSError):
            lock.release()


def _clash(folder: Folder, lock: Lock) -> str | None:
    """What a new run would overwrite, or take for its own. It writes `run.json` before any of these."""
    for directory in ("trials", "errors", "journal"):
        if folder.names(directory):
            return f"files in {directory}/"
    for name in ("tasks.json", "spend.json", "spend-reported.json", "progress.json"):
        with suppress(FileNotFoundError):
            folder.read(name)
            return f"a file named {name}"
    return "a file named lock" if lock.is_foreign() else None


def write_run(
    location: str | os.PathLike[str], manifest: Manifest, rows: Iterable[Row], errors: Iterable[ErrorRow] = ()
) -> None:
    """Store a new run whose results are already known."""
    from rollmill.store.shards import publish_shard, row_groups

    folder = open_folder(location)
    with claim(folder):
        if read_manifest(folder):
            raise InputError(f"{folder.location} already holds a run: choose another --out")
        write_manifest(folder, manifest)
        images = ImageWriter(folder)

        def stored(row: Attempt) -> Attempt:
            row.messages = row.messages and images.take_from(row.messages)
            return row

        tables: dict[Table, Iterator[Attempt]] = {"trials": map(stored, rows), "errors": map(stored, errors)}
        for table, records in tables.items():
            number = 1
            while publish_shard(folder, table, number, row_groups(islice(records, _SHARD_ROWS), table)):
                number += 1

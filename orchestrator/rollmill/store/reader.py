"""Reading a run, finished or not, without disturbing the process that may be writing it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from rollmill.progress import Progress
from rollmill.store.folder import open_folder
from rollmill.store.lock import Holder, lock_for
from rollmill.store.log import segments
from rollmill.store.manifest import read_manifest
from rollmill.store.results import Table, read_results, shard_names
from rollmill_envs.errors import InputError


class StoredRun:
    """A run directory. Each use of `trials` or `errors` shows the run as it is at that moment."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.folder = open_folder(location)
        self.location = self.folder.location
        manifest = read_manifest(self.folder)
        if manifest is None:
            raise InputError(f"{self.location} is not a run: it has no run.json")
        self.manifest = manifest

    @property
    def trials(self) -> Any:
        """A pyarrow dataset with one row for each scored trial."""
        return self._dataset("trials")

    @property
    def errors(self) -> Any:
        """A pyarrow dataset with one row for each attempt that ended in an error."""
        return self._dataset("errors")

    def holder(self) -> Holder | None:
        """The live process that is working on the run."""
        return lock_for(self.folder).holder()

    def progress(self) -> Progress | None:
        """What the last process on the run said of it."""
        try:
            return msgspec.json.decode(self.folder.read("progress.json"), type=Progress)
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    @contextmanager
    def reading(self, what: str = "a shard") -> Iterator[None]:
        """Damage inside a shard shows only when its rows are read. This turns it into a message."""
        from rollmill.store.shards import UNREADABLE

        try:
            yield
        except UNREADABLE as error:
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"{what} of {self.location} is damaged or out of reach ({cause}): "
                "`rollmill resume` sets a damaged shard aside and runs its trials again"
            ) from error

    def _dataset(self, table: Table) -> Any:
        import pyarrow.dataset as ds

        from rollmill.store.shards import SCHEMAS, row_groups

        # The journal comes first: a segment that is committed meanwhile then shows up as its shard.
        journaled = {}
        for number, names in segments(self.folder, "results").items():
            try:
                records = (record for results in read_results(self.folder, names) for record in getattr(results, table))
                journaled[number] = list(row_groups(records, table))
            except FileNotFoundError:
                continue
        shards = shard_names(self.folder, table)
        pending = [group for number, groups in journaled.items() if number not in shards for group in groups]

        files, root = self.folder.arrow("")
        stored = ds.dataset(
            [f"{root.rstrip('/')}/{name}" for name in shards.values()],
            SCHEMAS[table],
            format=ds.ParquetFileFormat(page_checksum_verification=True),
            filesystem=files,
        )
        for name, fragment in zip(shards.values(), stored.get_fragments(), strict=True):
            with self.reading(f"shard {name}"):
                fragment.ensure_complete_metadata()
        return ds.dataset([stored, ds.dataset(pending, SCHEMAS[table])]) if pending else stored

"""Getting a sweep's files to a worker whose machine does not have them, and checking that its code is the driver's."""

import io
import os
import tarfile
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

import rollmill_envs
import rollmill_tasks
import rollmill_workers
from rollmill_envs.digest import digest, tree_digest
from rollmill_envs.disk.fixture import read_from
from rollmill_envs.disk.scratch import remove_tree
from rollmill_envs.disk.tree import link_target
from rollmill_workers.job import Job


def code_version() -> str:
    """The release, and a digest of the code that workers run: two builds of one release may differ."""
    folders = [Path(package.__path__[0]) for package in (rollmill_envs, rollmill_tasks, rollmill_workers)]
    if (orchestrator := find_spec("rollmill")) and orchestrator.origin:
        folders.append(Path(orchestrator.origin).with_name("store"))  # they encode shards with it
    return f"{version('rollmill')}+{digest([tree_digest(folder, '.py') for folder in folders])[:8]}"


def stamp(files: Iterable[str], exact: Iterable[str] = ()) -> str | None:
    """It changes when any of the files does. None when one cannot be seen."""
    try:
        statuses = [*map(os.stat, files), *map(os.lstat, exact)]
        return digest([(status.st_size, status.st_mtime_ns) for status in statuses])
    except OSError:
        return None


@dataclass(frozen=True, repr=False)
class Secrets:
    """What goes straight from the driver's memory to a worker's."""

    keys: dict[str, str]
    variables: dict[str, str]

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)


@dataclass(frozen=True)
class Bundle:
    """The files that a sweep's suites need, as the driver saw them at the start."""

    files: list[str]
    stamp: str | None
    data_home: str
    fixtures: list[str]
    """The databases and folders in the suites' states."""
    exact: dict[str, str]
    """Those and all that they hold, with where each really lies. They keep their modes and links."""

    @property
    def on_disk(self) -> bool:
        """This machine has the same files at the same paths, so nothing needs unpacking."""
        return stamp(self.files, self.exact.values()) == self.stamp

    def pack(self) -> bytes:
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
            for file in self.files:
                if file not in self.exact:
                    tar.add(file, recursive=False)
            for name, file in self.exact.items():
                tar.dereference = not os.path.islink(file)  # Otherwise two names of one file would become a hard link.
                tar.add(file, name, recursive=False, filter=partial(self._with_inner_link, name))
        return archive.getvalue()

    def _with_inner_link(self, name: str, member: tarfile.TarInfo) -> tarfile.TarInfo:
        if member.issym():
            folder = max((path for path in self.fixtures if name.startswith(f"{path}/")), key=len)
            member.linkname = link_target(Path(self.exact[folder]), name[len(folder) + 1 :])
        return member

    def _unpacked(self, member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo:
        safe = tarfile.data_filter(member, folder)
        return safe.replace(mode=member.mode & 0o777) if f"/{member.name}" in self.exact else safe

    def unpack(self, archive: bytes, scratch: Path, job: Job) -> Job:
        """Lay the files out under `scratch` as they lie on the driver, once per machine, and point the job there."""
        root = scratch / f"rollmill-files-{digest([self.files, self.stamp])}"
        if not root.exists():
            staging = Path(tempfile.mkdtemp(dir=scratch))
            with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
                tar.extraction_filter = self._unpacked  # Debian 12's Python has no `filter=`.
                tar.extractall(staging)
            try:
                staging.rename(root)
            except OSError:  # another worker came first
                remove_tree(staging)
        read_from(root, self.fixtures)

        def moved(value: Any) -> Any:
            if isinstance(value, list):
                return [moved(item) for item in value]
            bundled = isinstance(value, str) and value.startswith("/") and os.path.exists(f"{root}{value}")
            return f"{root}{value}" if bundled and value != "/" else value

        os.environ["ROLLMILL_DATA"] = moved(self.data_home)

        def relocated(ref: Any) -> Any:
            options = {name: moved(value) for name, value in ref.options.items()}
            return replace(ref, use=moved(ref.use), root=moved(ref.root), options=options)

        cells = (replace(cell, source=relocated(cell.source), strategy=relocated(cell.strategy)) for cell in job.cells)
        return replace(job, cells=tuple(cells))

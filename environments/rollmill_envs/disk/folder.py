"""A folder as state."""

import os
import stat
from array import array
from pathlib import Path

from rollmill_envs.disk.files import leads_out
from rollmill_envs.disk.fixture import Copy, Fixture, Limit, Original, beside_caller
from rollmill_envs.disk.tree import Tree, copy_for_reading, version_of
from rollmill_envs.errors import InputError
from rollmill_envs.state.edits import Edits, Place


class Folder(Fixture):
    """A folder in a suite's state. `db[name]` is the `Path` of the trial's own copy, which is made on first use.

    Args:
        path: Relative to the suite's file. The folder is only ever read.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = beside_caller(path)
        self._refuse_unless(self.path.is_dir(), "folder")

    def _read(self) -> Original:
        return _read(self.path)

    def copy(self, folder: Path) -> Copy:
        tree = self.original
        assert isinstance(tree, Tree)
        return _FolderCopy(tree, folder / self._path.name)


def _read(path: Path) -> Tree:
    try:
        tree = Tree(path)
        for name, status in tree.entries.items():
            file = f"{tree.root}/{name}"
            if stat.S_ISLNK(status.st_mode) and leads_out(file, tree.root):
                raise InputError(
                    f"{file} is a link to {os.readlink(file)}, outside the folder, so trials would share what it "
                    "leads to. Put a copy in its place, or remove it."
                )
            if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                raise InputError(f"{file} is a pipe, a socket or a device, which cannot be copied. Remove it.")
    except OSError as error:
        raise InputError(f"The folder {path} cannot be read: {error}") from error
    return tree


class FolderForReading(Copy):
    def __init__(self, path: Path) -> None:
        self.path = path

    def value(self) -> Path:
        return self.path

    def changes(self, name: str, limit: Limit) -> dict[Place, Edits]:
        return {}

    def copy(self, folder: Path) -> Copy:
        copy_for_reading(self.path, folder / self.path.name)
        return FolderForReading(folder / self.path.name)


class _FolderCopy(FolderForReading):
    def __init__(self, tree: Tree, path: Path) -> None:
        super().__init__(path)
        self._tree = tree
        tree.copy(path)
        self._inodes = array("Q", (os.lstat(f"{path}/{name}").st_ino for name in tree.entries))
        os.utime(path.parent)
        self._copied_at = path.parent.stat().st_ctime_ns

    def changes(self, name: str, limit: Limit) -> dict[Place, Edits]:
        inodes = dict(zip(self._tree.entries, self._inodes, strict=True))

        def untouched(entry: str, status: os.stat_result) -> bool:
            """Any write sets the ctime, and no program can set it back."""
            is_old = inodes.get(entry) == status.st_ino and status.st_ctime_ns < self._copied_at
            return is_old and version_of(status) == version_of(self._tree.entries[entry])

        return {(name,): self._tree.changes(self.path, untouched)}

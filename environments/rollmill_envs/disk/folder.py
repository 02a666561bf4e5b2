"""A folder as state."""

import os
import stat
from array import array
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from rollmill_envs.disk.files import leads_out, walk
from rollmill_envs.disk.fixture import Copy, Fixture, Limit, Original, beside_caller
from rollmill_envs.disk.tree import Modes, Tree, copy_for_reading, version_of
from rollmill_envs.errors import InfrastructureError, InputError
from rollmill_envs.state.edits import Edits, Place

_WRITE = 0o222


class Folder(Fixture):
    """A folder in a suite's state. `db[name]` is the `Path` of the trial's own copy, which is made on first use.

    Args:
        path: Relative to the suite's file. The folder is only ever read.
        exclude: Patterns of paths within it that copies leave out, such as ".venv".
    """

    def __init__(self, path: str | os.PathLike[str], *, exclude: Iterable[str] = ()) -> None:
        self._path = beside_caller(path)
        self._refuse_unless(self.path.is_dir(), "folder")
        patterns = list(exclude) if isinstance(exclude, Iterable) and not isinstance(exclude, str) else [exclude]
        if not all(isinstance(one, str) and one and not os.path.isabs(one) for one in patterns):
            raise InputError(f'exclude takes patterns of paths within the folder, such as [".venv"], not {exclude!r}.')
        self.exclude = tuple(map(os.path.normpath, patterns))

    def _read(self) -> Original:
        try:
            tree = Tree(self.path, self.exclude)
            if problem := _uncopyable(tree):
                name, why = problem
                raise InputError(
                    f"{tree.root}/{name} {why}. Remove it, or leave it out with Folder(..., exclude=[{name!r}])."
                )
        except OSError as error:
            raise InputError(f"The folder {self.path} cannot be read: {error}") from error
        return tree

    def copy(self, folder: Path) -> Copy:
        tree = self.original
        assert isinstance(tree, Tree)
        return _FolderCopy(tree, folder / self._path.name)


def _uncopyable(tree: Tree) -> tuple[str, str] | None:
    """An entry whose copies would not be apart from each other and from the original, and why."""
    for name, status in tree.entries.items():
        file = f"{tree.root}/{name}"
        if stat.S_ISDIR(status.st_mode):
            if f"{name}/pyvenv.cfg" in tree.entries and f"{name}/bin/activate" in tree.entries:
                return name, "is a virtual environment, whose copies would still run, and install into, the original"
        elif stat.S_ISLNK(status.st_mode):
            if leads_out(file, tree.root):
                return name, f"is a link to {os.readlink(file)}, outside the folder, which trials would share"
        elif not stat.S_ISREG(status.st_mode):
            return name, "is a pipe, a socket or a device, which cannot be copied"
        elif os.path.basename(name) == ".git" and (text := Path(file).read_bytes()).startswith(b"gitdir: "):
            target = os.fsdecode(text.removeprefix(b"gitdir: ").strip())
            if os.path.isabs(target) or leads_out(os.path.join(os.path.dirname(file), target), tree.root):
                return name, f"points git to {target}, which trials would share (a clone has a history of its own)"
    return None


def _common_write_bits(tree: Tree) -> int | None:
    """Those of all entries that anyone may read and someone may write. They only tell how the files were made."""
    modes = [tree.root.stat().st_mode, *(one.st_mode for one in tree.entries.values() if not stat.S_ISLNK(one.st_mode))]
    found = {mode & _WRITE for mode in modes if mode & stat.S_IROTH} - {0}
    return modes[0] & _WRITE if found <= {modes[0] & _WRITE} else None


def modes_of_a_copy(tree: Tree, write_bits: int) -> Modes:
    """`write_bits` are those that a new file gets where the copy is used."""
    return partial(_as_if_made_here, _common_write_bits(tree), write_bits)


def _as_if_made_here(common: int | None, here: int, mode: int) -> int:
    """Otherwise a tool could not edit a write-protected fixture, and writing a file anew would change its mode."""
    return stat.S_IMODE(mode & ~_WRITE | here if mode & stat.S_IROTH and mode & _WRITE == common else mode)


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
        self._modes = modes_of_a_copy(tree, path.parent.stat().st_mode & _WRITE)
        tree.copy(path, self._modes)
        self._inodes = array("Q", (os.lstat(f"{path}/{name}").st_ino for name in tree.entries))
        os.utime(path.parent)
        self._copied_at = path.parent.stat().st_ctime_ns

    def changes(self, name: str, limit: Limit) -> dict[Place, Edits]:
        if not self.path.parent.exists():
            raise InfrastructureError(f"Something removed the temporary folder that held db[{name!r}].")
        tree = self._tree
        inodes = dict(zip(tree.entries, self._inodes, strict=True))

        def untouched(entry: str, status: os.stat_result) -> bool:
            """Any write or chmod sets the ctime, and no program can set it back."""
            is_old = inodes.get(entry) == status.st_ino and status.st_ctime_ns < self._copied_at
            return is_old and version_of(status)[1:] == version_of(tree.entries[entry])[1:]

        return {(name,): tree.edits(self.path, walk(self.path), tree.entries, untouched, self._modes)}

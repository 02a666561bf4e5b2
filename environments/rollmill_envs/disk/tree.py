"""A tree of files as it was given: its identity, copies of it, and how a copy has come to differ from it."""

import os
import stat
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from rollmill_envs.digest import digest
from rollmill_envs.disk import git_index
from rollmill_envs.disk.files import content_of, copy_file, extents, is_too_deep, leads_out, printable, reading, walk
from rollmill_envs.disk.fixture import Original, edited_meanwhile
from rollmill_envs.state.edits import Content, Edits
from rollmill_envs.state.values import MISSING

_TEXT_IN_ALL = 512 << 10
"""Bytes of text that each side of a tree's differences shows."""
_MOST_HOLES = 64 << 20
_NOWHERE = "(a link that led out of the folder)"

Entry = tuple[str, os.stat_result]
Modes = Callable[[int], int]
"""The permissions of an entry's copy, from the entry's mode."""


def version_of(status: os.stat_result) -> tuple[int, ...]:
    return status.st_mode, status.st_size, status.st_mtime_ns


class _Rows:
    """Describes entries as a grade stores them."""

    def __init__(self, root: Path, *, own: bool, text: int = _TEXT_IN_ALL, modes: Modes = stat.S_IMODE) -> None:
        self._root, self._own, self.text, self._modes = root, own, text, modes
        self._linked: dict[int, Content] = {}
        """So that a file with very many names is read once."""

    def row(self, name: str, status: os.stat_result) -> dict[str, Any]:
        path, kind, mode = f"{self._root}/{name}", status.st_mode, f"{self._modes(status.st_mode):03o}"
        if stat.S_ISLNK(kind):
            return {"type": "link", "target": printable(link_target(self._root, name))}
        if stat.S_ISREG(kind):
            return {"type": "file", "mode": mode, "content": self._content(path, status)}
        if not stat.S_ISDIR(kind):
            return {"type": "special", "mode": mode}
        unread = {"content": Content(uuid4().hex, "(too deep to read)")} if is_too_deep(name) else {}
        return {"type": "folder", "mode": mode, **unread}

    def _content(self, path: str, status: os.stat_result) -> Content:
        content = self._linked.get(status.st_ino) if status.st_nlink > 1 else None
        if content is None:
            with reading(path, status, own=self._own) as file:
                content = git_index.content_of(path, file, status.st_size) or content_of(
                    file, status.st_size, as_text=self.text > 0
                )
            if status.st_nlink > 1:
                self._linked[status.st_ino] = content
        return content

    def keep(self, row: Any) -> None:
        self.text -= len(str(row.get("content", ""))) if row is not MISSING else 0


def link_target(root: Path, name: str) -> str:
    """One that gets into the tree from outside, as an absolute path does, is made to stay within it and any copy."""
    target = os.readlink(link := f"{root}/{name}")
    from_outside = os.path.normpath(os.path.join(os.path.dirname(name), target)).split("/")[0] in ("", "..")
    if from_outside and not leads_out(link, root):
        return os.path.relpath(os.path.realpath(link), os.path.dirname(link))
    return target


class Tree(Original):
    """It is only ever read."""

    def __init__(self, root: Path, exclude: Sequence[str] = ()) -> None:
        self.root, self._exclude = root.resolve(), exclude
        self.entries = dict(walk(self.root, own=False, exclude=exclude))
        self._digests = {name: self._digest(name, status) for name, status in self.entries.items()}
        self.digest = digest({printable(name): one for name, one in self._digests.items()})
        self.size = sum(max(status.st_blocks * 512, 4096) for status in self.entries.values())

    def _digest(self, name: str, status: os.stat_result) -> str:
        """Of modes, only what git keeps counts: the rest depends on who checked the files out."""
        row = _Rows(self.root, own=False, text=0).row(name, status)
        file = [row["content"].compared, bool(status.st_mode & stat.S_IXUSR)] if row["type"] == "file" else None
        return digest([row["type"], row.get("target"), file])

    def is_current(self) -> bool:
        try:
            now = {name: version_of(status) for name, status in walk(self.root, own=False, exclude=self._exclude)}
        except OSError:
            return False
        return now == {name: version_of(status) for name, status in self.entries.items()}

    def copy(self, target: Path, modes: Modes = stat.S_IMODE) -> None:
        """With its modes, times and links. Special files are left out."""
        _copy(self.root, map(self._unedited, self.entries), target, modes, own=False)

    def edits(
        self,
        root: Path,
        found: Iterable[Entry],
        gone: Iterable[str],
        untouched: Callable[[str, os.stat_result], bool] = lambda *_: False,
        modes: Modes = stat.S_IMODE,
    ) -> Edits:
        """How the tree at `root`, which was copied with these `modes`, differs.

        `found` are its entries, of which the `untouched` are not read. Ours in `gone` were removed, unless also found.
        """
        old, new = _Rows(self.root, own=False, modes=modes), _Rows(root, own=True)
        rows, seen = {}, set()

        def compare(name: str, after: Any) -> None:
            before = old.row(*self._unedited(name)) if name in self.entries else MISSING
            if before != after:
                rows[printable(name)] = before, after
                old.keep(before)
                new.keep(after)

        for name, status in found:
            seen.add(name)
            if not untouched(name, status):
                compare(name, new.row(name, status))
        for name in gone:
            if name not in seen:
                compare(name, MISSING)
        return Edits(dict(sorted(rows.items())), "path")

    def _unedited(self, name: str) -> Entry:
        """It may have been written again as it was, as git's index is."""
        status, path = self.entries[name], f"{self.root}/{name}"
        if stat.S_ISDIR(status.st_mode):
            return name, status
        with suppress(FileNotFoundError):
            if version_of(now := os.lstat(path)) == version_of(status):
                return name, status
            if now.st_mode == status.st_mode and self._digest(name, now) == self._digests[name]:
                return name, now
        raise edited_meanwhile(path)


def copy_for_reading(source: Path, target: Path) -> None:
    """A copy of a trial's tree in which any path is safe to open.

    A link that led out of it leads nowhere. Special files are left out, as are files that are nearly all holes.
    """
    entries = (entry for entry in walk(source) if not _is_hollow(source, *entry))
    for link in _copy(source, entries, target, stat.S_IMODE, own=True):
        if leads_out(link, target):
            os.unlink(link)
            os.symlink(_NOWHERE, link)


def _is_hollow(root: Path, name: str, status: os.stat_result) -> bool:
    if not stat.S_ISREG(status.st_mode) or status.st_size <= _MOST_HOLES:
        return False
    with reading(f"{root}/{name}", status) as file:
        return status.st_size - sum(end - start for start, end in extents(file, status.st_size)) > _MOST_HOLES


def _copy(source: Path, entries: Iterable[Entry], target: Path, modes: Modes, *, own: bool) -> list[str]:
    """Returns the links. Folders of a copy of our `own` tree stay open to their owner."""
    target.mkdir()
    folders, links = [], []
    first_names: dict[int, str] = {}
    for name, status in entries:
        path = f"{target}/{name}"
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(path)
            folders.append((path, status))
        elif stat.S_ISLNK(status.st_mode):
            os.symlink(link_target(source, name), path)
            links.append(path)
        elif stat.S_ISREG(status.st_mode):
            if own and status.st_nlink > 1 and (first := first_names.setdefault(status.st_ino, path)) != path:
                os.link(first, path)
                continue
            with reading(f"{source}/{name}", status, own=own) as file:
                copy_file(file, status.st_size, path)
            _set_status(path, status, modes(status.st_mode))
    for path, status in reversed(folders):
        _set_status(path, status, modes(status.st_mode) | stat.S_IRWXU * own)
    return links


def _set_status(path: str, status: os.stat_result, mode: int) -> None:
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    os.chmod(path, mode)

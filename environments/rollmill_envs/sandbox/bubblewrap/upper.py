"""An overlay's upper folder, which holds all that was written."""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from uuid import uuid4

import msgspec

from rollmill_envs.disk import git_index
from rollmill_envs.disk.files import content_of, copy_file, is_too_deep, reading, walk
from rollmill_envs.disk.tree import Tree
from rollmill_envs.sandbox.backend import Saved
from rollmill_envs.sandbox.bubblewrap.helpers import owner
from rollmill_envs.state.edits import Edits

MOST_SAVED = 4 << 20
_ENTRY_BYTES = 256
_KEEPS_HOLES = 2 << 20
_TEXT = "latin-1"
"""It takes any bytes, and leaves a key as the filter knows it."""
_OPAQUE = "user.overlay.opaque"
"""Set on a folder that was made in place of a removed one. A removed name itself is a character device."""


class _Entry(NamedTuple):
    name: bytes
    mode: int
    mtime_ns: int
    opaque: bool
    data: bytes
    """A file's content, or a link's target."""


def _is_opaque(path: str, status: os.stat_result, own: bool = True) -> bool:
    if not stat.S_ISDIR(status.st_mode):
        return False
    if locked := own and not status.st_mode & stat.S_IRUSR:
        os.chmod(path, status.st_mode | stat.S_IRUSR)
    try:
        return _OPAQUE in os.listxattr(path) and os.getxattr(path, _OPAQUE) == b"y"
    finally:
        if locked:
            os.chmod(path, status.st_mode)


def changes(upper: Path, workdir: str, start: Tree) -> Edits:
    root, covered = upper / workdir.lstrip("/"), set[str]()

    def found() -> Iterator[tuple[str, os.stat_result]]:
        for name, status in walk(root):
            if not stat.S_ISDIR(status.st_mode) or _is_opaque(f"{root}/{name}", status):
                covered.add(name)
            if not stat.S_ISCHR(status.st_mode):
                yield name, status

    def gone() -> Iterator[str]:
        folders = {name for name in covered & start.entries.keys() if stat.S_ISDIR(start.entries[name].st_mode)}
        yield from covered & start.entries.keys()
        for name in start.entries if folders else ():
            if not folders.isdisjoint(map(str, PurePosixPath(name).parents)):
                yield name

    for folder in reversed(root.parents[: len(root.parents) - len(upper.parents) - 1]):
        with suppress(FileNotFoundError):  # A command may have shut us out of those above it.
            folder.chmod(folder.stat().st_mode | stat.S_IXUSR)
    return start.edits(root, found(), gone())


def _entries(upper: Path, own: bool = True) -> Iterator[tuple[_Entry, os.stat_result]]:
    """Without the contents of files."""
    for name, status in walk(upper, own=own):
        path = f"{upper}/{name}"
        target = os.fsencode(os.readlink(path)) if stat.S_ISLNK(status.st_mode) else b""
        yield (
            _Entry(os.fsencode(name), status.st_mode, status.st_mtime_ns, _is_opaque(path, status, own), target),
            status,
        )


def save(upper: Path, *, is_stopped: bool) -> Saved:
    """A sandbox that only seems idle could still swap in a link, so then no mode is changed and no content is kept."""
    hashed, size, kept = hashlib.sha256(), 0, []
    linked: dict[int, str] = {}
    for entry, status in _entries(upper, is_stopped):
        name, content = os.fsdecode(entry.name), ""
        size += _ENTRY_BYTES + len(entry.name) + status.st_size * (not stat.S_ISDIR(entry.mode))
        if stat.S_ISREG(entry.mode):
            with reading(path := f"{upper}/{name}", status, own=is_stopped) as file:
                if status.st_ino not in linked:
                    staged = git_index.content_of(path, file, status.st_size)
                    linked[status.st_ino] = (staged or content_of(file, status.st_size, as_text=False)).compared
                content = linked[status.st_ino]
                data = os.pread(file, status.st_size, 0) if size <= MOST_SAVED else b""
        elif stat.S_ISDIR(entry.mode) and is_too_deep(name):
            content, size = uuid4().hex, size + MOST_SAVED
        hashed.update(msgspec.msgpack.encode([entry._replace(mtime_ns=0), content]))
        if size <= MOST_SAVED:
            mtime_ns = min(max(entry.mtime_ns, 0), 2**63 - 1)
            data = data if stat.S_ISREG(entry.mode) else entry.data
            kept.append([entry.name.decode(_TEXT), entry.mode, mtime_ns, entry.opaque, data.decode(_TEXT)])
    return Saved(hashed.hexdigest() if size else "", kept if is_stopped and size <= MOST_SAVED else None)


def restore(saved: list[Any], upper: Path) -> None:
    entries = [
        _Entry(name.encode(_TEXT, "replace"), mode, mtime_ns, opaque, data.encode(_TEXT, "replace"))
        for name, mode, mtime_ns, opaque, data in saved
    ]
    folders = {b""}
    for entry in entries:
        # A run may come from someone else.
        if os.path.dirname(entry.name) not in folders or entry.name.startswith(b"/"):
            raise OSError(f"its stored files are damaged at {entry.name!r}")
        path = f"{upper}/{os.fsdecode(entry.name)}"
        if stat.S_ISREG(entry.mode):
            with open(path, "xb") as file:
                file.write(entry.data)
        else:
            _make(path, entry)
        if stat.S_ISDIR(entry.mode):
            folders.add(entry.name)
    _set_statuses(upper, entries)


def copy(source: Path, upper: Path) -> None:
    entries, first_names = [], dict[int, str]()
    for entry, status in _entries(source):
        name = os.fsdecode(entry.name)
        path = f"{upper}/{name}"
        if status.st_nlink > 1 and (first := first_names.setdefault(status.st_ino, path)) != path:
            os.link(first, path, follow_symlinks=False)
        elif stat.S_ISREG(entry.mode):
            with reading(f"{source}/{name}", status) as file:
                # A small file's holes would be filled in, and many such would not fit.
                is_sparse = status.st_blocks * 512 < status.st_size
                copy_file(file, max(status.st_size, _KEEPS_HOLES * is_sparse), path)
                if is_sparse:
                    os.truncate(path, status.st_size)
        else:
            _make(path, entry)
        entries.append(entry)
    _set_statuses(upper, entries)


def _make(path: str, entry: _Entry) -> None:
    if stat.S_ISLNK(entry.mode):
        os.symlink(entry.data, path)
    elif stat.S_ISDIR(entry.mode):
        os.mkdir(path, 0o700)
        if entry.opaque:
            os.setxattr(path, _OPAQUE, b"y")
    else:
        os.mknod(path, stat.S_IFMT(entry.mode), 0)


def _set_statuses(upper: Path, entries: list[_Entry]) -> None:
    """Last and from the inside out, since a folder's mode may forbid writing to it."""
    for entry in reversed(entries):
        path = f"{upper}/{os.fsdecode(entry.name)}"
        os.lchown(path, *owner())
        os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)
        if not stat.S_ISLNK(entry.mode):
            os.chmod(path, stat.S_IMODE(entry.mode))

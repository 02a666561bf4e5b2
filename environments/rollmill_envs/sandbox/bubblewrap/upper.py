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
_OVERLAY = "user.overlay."
_OPAQUE = f"{_OVERLAY}opaque"
"""Set on a folder that was made in place of a removed one. A removed name itself is a character device."""


class _Entry(NamedTuple):
    name: bytes
    mode: int
    mtime_ns: int
    attributes: dict[str, str]
    same_as: bytes
    """For a hard link, its first name."""
    data: bytes
    """A file's content, or a link's target."""

    @property
    def has_content(self) -> bool:
        return stat.S_ISREG(self.mode) and not self.same_as


def _attributes(path: str, status: os.stat_result, own: bool = True) -> dict[str, str]:
    """Those that commands have set, and the only one of the overlay's that must stay."""
    names = sorted(os.listxattr(path, follow_symlinks=False))
    names = [one for one in names if one == _OPAQUE or (one.startswith("user.") and not one.startswith(_OVERLAY))]
    if locked := names and own and not status.st_mode & stat.S_IRUSR:
        os.chmod(path, status.st_mode | stat.S_IRUSR)
    try:
        return {_as_text(name): os.getxattr(path, name, follow_symlinks=False).decode(_TEXT) for name in names}
    finally:
        if locked:
            os.chmod(path, status.st_mode)


def _as_text(name: str) -> str:
    return os.fsencode(name).decode(_TEXT)


def _as_bytes(text: str) -> bytes:
    return text.encode(_TEXT, "replace")


def changes(upper: Path, workdir: str, start: Tree) -> Edits:
    root, covered = upper / workdir.lstrip("/"), set[str]()

    def found() -> Iterator[tuple[str, os.stat_result]]:
        for name, status in walk(root):
            if not stat.S_ISDIR(status.st_mode) or _attributes(f"{root}/{name}", status).get(_OPAQUE) == "y":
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
    first_names: dict[int, str] = {}
    for name, status in walk(upper, own=own):
        path, mode = f"{upper}/{name}", status.st_mode
        is_linked = status.st_nlink > 1 and (stat.S_ISREG(mode) or stat.S_ISLNK(mode))
        first = first_names.setdefault(status.st_ino, name) if is_linked else name
        if first != name:
            yield _Entry(os.fsencode(name), mode, status.st_mtime_ns, {}, os.fsencode(first), b""), status
        else:
            target = os.fsencode(os.readlink(path)) if stat.S_ISLNK(mode) else b""
            yield (
                _Entry(os.fsencode(name), mode, status.st_mtime_ns, _attributes(path, status, own), b"", target),
                status,
            )


def save(upper: Path, *, is_stopped: bool) -> Saved:
    """A sandbox that only seems idle could still swap in a link, so then no mode is changed and no content is kept."""
    hashed, size, kept = hashlib.sha256(), 0, []
    for entry, status in _entries(upper, is_stopped):
        name, content, data = os.fsdecode(entry.name), "", entry.data
        size += _ENTRY_BYTES + len(packed := msgspec.msgpack.encode(entry._replace(mtime_ns=0)))
        if entry.has_content:
            size += status.st_size
            with reading(path := f"{upper}/{name}", status, own=is_stopped) as file:
                staged = git_index.content_of(path, file, status.st_size)
                content = (staged or content_of(file, status.st_size, as_text=False)).compared
                data = os.pread(file, status.st_size, 0) if is_stopped and size <= MOST_SAVED else b""
        elif stat.S_ISDIR(entry.mode) and is_too_deep(name):
            content, size = uuid4().hex, size + MOST_SAVED
        hashed.update(packed + msgspec.msgpack.encode(content))
        if is_stopped and size <= MOST_SAVED:
            stored = entry._replace(mtime_ns=min(max(entry.mtime_ns, 0), 2**63 - 1), data=data)
            kept.append([field.decode(_TEXT) if isinstance(field, bytes) else field for field in stored])
    return Saved(hashed.hexdigest() if size else "", kept if is_stopped and size <= MOST_SAVED else None)


def restore(saved: list[Any], upper: Path) -> None:
    entries = [
        _Entry(_as_bytes(name), mode, mtime_ns, attributes, _as_bytes(same_as), _as_bytes(data))
        for name, mode, mtime_ns, attributes, same_as, data in saved
    ]
    modes = {b"": stat.S_IFDIR}
    for entry in entries:
        # A run may come from someone else.
        in_a_folder = stat.S_ISDIR(modes.get(os.path.dirname(entry.name), 0)) and not entry.name.startswith(b"/")
        if not in_a_folder or (entry.same_as and modes.get(entry.same_as) != entry.mode):
            raise OSError(f"its stored files are damaged at {entry.name!r}")
        if entry.has_content:
            with open(f"{upper}/{os.fsdecode(entry.name)}", "xb") as file:
                file.write(entry.data)
        else:
            _make(upper, entry)
        modes[entry.name] = entry.mode
    _set_statuses(upper, entries)


def copy(source: Path, upper: Path) -> None:
    entries = []
    for entry, status in _entries(source):
        if entry.has_content:
            name = os.fsdecode(entry.name)
            with reading(f"{source}/{name}", status) as file:
                # A small file's holes would be filled in, and many such would not fit.
                is_sparse = status.st_blocks * 512 < status.st_size
                copy_file(file, max(status.st_size, _KEEPS_HOLES * is_sparse), f"{upper}/{name}")
                if is_sparse:
                    os.truncate(f"{upper}/{name}", status.st_size)
        else:
            _make(upper, entry)
        entries.append(entry)
    _set_statuses(upper, entries)


def _make(upper: Path, entry: _Entry) -> None:
    path = f"{upper}/{os.fsdecode(entry.name)}"
    if entry.same_as:
        os.link(f"{upper}/{os.fsdecode(entry.same_as)}", path, follow_symlinks=False)
    elif stat.S_ISLNK(entry.mode):
        os.symlink(entry.data, path)
    elif stat.S_ISDIR(entry.mode):
        os.mkdir(path, 0o700)
    else:
        os.mknod(path, stat.S_IFMT(entry.mode), 0)


def _set_statuses(upper: Path, entries: list[_Entry]) -> None:
    """Last and from the inside out, since a folder's mode may forbid writing to it."""
    for entry in reversed(entries):
        if entry.same_as:
            continue
        path = f"{upper}/{os.fsdecode(entry.name)}"
        for name, value in entry.attributes.items():
            if name.startswith("user."):
                os.setxattr(path, _as_bytes(name), _as_bytes(value), follow_symlinks=False)
        os.lchown(path, *owner())
        os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)
        if not stat.S_ISLNK(entry.mode):
            os.chmod(path, stat.S_IMODE(entry.mode))

"""Reading and copying files that a model may have made.

No link is followed, only regular files are opened, and the holes of a sparse file are skipped. Nothing else may be
writing to the tree meanwhile.
"""

import errno
import hashlib
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from rollmill_envs.state.edits import Content

LONGEST_TEXT = 64 << 10
"""Bytes of a file that a grade shows."""
LONGEST_PATH = 2048
"""Bytes of a folder's path within its tree. The system could not name what lies much deeper."""
_BLOCK = 1 << 20


def walk(root: Path, *, own: bool = True, exclude: Sequence[str] = ()) -> Iterator[tuple[str, os.stat_result]]:
    """Each entry's path within `root`, and its `lstat`. A folder comes before what it holds.

    If the tree is our `own`, a folder whose mode shuts us out is opened up until the walk ends.
    """
    locked = []
    try:
        pending = [("", os.lstat(root))] if os.path.lexists(root) else []
        while pending:
            folder, status = pending.pop()
            if not stat.S_ISDIR(status.st_mode) or is_too_deep(folder):
                continue
            path = f"{root}/{folder}"
            if own and ~status.st_mode & 0o500:
                os.chmod(path, status.st_mode | 0o500)
                locked.append((path, status.st_mode))
            for name in sorted(os.listdir(path)):
                if exclude and any(fnmatchcase(folder + name, pattern) for pattern in exclude):
                    continue
                found = os.lstat(path + name)
                yield folder + name, found
                if stat.S_ISDIR(found.st_mode):
                    pending.append((f"{folder}{name}/", found))
    finally:
        for path, mode in reversed(locked):
            os.chmod(path, mode)


def is_too_deep(folder: str) -> bool:
    return len(os.fsencode(folder.rstrip("/"))) > LONGEST_PATH


@contextmanager
def reading(path: str, status: os.stat_result, *, own: bool = True) -> Iterator[int]:
    """A descriptor for a regular file."""
    if locked := own and not status.st_mode & stat.S_IRUSR:
        os.chmod(path, status.st_mode | stat.S_IRUSR)
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        if locked:
            os.fchmod(descriptor, status.st_mode)
        yield descriptor
    finally:
        os.close(descriptor)


def extents(descriptor: int, size: int) -> Iterator[tuple[int, int]]:
    """The start and end of each part that is not a hole."""
    if size <= _BLOCK:
        yield 0, size
        return
    end = 0
    while end < size:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start, min(end, size)


def content_of(descriptor: int, size: int, *, as_text: bool) -> Content:
    """Its digest is the same wherever the file has holes instead of zeros."""
    hashed, done, data = hashlib.sha256(b"%d:" % size), 0, b""
    for start, end in extents(descriptor, size):
        for block in range(max(done, start // _BLOCK), -(-end // _BLOCK)):
            data, done = os.pread(descriptor, min(_BLOCK, size), block * _BLOCK), block + 1
            if filled := data.rstrip(b"\0"):
                hashed.update(b"%d:%d:" % (block, len(filled)))
                hashed.update(filled)
    digest = hashed.hexdigest()
    if as_text and size <= LONGEST_TEXT and b"\0" not in data:
        with suppress(UnicodeDecodeError):
            return Content(digest, data.decode())
    return unshown(digest, size)


def unshown(digest: str, size: int) -> Content:
    return Content(digest, f"({size:,} bytes, digest {digest[:16]})")


def copy_file(source: int, size: int, target: str) -> None:
    """To a new file. File systems that can share blocks between files do."""
    descriptor = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        end = 0
        for at, end in extents(source, size):
            while at < end and (copied := _copy_range(source, descriptor, end - at, at)):
                at += copied
        if end < size:
            os.ftruncate(descriptor, size)
    finally:
        os.close(descriptor)


def _copy_range(source: int, target: int, count: int, at: int) -> int:
    with suppress(AttributeError, OSError):  # It needs Linux, and both files on one file system.
        if copied := os.copy_file_range(source, target, count, at, at):
            return copied
    return os.pwrite(target, os.pread(source, min(count, _BLOCK), at), at)


def leads_out(link: str, root: Path) -> bool:
    """Whether following it would end outside `root`, which must be a real path."""
    try:
        return not Path(os.path.realpath(link)).is_relative_to(root)
    except RecursionError:  # A very long chain.
        return True


def printable(path: str) -> str:
    """A name that is not UTF-8 cannot be stored as it is. No two names give the same text."""
    return path if path.isascii() and "\\" not in path else _escaped(path)


def _escaped(path: str) -> str:
    return os.fsencode(path).replace(b"\\", b"\\\\").decode(errors="backslashreplace")

"""Temporary folders for trials. They lie in one folder for each process, which it locks for as long as it has any.

The kernel lets go of that lock however the process ends, so an unlocked folder is a dead run's, and may be removed.
"""

import fcntl
import os
import stat
import tempfile
import threading
from contextlib import suppress
from itertools import count
from pathlib import Path

from rollmill_envs.digest import digest

_LONG_PATH = 512


class _Scratch:
    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._numbers = count()
        self._folders: set[Path] = set()
        self._home: tuple[Path, int] | None = None
        """The process's folder, and the descriptor that locks it."""
        self._tidied = False

    def make(self) -> Path:
        """An empty folder that only this user can reach. Give it to `remove` afterwards."""
        if not self._tidied:
            self._tidied = True
            remove_leftovers()
        with self._mutex:
            while self._home is None:  # Another run may take it for a leftover before it is locked.
                home = Path(tempfile.mkdtemp(prefix=_prefix())).resolve()
                if (lock := _lock(home)) is not None:
                    self._home = home, lock
            folder = self._home[0] / f"{next(self._numbers):08x}"
            folder.mkdir()
            self._folders.add(folder)
            return folder

    def remove(self, folder: Path) -> None:
        try:
            remove_tree(folder)
        finally:
            with self._mutex:
                self._folders.discard(folder)
                if self._home and not self._folders:
                    (home, lock), self._home = self._home, None
                    with suppress(OSError):  # The next run tries again.
                        remove_tree(home)
                    os.close(lock)


scratch = _Scratch()


def _prefix() -> str:
    """It names the machine, since nodes that share a temporary folder do not see each other's locks on a folder."""
    return f"rollmill-scratch-{digest(os.uname().nodename)[:6]}-"


def remove_leftovers() -> None:
    """Remove what this user's killed processes left on this machine."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_prefix()}*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.geteuid() and (lock := _lock(folder)) is not None:
                try:
                    remove_tree(folder)
                finally:
                    os.close(lock)


def _lock(folder: Path) -> int | None:
    """None if another holds the folder, or has removed it."""
    descriptor = None
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        folder.lstat()
    except (BlockingIOError, FileNotFoundError):
        if descriptor is not None:
            os.close(descriptor)
        return None
    return descriptor


def remove_tree(root: Path) -> None:
    """Whatever its modes and depth, which `shutil.rmtree` cannot do. No link is followed."""
    pending = [(str(root), False)]
    while pending:
        path, emptied = pending.pop()
        with suppress(FileNotFoundError):
            if emptied:
                os.rmdir(path)
            elif not stat.S_ISDIR(mode := os.lstat(path).st_mode):
                os.unlink(path)
            else:
                if ~mode & stat.S_IRWXU:
                    os.chmod(path, stat.S_IRWXU)
                if len(path) > len(str(root)) + _LONG_PATH:  # What it holds may be too deep to name.
                    os.rename(path, path := tempfile.mkdtemp(dir=root))
                pending += [(path, True), *((f"{path}/{name}", False) for name in os.listdir(path))]

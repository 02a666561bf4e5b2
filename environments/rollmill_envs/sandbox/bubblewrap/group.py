"""One process group for all helpers, which is killed however this process ends.

Bubblewrap forks early, and its child waits for ever if the parent dies in that moment.
"""

import os
import subprocess
import threading
from contextlib import suppress

# Not a child of ours, since Ray kills those along with a worker.
_WATCH = "exec 3<&0; (read _ <&3; kill -9 0) &"


class _Group:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._members = 0
        self._watcher: tuple[int, int] | None = None
        """The group's id, and the pipe whose closing ends it."""

    def join(self) -> int:
        with self._lock:
            if self._watcher is None or not _exists(self._watcher[0]):
                self._close()
                self._watcher = _watch()
            self._members += 1
            return self._watcher[0]

    def leave(self) -> None:
        with self._lock:
            self._members -= 1

    def close_if_empty(self) -> None:
        with self._lock:
            if not self._members:
                self._close()

    def _close(self) -> None:
        if self._watcher:
            os.close(self._watcher[1])
            self._watcher = None


def _exists(number: int) -> bool:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(number, 0)
        return True
    return False


def _watch() -> tuple[int, int]:
    theirs, ours = os.pipe()
    try:
        quiet = subprocess.DEVNULL
        shell = subprocess.Popen(
            ["/bin/sh", "-c", _WATCH], stdin=theirs, stdout=quiet, stderr=quiet, cwd="/", env={}, process_group=0
        )
    except BaseException:
        os.close(ours)
        raise
    finally:
        os.close(theirs)
    shell.wait()
    return shell.pid, ours


group = _Group()

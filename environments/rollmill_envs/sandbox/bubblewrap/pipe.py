"""One stream of a command's output, through a named pipe that the sandbox can open."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path

from rollmill_envs.sandbox.bubblewrap.helpers import owner
from rollmill_envs.sandbox.output import joined

_BLOCK = 1 << 20
_MOST_READ = 64 << 20
"""Beyond what is kept. Reading on for ever would take the worker's time from other trials."""


class Pipe:
    def __init__(self, path: Path, kept: int, on_flood: Callable[[], None]) -> None:
        os.mkfifo(path, 0o600)
        os.chown(path, *owner())
        self._descriptor: int | None = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._half, self._on_flood = kept // 2, on_flood
        self._start, self._end, self._count = bytearray(), bytearray(), 0
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._descriptor, self._read)

    @property
    def is_cut(self) -> bool:
        return self._count > 2 * self._half

    def _read(self) -> None:
        block = self.drain()
        room = self._half - len(self._start)
        self._start += block[:room]
        self._end += block[room:]
        del self._end[: -self._half]
        self._count += len(block)
        if self._count > 2 * self._half + _MOST_READ and self._descriptor is not None:
            self._loop.remove_reader(self._descriptor)
            self._on_flood()

    def drain(self) -> bytes:
        try:
            block = b"" if self._descriptor is None else os.read(self._descriptor, _BLOCK)
        except BlockingIOError:
            return b""
        if not block:
            self.close()
        return block

    def finish(self) -> str:
        """The text so far. The pipe stays open while a process in the background holds it, or that one would die."""
        self._read()
        self._read()
        if self._descriptor is not None:
            self._loop.remove_reader(self._descriptor)
        start, end, self._start, self._end = self._start, self._end, bytearray(), bytearray()
        if self.is_cut:
            return joined(start.decode(errors="replace"), end.decode(errors="replace"))
        return (start + end).decode(errors="replace")

    @property
    def is_open(self) -> bool:
        return self._descriptor is not None

    def close(self) -> None:
        if self._descriptor is not None:
            self._loop.remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None

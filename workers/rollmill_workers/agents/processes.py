"""A program's processes, as the worker sees them: under a supervisor, with their output kept."""

import asyncio
import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

KEPT_BYTES = 1 << 20
_CUT_WORD = re.compile(r"^\S{,8192}")
"""It may be the end of a secret, which the filter would not know."""
_SUPERVISOR = Path(__file__).with_name("supervisor.py")

_live: set[int] = set()


class Output:
    """The end of what comes through a pipe."""

    def __init__(self) -> None:
        self._source, self.sink = os.pipe()
        os.set_blocking(self._source, False)
        self._kept, self.cut = bytearray(), False
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.ended.get_loop().add_reader(self._source, self._read)

    @property
    def text(self) -> str:
        text = self._kept.decode(errors="replace")
        return _CUT_WORD.sub("", text, 1) if self.cut else text

    def _read(self) -> bool:
        try:
            block = os.read(self._source, KEPT_BYTES)
        except BlockingIOError:
            return False
        self._kept += block
        self.cut |= len(self._kept) > KEPT_BYTES
        del self._kept[:-KEPT_BYTES]
        if not block:
            self._close()
        return bool(block)

    def finish(self) -> None:
        """Take what is in the pipe, without waiting for whoever else may hold it."""
        if not self.ended.done() and self._read():
            self._read()
        self._close()

    def _close(self) -> None:
        if not self.ended.done():
            self.ended.get_loop().remove_reader(self._source)
            os.close(self._source)
            self.ended.set_result(None)


class Processes:
    def __init__(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        self.stdout, self.stderr, self._report = Output(), Output(), Output()
        try:
            # Not asyncio's, which copies a large worker's page tables for each start.
            self._supervisor = subprocess.Popen(
                [sys.executable, "-I", "-S", _SUPERVISOR, str(self._report.sink)],
                stdin=subprocess.PIPE,
                stdout=self.stdout.sink,
                stderr=self.stderr.sink,
                pass_fds=[self._report.sink],
                env={name: os.environ[name] for name in ("TMPDIR", "LD_LIBRARY_PATH") if name in os.environ},
                start_new_session=True,
            )
        finally:
            for output in (self.stdout, self.stderr, self._report):
                os.close(output.sink)
        _live.add(self._supervisor.pid)
        self.ended = self._report.ended
        """Once no process of the program is left."""
        assert self._supervisor.stdin
        self._input = self._supervisor.stdin
        with suppress(BrokenPipeError):
            self._input.write(json.dumps([command, variables]).encode() + b"\n")
            self._input.flush()

    @property
    def outcome(self) -> int | str | None:
        """The exit status, or why the program could not start, or None if it was stopped."""
        outcome: int | str | None = json.loads(self._report.text or "null")
        return outcome

    def waited_for_a_core_s(self) -> float | None:
        """For how long it has been ready while the machine ran others. None while it is being started or cleared up."""
        try:
            inner, *programs = psutil.Process(self._supervisor.pid).children(recursive=True)
        except (psutil.Error, ValueError):
            return None if self._supervisor.poll() is None else 0.0
        waits = [_longest_wait_s(process.pid) for process in programs]
        return _longest_wait_s(self._supervisor.pid) + _longest_wait_s(inner.pid) + max(waits) if waits else None

    async def stop(self) -> None:
        with suppress(BrokenPipeError):
            self._input.close()
        try:
            await asyncio.shield(self.ended)
            while self._supervisor.poll() is None:
                await asyncio.sleep(0.002)
        finally:
            _live.discard(self._supervisor.pid)
            self.stdout.finish()
            self.stderr.finish()


def _longest_wait_s(pid: int) -> float:
    """Of a process's threads, for a core. Only Linux tells."""
    with suppress(OSError, IndexError, ValueError):
        return max(int(file.read_text().split()[1]) for file in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    return 0.0


def programs_bytes() -> int:
    """The memory of this worker's programs."""
    total = 0
    for process in psutil.Process().children(recursive=True) if _live else ():
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total

"""A worker's events on their way to the run's journal.

They travel with the next report. They are also written to a local file at once: were a reply that
crashes a tool lost with the worker, the trial would get a second draw that a harmless reply does not get.
"""

import os
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

import msgspec

from rollmill_workers.messages import JournalEntry

RECENT = "recent-"
_KEEP_S = 2.0
"""By then the coordinator has had an entry, and made it durable."""
_LENGTH = struct.Struct("<I")

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[JournalEntry]).decode


class Journal:
    def __init__(self, folder: Path | None, mask: Callable[[bytes], bytes]) -> None:
        self._folder, self._mask = folder, mask
        self._unsent: dict[str, list[JournalEntry]] = {}
        self._file: int | None = None
        self._number, self._opened_at = 0, time.monotonic()

    def add(self, entries: list[JournalEntry]) -> None:
        """Take some entries of one trial."""
        self._unsent.setdefault(entries[0].trial_id, []).extend(entries)
        if not self._folder:
            return
        data = self._mask(_encode(entries))
        try:
            if self._file is None:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._file = os.open(self._path(self._number), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            os.write(self._file, _LENGTH.pack(len(data)) + data)
        except OSError:  # a full disk is for the run's own journal to report
            self.close()

    def forget(self, trial_id: str) -> None:
        """Its row makes its entries needless."""
        self._unsent.pop(trial_id, None)

    def take(self) -> list[JournalEntry]:
        """What the next report carries."""
        if self._file is not None and time.monotonic() - self._opened_at > _KEEP_S:
            os.close(self._file)
            self._path(self._number - 1).unlink(missing_ok=True)
            self._file, self._number, self._opened_at = None, self._number + 1, time.monotonic()
        entries = list(chain.from_iterable(self._unsent.values()))
        self._unsent.clear()
        return entries

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
        if self._folder:
            for number in (self._number - 1, self._number):
                with suppress(OSError):
                    self._path(number).unlink()
        self._file = self._folder = None

    def _path(self, number: int) -> Path:
        assert self._folder
        return self._folder / f"{RECENT}{number:08}"


def read_recent(files: Iterable[bytes]) -> Iterator[JournalEntry]:
    """The entries in a dead worker's files, oldest first, up to one that it did not finish writing."""
    for data in files:
        start = 0
        while start < len(data):
            try:
                end = start + _LENGTH.size + _LENGTH.unpack_from(data, start)[0]
                yield from _decode(data[start + _LENGTH.size : end])
            except (struct.error, msgspec.DecodeError):
                return
            start = end

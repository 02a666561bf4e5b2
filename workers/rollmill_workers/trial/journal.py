"""A worker's events on their way to the run's journal.

They travel with the next report. They are also written to a local file at once: were a reply that
crashes a tool lost with the worker, the trial would get a second draw that a harmless reply does not get.
"""

import mmap
import os
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

import msgspec

from rollmill_envs.images import Image
from rollmill_workers.frames import Packed
from rollmill_workers.messages import IMAGE, JournalEntry
from rollmill_workers.redaction import pack_without_secrets

RECENT = "recent-"
_KEEP_S = 2.0
"""By then the coordinator has had an entry, and made it durable."""
_SPARE_BYTES = 64 << 10
_REMEMBERED_IMAGES = 100_000
_LENGTH = struct.Struct("<I")

_decode = msgspec.msgpack.Decoder(list[JournalEntry]).decode


class Journal:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._unsent: dict[str, list[JournalEntry]] = {}
        self._images: list[JournalEntry] = []
        self._sent_images: set[str] = set()
        self.image_bytes = 0
        """Of those that wait for the next report."""
        self._file: mmap.mmap | None = None
        """Mapped, since a system call for each reply would be among a trial's larger costs."""
        self._used = 0
        self._number, self._opened_at = 0, time.monotonic()

    def add(self, entries: list[JournalEntry]) -> None:
        """Take some entries of one trial."""
        self._unsent.setdefault(entries[0].trial_id, []).extend(entries)
        if self._folder:
            self._write_ahead(pack_without_secrets(entries))

    def add_image(self, image: Image) -> None:
        """Take an image that a trial shows, unless one has shown it before."""
        if image.name in self._sent_images:
            return
        if len(self._sent_images) >= _REMEMBERED_IMAGES:
            self._sent_images.clear()
        self._sent_images.add(image.name)
        self._images.append(JournalEntry(image.name, IMAGE, image.data))
        self.image_bytes += len(image.data)
        if self._folder:
            self._write_ahead(msgspec.msgpack.encode(self._images[-1:]))

    def take_images(self) -> list[JournalEntry]:
        images, self._images, self.image_bytes = self._images, [], 0
        return images

    def _write_ahead(self, data: bytes) -> None:
        start = self._used + _LENGTH.size
        end = start + len(data)
        try:
            file = self._file if self._file is not None and end <= len(self._file) else self._grow(end)
        except OSError:  # a full disk is for the run's own journal to report
            self.close()
            return
        file[start:end] = data
        _LENGTH.pack_into(file, self._used, len(data))  # last, so that a torn entry is never read
        self._used = end

    def _grow(self, size: int) -> mmap.mmap:
        """With zeros that are really written: a hole would raise SIGBUS on a full disk."""
        assert self._folder
        self._folder.mkdir(parents=True, exist_ok=True)
        with open(self._path(self._number), "a+b", opener=partial(os.open, mode=0o600)) as file:
            file.write(bytes(max(0, 2 * size + _SPARE_BYTES - file.tell())))
            file.flush()
            self._file = mmap.mmap(file.fileno(), 0)
        return self._file

    def forget(self, trial_id: str) -> None:
        """Its row makes its entries needless."""
        self._unsent.pop(trial_id, None)

    def take(self, *, compress: bool) -> Packed | None:
        """What the next report carries."""
        if self._file is not None and time.monotonic() - self._opened_at > _KEEP_S:
            self._used = 0
            self._path(self._number - 1).unlink(missing_ok=True)
            self._file, self._number, self._opened_at = None, self._number + 1, time.monotonic()
        unsent, self._unsent = self._unsent, {}
        entries = list(chain.from_iterable(unsent.values()))
        return Packed.of(list(unsent), pack_without_secrets(entries), compress=compress) if entries else None

    def close(self) -> None:
        if self._folder:
            for number in (self._number - 1, self._number):
                with suppress(OSError):
                    self._path(number).unlink()
        self._file = self._folder = None

    def _path(self, number: int) -> Path:
        assert self._folder
        return self._folder / f"{RECENT}{number:08}"


def split_images(entries: Iterable[JournalEntry]) -> tuple[list[JournalEntry], list[JournalEntry]]:
    """The events and the images among what was written ahead."""
    events: list[JournalEntry] = []
    images: list[JournalEntry] = []
    for entry in entries:
        (images if entry.position == IMAGE else events).append(entry)
    return events, images


def read_recent(files: Iterable[bytes]) -> Iterator[JournalEntry]:
    """The entries in a dead worker's files, oldest first, each up to the zeros with which it ends."""
    for data in files:
        start = 0
        while start < len(data):
            try:
                end = start + _LENGTH.size + _LENGTH.unpack_from(data, start)[0]
                yield from _decode(data[start + _LENGTH.size : end])
            except (struct.error, msgspec.DecodeError):
                break
            start = end

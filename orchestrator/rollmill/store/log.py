"""Append-only logs of checksummed frames, in numbered segments under `journal/`."""

import re
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Literal

import msgspec

from rollmill.store.folder import Folder
from rollmill_workers.packed import Packed

Kind = Literal["results", "replies"]

_MAGIC = b"\xffRMJ"
_HEADER = struct.Struct("<4sQI")
_FILE_BYTES = 8 << 20
"""Files are read whole, so a segment is spread over several."""
_PACKED = b"\xc1"
"""MessagePack never uses this byte."""

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Packed).decode


def as_payload(packed: Packed) -> bytes:
    return _PACKED + _encode(packed)


def as_packed(payload: memoryview) -> Packed | None:
    """None if it is plain MessagePack."""
    return _decode(payload[1:]) if payload[:1] == _PACKED else None


def frames(payloads: Iterable[bytes]) -> bytes:
    framed = ((_HEADER.pack(_MAGIC, len(payload), zlib.crc32(payload)), payload) for payload in payloads)
    return b"".join(chain.from_iterable(framed))


def payloads(data: bytes, on_damage: Callable[[int], None] | None = None) -> Iterator[memoryview]:
    """Every intact frame, also those behind a damaged one. `on_damage` is told how many bytes were skipped."""
    view, start, intact = memoryview(data), 0, 0
    while (start := data.find(_MAGIC, start)) >= 0 and start + _HEADER.size <= len(data):
        _, size, checksum = _HEADER.unpack_from(data, start)
        payload = view[start + _HEADER.size : start + _HEADER.size + size]
        if size and len(payload) == size and zlib.crc32(payload) == checksum:
            yield payload
            start += _HEADER.size + size
            intact += _HEADER.size + size
        else:
            start += 1
    if intact < len(data) and on_damage:
        on_damage(len(data) - intact)


def file_name(kind: Kind, number: int, part: int) -> str:
    return f"journal/{kind}-{number:08}-{part:06}"


def segments(folder: Folder, kind: Kind) -> dict[int, list[str]]:
    """Each segment's files, oldest first. In object storage a segment has one file for each append."""
    found: dict[int, list[str]] = {}
    for name in folder.names("journal"):
        if match := re.fullmatch(rf"journal/{kind}-(\d+)-\d+", name):
            found.setdefault(int(match[1]), []).append(name)
    return found


def read_files(
    folder: Folder, names: Iterable[str], on_damage: Callable[[str], None] | None = None
) -> Iterator[memoryview]:
    for name in names:

        def report(size: int, name: str = name) -> None:
            if on_damage:
                on_damage(f"{name} has {size} torn or damaged bytes; what they held is done again, the rest is kept")

        yield from payloads(folder.read(name), report)


class Segment:
    """The segment that is being written."""

    def __init__(self, folder: Folder, kind: Kind, number: int) -> None:
        self._folder, self._kind = folder, kind
        self.number = number
        self.files: dict[str, int] = {}
        """The size of each."""

    def append(self, payloads: Iterable[bytes]) -> None:
        data = frames(payloads)
        name = next(reversed(self.files), None)
        if not (name and self._folder.appendable and self.files[name] < _FILE_BYTES):
            name = file_name(self._kind, self.number, len(self.files))
        self._folder.append(name, data)
        self.files[name] = self.files.get(name, 0) + len(data)

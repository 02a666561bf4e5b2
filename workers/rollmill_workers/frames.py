"""The journal's checksummed frames, and the packed rows or replies in them, which the driver stores unread."""

import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import msgspec
from msgspec import Struct

FRAME_ROWS = 64
"""Damage to the journal costs whole frames, so they are small."""
STAGED_BYTES = 256 << 10
"""So many bytes of rows are worth a file of their own."""
_MAGIC = b"\xffRMJ"
_HEADER = struct.Struct("<4sQI")
_PACKED = b"\xc1"
"""MessagePack never uses this byte."""


class Packed(Struct, array_like=True, gc=False):
    trial_ids: list[str]
    size: int
    """Before compression. Data of this very size is not compressed."""
    data: bytes
    """A MessagePack list."""
    staged: str | None = None
    """Only in a report, in place of `data`: a file of `size` bytes that has it as a frame."""

    @classmethod
    def of(cls, trial_ids: list[str], data: bytes, *, compress: bool) -> "Packed":
        """`data` must have been through the secret filter, which cannot see it afterwards."""
        if not compress:
            return cls(trial_ids, len(data), data)
        import pyarrow as pa

        return cls(trial_ids, len(data), min(data, pa.compress(data, "zstd", asbytes=True), key=len))

    def unpacked(self) -> bytes | memoryview:
        if len(self.data) == self.size:
            return self.data
        import pyarrow as pa

        return memoryview(pa.decompress(self.data, self.size, "zstd", memory_pool=pa.system_memory_pool()))

    def payload(self) -> bytes:
        return _PACKED + _encode(self)


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Packed).decode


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

"""Rows or journal entries in the form in which a worker hands them in, and the driver stores them unread."""

from msgspec import Struct

FRAME_ROWS = 64
"""Damage to the journal costs whole frames, so they are small."""


class Packed(Struct, array_like=True, gc=False):
    trial_ids: list[str]
    size: int
    """Before compression. Data of this very size is not compressed."""
    data: bytes
    """A MessagePack list."""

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

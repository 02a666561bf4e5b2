"""What git's index has staged. The file also caches times and inodes, which even `git status` rewrites."""

import os
import struct

from rollmill_envs.digest import digest
from rollmill_envs.state.edits import Content

_LARGEST = 64 << 20
_HEADER = struct.Struct(">4sII")
_ENTRY = struct.Struct(">24xI12x20sH")
"""The mode, the object's id and the flags, between the cached fields."""
_EXTENDED, _NAME_LENGTH = 0x4000, 0xFFF


def content_of(path: str, descriptor: int, size: int) -> Content | None:
    """None unless it is an index in a version and with a hash that git writes by default."""
    if not path.endswith("/.git/index") or not _HEADER.size <= size <= _LARGEST:
        return None
    data = os.pread(descriptor, size, 0)
    signature, version, count = _HEADER.unpack_from(data)
    if signature != b"DIRC" or version not in (2, 3):
        return None
    at, staged = _HEADER.size, []
    try:
        for _ in range(count):
            mode, blob, flags = _ENTRY.unpack_from(data, at)
            name = at + _ENTRY.size + 2 * bool(flags & _EXTENDED)
            end = data.index(b"\0", name)
            if min(end - name, _NAME_LENGTH) != flags & _NAME_LENGTH or end == name:
                return None
            staged.append([mode, blob, flags, data[at + _ENTRY.size : end]])
            at += (end - at + 8) // 8 * 8
    except (struct.error, ValueError):
        return None
    hashed = digest(staged)
    return Content(hashed, f"({count:,} staged files, digest {hashed[:16]})")

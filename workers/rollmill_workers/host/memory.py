"""How much memory there is for this process: the machine's, or what a container or another control group allows."""

import ctypes
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}
"""For control groups v2 and v1: the limit, the use, and the part of that which is a cache of files."""


class Memory(NamedTuple):
    total: int
    available: int


def machine_memory(root: Path = Path("/")) -> Memory:
    machine = psutil.virtual_memory()
    memory = Memory(machine.total, machine.available)
    for folder, controller in _limiting_groups(root):
        limit_file, use_file, cached = _FILES[controller]
        with suppress(OSError, ValueError):  # the limit has been lifted
            limit, used = (int((folder / name).read_text()) for name in (limit_file, use_file))
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            used -= sum(int(counts.get(name, 0)) for name in cached)
            memory = Memory(min(memory.total, limit), min(memory.available, limit - used))
    return memory


def give_back_freed_memory() -> None:
    """glibc keeps what has been freed between blocks that are in use, where it would pass for live trials'."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@cache
def _limiting_groups(root: Path) -> list[tuple[Path, str]]:
    groups = []
    for folder, controller in _own_groups(root):
        with suppress(OSError, ValueError):  # no such group here, or "max"
            if int((folder / _FILES[controller][0]).read_text()) < 1 << 60:
                groups.append((folder, controller))
    return groups


def _own_groups(root: Path) -> Iterator[tuple[Path, str]]:
    """With those above them. A container sees its own at the top, whatever name it is told."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, name = line.split(":", 2)
            if controller in _FILES:
                own = Path(name.lstrip("/"))
                yield from ((root / "sys/fs/cgroup" / controller / group, controller) for group in (own, *own.parents))

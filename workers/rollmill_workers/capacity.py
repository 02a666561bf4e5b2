"""How many live trials a worker can hold, judged from what its trials have used so far."""

import math
import os
import resource
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

from rollmill_workers.models.client import Connections

_MEASURE_S = 0.25
_FIRST_TRIALS = 256
_FIRST_BYTES = 32 << 20
"""Allowed for each of the first trials."""
_GROWTH = 3
"""Between two measurements live trials at most multiply by this, so that heavy ones show before they are many."""
_TRIAL_BYTES = 256 << 10
"""The least that a new trial is assumed to need."""
_ALWAYS_BYTES = 64 << 20
"""Trials may take this much however full the machine is."""
_RESERVE = 0.12
"""Of memory and of descriptors. Ray kills workers when 5% of memory is left."""


class Memory(NamedTuple):
    total: int
    available: int


def machine_memory() -> Memory:
    memory = psutil.virtual_memory()
    return Memory(memory.total, memory.available)


def first_capacity() -> int:
    """What a worker gets before anything is known of its trials."""
    by_memory = machine_memory().available // (os.cpu_count() or 1) // _FIRST_BYTES
    return min(_FIRST_TRIALS, max(16, min(by_memory, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8)))


class Capacity:
    def __init__(self, connections: Connections, read_memory: Callable[[], Memory], neighbours: int) -> None:
        """`neighbours` counts the workers that share this machine's memory, this one included."""
        self._connections, self._read_memory, self._neighbours = connections, read_memory, neighbours
        self._process = psutil.Process()
        self._descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._idle_bytes, self._idle_descriptors = self._process.memory_info().rss, self._process.num_fds()
        self._peak = self._settled_peak = self._peak_bytes = 0
        self._descriptors_each = 0.0
        self._measured_at, self._cpu_s = time.monotonic(), time.process_time()
        self.trials = first_capacity()
        self.shortage: str | None = None
        """What holds trials back, if anything does."""
        self.busy = 0.0
        """The share of a core in use."""

    def hold(self, live: int) -> None:
        self._peak = max(self._peak, live)

    def measure(self, live: int) -> bool:
        """Return whether it was time for a new measurement."""
        now = time.monotonic()
        if now - self._measured_at < _MEASURE_S or not self._peak:
            return False
        cpu_s = time.process_time()
        self.busy, self._measured_at, self._cpu_s = (cpu_s - self._cpu_s) / (now - self._measured_at), now, cpu_s

        memory = self._read_memory()
        spare = memory.available - _RESERVE * memory.total
        by_memory = self._by_memory(live, spare / self._neighbours)
        by_descriptors = self._by_descriptors(live)
        self.trials = max(1, int(min(by_memory, by_descriptors, max(self.trials, self._peak * _GROWTH))))
        if live >= by_descriptors - 1 or self._connections.crowded:
            self.shortage = f"file descriptors (ulimit -n is {self._descriptors})"
        else:
            self.shortage = "memory" if live >= self.trials and spare < _RESERVE * memory.total else None
        return True

    def _by_memory(self, live: int, spare: float) -> float:
        held = self._process.memory_info().rss - self._idle_bytes
        self._peak_bytes = max(self._peak_bytes, held)
        # Trials that began since the last measurement may have taken nothing yet.
        each = self._peak_bytes / (self._settled_peak or self._peak)
        self._settled_peak = self._peak
        new = max(_TRIAL_BYTES, each)
        return max(_ALWAYS_BYTES / new, live + (held + spare - live * each) / new)

    def _by_descriptors(self, live: int) -> float:
        """Model calls queue for a connection by themselves, so only descriptors that tools hold set a limit."""
        if live >= 8:
            held = self._process.num_fds() - self._idle_descriptors - len(self._connections.watchdog.watched)
            self._descriptors_each = max(self._descriptors_each * 0.98, held / live)
        if self._descriptors_each < 0.25:
            return math.inf
        return (self._descriptors * (1 - _RESERVE) - self._idle_descriptors) / (self._descriptors_each + 1)

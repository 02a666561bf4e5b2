"""How many live trials a worker can hold, judged from what its trials have used so far.

A trial is admitted twice: when it starts, and at its first tool call. Many trials can start while a slow model has yet
to answer any, and only their tools show what they take.
"""

import asyncio
import math
import os
import resource
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import psutil

from rollmill_workers.models.wire.connections import Connections

_MEASURE_S = 0.25
_FULL_TURN_S = 0.25
"""An event loop whose turns take this long is fully busy, even if other programs leave it little of a core."""
_FIRST_TRIALS = 256
_FEW = 16
"""Fewer trials than this say little, beside what loading a suite takes."""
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
    return min(_FIRST_TRIALS, max(_FEW, min(by_memory, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8)))


class ToolAdmission:
    """Lets a limited number of trials have begun on their tools. Those inside never wait, so they make room."""

    def __init__(self) -> None:
        self.limit = math.inf
        self.inside: set[str] = set()
        self.peak = 0
        self.queue: deque[tuple[str, asyncio.Future[None]]] = deque()

    async def enter(self, trial_id: str) -> None:
        if trial_id in self.inside:
            return
        if len(self.inside) < self.limit:
            self._admit(trial_id)
        else:
            turn = asyncio.get_running_loop().create_future()
            self.queue.append((trial_id, turn))
            await turn

    def leave(self, trial_id: str) -> None:
        self.inside.discard(trial_id)
        self.resize(self.limit)

    def resize(self, limit: float) -> None:
        self.limit = limit
        while self.queue and len(self.inside) < limit:
            trial_id, turn = self.queue.popleft()
            if not turn.cancelled():
                self._admit(trial_id)
                turn.set_result(None)

    def _admit(self, trial_id: str) -> None:
        self.inside.add(trial_id)
        self.peak = max(self.peak, len(self.inside))


class _MemoryEstimate:
    """How many of some set of trials fit, were they the cause of all that the worker has grown by."""

    def __init__(self) -> None:
        self._settled = 0

    def room(self, count: int, peak: int, held: int, peak_held: int, spare: float) -> float:
        # Trials that came since the last measurement may have taken nothing yet.
        each, self._settled = peak_held / max(_FEW, self._settled or peak), peak
        new = max(_TRIAL_BYTES, each)
        return max(_ALWAYS_BYTES / new, count + (held + spare - count * each) / new)


class Capacity:
    def __init__(self, connections: Connections, read_memory: Callable[[], Memory], neighbours: int) -> None:
        """`neighbours` counts the workers that share this machine's memory, this one included."""
        self._connections, self._read_memory, self._neighbours = connections, read_memory, neighbours
        self._process = psutil.Process()
        self._descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._idle_bytes, self._idle_descriptors = self._process.memory_info().rss, self._process.num_fds()
        self._peak = self._lately = self._peak_bytes = 0
        self._starting, self._working = _MemoryEstimate(), _MemoryEstimate()
        self._descriptors_each = self._turn_s = 0.0
        self._measured_at, self._cpu_s = time.monotonic(), time.process_time()
        self.trials = first_capacity()
        self.admission = ToolAdmission()
        self.admission.resize(self.trials)
        self.shortage: str | None = None
        """What holds trials back, if anything does."""
        self.busy = 0.0
        """The share of a core that the worker uses, or would."""

    def hold(self, live: int) -> None:
        self._peak, self._lately = max(self._peak, live), max(self._lately, live)

    def measure(self, live: int) -> bool:
        """Return whether it was time for a new measurement."""
        now, admission = time.monotonic(), self.admission
        if now - self._measured_at < _MEASURE_S or not self._peak:
            return False
        cpu_s = time.process_time()
        self.busy = max((cpu_s - self._cpu_s) / (now - self._measured_at), min(1, self._turn_s / _FULL_TURN_S))
        self._measured_at, self._cpu_s = now, cpu_s

        memory, held = self._read_memory(), self._process.memory_info().rss - self._idle_bytes
        self._peak_bytes = max(self._peak_bytes, held)
        spare = (memory.available - _RESERVE * memory.total) / self._neighbours
        use = held, self._peak_bytes, min(spare, spare / 2)  # both admissions draw on it
        by_memory = self._starting.room(live, self._peak, *use)
        by_descriptors, inside_by_descriptors = self._by_descriptors(live)
        self.trials = _step(self.trials, self._peak, min(by_memory, by_descriptors))
        inside_by_memory = (
            self._working.room(len(admission.inside), admission.peak, *use) if admission.peak else math.inf
        )
        admission.resize(_step(admission.limit, admission.peak, min(inside_by_memory, inside_by_descriptors)))

        lately, self._lately = self._lately + 1, live
        barred = admission.limit + 1 if admission.queue else 0
        if lately >= by_descriptors or barred >= inside_by_descriptors or self._connections.crowded:
            self.shortage = f"file descriptors (ulimit -n is {self._descriptors})"
        else:
            held_back = lately >= by_memory or barred >= inside_by_memory
            # With more than this to spare, the limit is only the caution of a ramp.
            self.shortage = "memory" if held_back and spare < _GROWTH * self._peak_bytes else None
        asyncio.get_running_loop().call_soon(self._time_turn, time.monotonic())
        return True

    def _time_turn(self, since: float) -> None:
        self._turn_s = time.monotonic() - since

    def _by_descriptors(self, live: int) -> tuple[float, float]:
        """How many may be live, and inside the admission. Model calls queue for a connection by themselves."""
        inside, connections = len(self.admission.inside), len(self._connections.watchdog.watched)
        if (holders := inside or live) >= 8:
            held = self._process.num_fds() - self._idle_descriptors - connections
            self._descriptors_each = max(self._descriptors_each * 0.98, held / holders)
        if self._descriptors_each < 0.25:
            return math.inf, math.inf
        room = self._descriptors * (1 - _RESERVE) - self._idle_descriptors
        connections = max(connections, min(live, self._connections.limit))
        return room / (self._descriptors_each + 1), max(1, (room - connections) / self._descriptors_each)


def _step(limit: float, peak: int, fits: float) -> int:
    return max(1, int(min(fits, max(limit, peak * _GROWTH))))

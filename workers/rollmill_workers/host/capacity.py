"""How many live trials a worker can hold, judged from what its trials have used so far.

Four times a second the worker divides the memory and file descriptors that it has gained by its number of trials, and
works out how many such trials fit in what is left. That sets two limits: on live trials, and on those that have begun
to call tools. The second is needed because a trial costs almost nothing until its first tool call, so thousands can
start while a slow model has yet to answer any, and then all allocate at once. What they grow by after that is
the business of `Growth`.
"""

import asyncio
import math
import os
import resource
import time
from collections import deque
from collections.abc import Callable

import psutil

from rollmill_envs.blocking.suite_thread import suite_thread
from rollmill_envs.sandbox.usage import sandboxes_bytes
from rollmill_workers.agents.processes import programs_bytes
from rollmill_workers.host.growth import Growth, Use
from rollmill_workers.host.memory import give_back_freed_memory, machine_memory
from rollmill_workers.models.wire.connections import Connections

_MEASURE_S = 0.25
_SATURATED_LAG_S = 0.25
"""An event loop that lags this much counts as fully busy, even if other programs leave it little CPU time."""
_FIRST_TRIALS = 256
_MIN_SAMPLE = 16
"""Memory is divided by at least this many trials, or the cost of loading a suite would pass for a trial's."""
_FIRST_BYTES = 32 << 20
"""The memory assumed for each trial before any has been measured."""
_GROWTH = 3
"""Between two measurements live trials at most multiply by this, so that heavy ones show before they are many."""
_TRIAL_BYTES = 256 << 10
"""The least that a new trial is assumed to need."""
_GUARANTEED_BYTES = 64 << 20
"""Trials may take this much however full the machine is."""
_RESERVE = 0.12
"""The share of memory and of descriptors that is kept free. Ray kills workers when 5% of memory is left."""


def first_capacity() -> int:
    """What a worker gets before anything is known of its trials."""
    by_memory = machine_memory().available // (os.cpu_count() or 1) // _FIRST_BYTES
    return min(_FIRST_TRIALS, max(_MIN_SAMPLE, min(by_memory, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8)))


class ToolAdmission:
    """A resizable semaphore that a trial takes at its first tool call and holds until it ends.

    A trial that holds it never waits for it again, so it can always finish and make room.
    """

    def __init__(self) -> None:
        self.limit = math.inf
        self.inside: set[str] = set()
        self.peak = 0
        self.queue: deque[tuple[str, asyncio.Future[None]]] = deque()

    def enter(self, trial_id: str) -> asyncio.Future[None] | None:
        if trial_id in self.inside or len(self.inside) < self.limit:
            self._admit(trial_id)
            return None
        turn = asyncio.get_running_loop().create_future()
        self.queue.append((trial_id, turn))
        return turn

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
    """How many trials of one kind fit in memory, assuming that they caused all of the worker's growth."""

    def __init__(self) -> None:
        self._previous_peak = 0

    def room(self, count: int, peak: int, held: int, peak_held: int, spare: float) -> float:
        """`count` trials hold `held` bytes now, `peak` and `peak_held` are the most so far, and `spare` is free."""
        # Divide by the previous peak: trials that came since then may have allocated nothing yet.
        each, self._previous_peak = peak_held / max(_MIN_SAMPLE, self._previous_peak or peak), peak
        new = max(_TRIAL_BYTES, each)
        # Each present trial may still grow to `each`, and new ones share what is left after that.
        return max(_GUARANTEED_BYTES / new, count + (held + spare - count * each) / new)


class Capacity:
    def __init__(self, connections: Connections, neighbours: int, is_at_work: Callable[[str], bool]) -> None:
        """`neighbours` counts the workers that share this machine's memory, this one included."""
        self._connections, self._neighbours = connections, neighbours
        self._process = psutil.Process()
        self._descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._idle_bytes, self._idle_descriptors = self._process.memory_info().rss, self._process.num_fds()
        self._live = self._peak = self._recent_peak = self._peak_bytes = self._bytes_elsewhere = 0
        self._live_memory, self._tool_memory = _MemoryEstimate(), _MemoryEstimate()
        self._descriptors_each = self._loop_lag_s = 0.0
        self._measured_at, self._cpu_s = time.monotonic(), time.process_time()
        self.trials = first_capacity()
        self.admission = ToolAdmission()
        self.admission.resize(self.trials)
        self.growth = Growth(self._use, is_at_work)
        self.shortage: str | None = None
        """What holds trials back, if anything does."""
        self.busy = 0.0
        """The share of a core that the worker uses, or would."""

    def hold(self, live: int) -> None:
        """Note the number of live trials, whose peak may fall between two measurements."""
        self._peak, self._recent_peak = max(self._peak, live), max(self._recent_peak, live)
        self._live = live

    def leave(self, trial_id: str) -> None:
        self._live -= 1
        self.admission.leave(trial_id)
        self.growth.leave(trial_id)

    def _held_and_spare(self) -> tuple[int, float]:
        memory, held = machine_memory(), self._process.memory_info().rss - self._idle_bytes + self._bytes_elsewhere
        return held, (memory.available - _RESERVE * memory.total) / self._neighbours

    def _use(self) -> Use:
        held, spare = self._held_and_spare()
        return Use(self._live, held, max(held + spare, 2 * _GUARANTEED_BYTES), suite_thread.backlog)

    def measure(self, live: int) -> bool:
        """Update both limits if a measurement is due, and say whether it was."""
        now, admission = time.monotonic(), self.admission
        if now - self._measured_at < _MEASURE_S or not self._peak:
            return False
        cpu_s = time.process_time()
        self.busy = max((cpu_s - self._cpu_s) / (now - self._measured_at), min(1, self._loop_lag_s / _SATURATED_LAG_S))
        self._measured_at, self._cpu_s = now, cpu_s

        self._bytes_elsewhere = programs_bytes() + sandboxes_bytes()
        if self.growth.going_on is not None:
            give_back_freed_memory()
        self.growth.look()
        held, spare = self._held_and_spare()
        self._peak_bytes = max(self._peak_bytes, held)
        use = held, self._peak_bytes, min(spare, spare / 2)  # half for each limit, but a deficit in full
        by_memory = self._live_memory.room(live, self._peak, *use)
        if self.growth.is_holding_back:  # a new trial would only wait too
            by_memory = min(by_memory, len(self.growth.going_on or ()))
        by_descriptors, tools_by_descriptors = self._by_descriptors(live)
        self.trials = _next_limit(self.trials, self._peak, min(by_memory, by_descriptors))
        tools_by_memory = (
            self._tool_memory.room(len(admission.inside), admission.peak, *use) if admission.peak else math.inf
        )
        admission.resize(_next_limit(admission.limit, admission.peak, min(tools_by_memory, tools_by_descriptors)))

        # Name a shortage only if one more trial would have met the limit that it sets.
        recent_peak, self._recent_peak = self._recent_peak + 1, live
        next_in_tools = admission.limit + 1 if admission.queue else 0
        if recent_peak >= by_descriptors or next_in_tools >= tools_by_descriptors or self._connections.crowded:
            self.shortage = f"file descriptors (ulimit -n is {self._descriptors})"
        else:
            held_back = recent_peak >= by_memory or next_in_tools >= tools_by_memory
            # With this much to spare, the limit comes from a cautious early estimate and will soon rise.
            self.shortage = "memory" if held_back and spare < _GROWTH * self._peak_bytes else None
        asyncio.get_running_loop().call_soon(self._measure_lag, time.monotonic())
        return True

    def _measure_lag(self, since: float) -> None:
        self._loop_lag_s = time.monotonic() - since

    def _by_descriptors(self, live: int) -> tuple[float, float]:
        """How many trials may be live, and how many may call tools. Model connections have a limit of their own."""
        inside, connections = len(self.admission.inside), len(self._connections.watchdog.watched)
        if (holders := inside or live) >= 8:  # with fewer, the worker's own files would pass for the trials'
            held = self._process.num_fds() - self._idle_descriptors - connections
            # A slowly decaying maximum, since tools open files in bursts.
            self._descriptors_each = max(self._descriptors_each * 0.98, held / holders)
        if self._descriptors_each < 0.25:  # these trials hold no files
            return math.inf, math.inf
        room = self._descriptors * (1 - _RESERVE) - self._idle_descriptors
        connections = max(connections, min(live, self._connections.limit))
        # A live trial also needs one descriptor for its model call.
        return room / (self._descriptors_each + 1), max(1, (room - connections) / self._descriptors_each)


def _next_limit(limit: float, peak: int, fits: float) -> int:
    """Fall to what fits at once, but rise only to a multiple of the most trials that have been seen."""
    return max(1, int(min(fits, max(limit, peak * _GROWTH))))

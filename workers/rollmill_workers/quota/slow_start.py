"""A worker's own caution towards a model, which needs no word from the coordinator. No I/O."""

import math

_FIRST_CALLS = 4
_DOUBLING_S = 0.08
_STEP_S = 0.02
_SHORTEST_RUN = 3
"""Refusals in a row that mean a wall, where lone ones are rare."""
_FLUKE = 1e-5
"""Where they are common, a run must be this unlikely to come by chance."""
_MEMORY = 0.95
_FEW = 3
"""This many lone refusals say nothing about their usual share."""
_FIRST_PAUSE_S = 0.1
_PROBE_S = 0.03
"""After a pause one call goes ahead of the others by this long."""
_LONGEST_PAUSE_S = 5.0


class SlowStart:
    """Lets calls in flight double every 80 ms, so that an unknown limit meets a few calls and not a stampede."""

    def __init__(self) -> None:
        self.ceiling: float = _FIRST_CALLS
        """A call may start at once while fewer than this are in flight."""
        self.solid = False
        """The last refusal prolonged a run."""
        self._base: int | None = 0
        """The calls that were in flight when the last pause ended."""
        self._growth: float = _FIRST_CALLS
        self._grown_at: float | None = None
        self._paused_at = self._paused_until = -math.inf
        self._pauses = 0
        self._run = 0
        self._last_refused = -1
        self._lone, self._among = 0.0, 1.0

    @property
    def walled(self) -> bool:
        return self._pauses >= 3

    def wait(self, in_flight: int, paced: bool, now: float) -> float:
        if now < self._paused_until:
            return self._paused_until - now
        if self._base is None:
            self._base = in_flight
            self._paused_until = now + _PROBE_S
            return 0
        if paced:
            return 0
        if in_flight >= self._base + self._growth:
            if self._grown_at is not None:
                self._growth *= 2 ** (min(now - self._grown_at, _DOUBLING_S) / _DOUBLING_S)
            self._grown_at = now
        self.ceiling = self._base + self._growth
        return 0 if in_flight < self.ceiling else _STEP_S

    def refused(self, number: int, sent_at: float, retry_after: float | None, now: float) -> bool:
        """Note the refusal of the `number`th call, and say whether it begins a pause."""
        # Each call in between passed, unless its refusal is merely late; then it counts twice.
        passed = number - self._last_refused - 1
        if passed > 0:
            self._lone, self._among = self._lone * _MEMORY + 1, self._among * _MEMORY + passed + 1
        share = (self._lone - _FEW) / self._among
        wall = max(_SHORTEST_RUN, round(math.log(_FLUKE, share))) if share > 0 else _SHORTEST_RUN
        self._run = min(wall + 1, max(0, self._run - max(passed, -1)) + 1)
        if self._last_refused < 0:  # the first refusal ever: better one needless pause than more calls into a wall
            self._run = wall
        self.solid = passed <= 0 and self._run >= wall
        if self._run == 1:
            self._pauses = 0
        self._last_refused = max(number, self._last_refused)
        # Calls that left before the last pause say nothing new, and must not push its end further out.
        if self._run < wall or sent_at <= self._paused_at:
            return False
        pause_s = min(_FIRST_PAUSE_S * 2 ** min(self._pauses, 10), retry_after or math.inf, _LONGEST_PAUSE_S)
        self._pauses += 1
        self._lone = max(0, self._lone - 1)
        self._paused_at, self._paused_until = now, now + max(_FIRST_PAUSE_S, pause_s)
        self.ceiling, self._base, self._growth, self._grown_at = 0, None, 1, None
        return True

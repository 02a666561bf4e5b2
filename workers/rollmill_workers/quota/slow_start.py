"""Slow start and back-off for one worker's calls to one model. No I/O, and the caller gives the time.

The coordinator needs a round trip to react to refusals, in which a worker could send thousands of calls. So the worker
protects the endpoint by itself, much as TCP does: it ramps up its calls in flight, pauses when they are refused one
after another, and then sends one probe and ramps up again.
"""

import math

_FIRST_CALLS = 4
_DOUBLING_S = 0.08
_RECHECK_S = 0.02
_SHORTEST_STREAK = 3
"""This many refusals in a row mean that a limit has been reached."""
_FALSE_ALARM = 1e-5
"""Some endpoints refuse calls at random. There, a streak must be so long that chance gives it this rarely."""
_DECAY = 0.95
"""The weight that earlier refusals keep in the estimate of how many are random."""
_IGNORED_REFUSALS = 3
"""Left out of that estimate, so that a few isolated refusals do not raise the threshold."""
_FIRST_PAUSE_S = 0.1
_PROBE_S = 0.03
"""After a pause one call goes first, and the others wait this long in case it is refused."""
_LONGEST_PAUSE_S = 5.0


class SlowStart:
    """Lets calls in flight double every 80 ms, so that an unknown limit refuses a few calls and not thousands."""

    def __init__(self) -> None:
        self.ceiling: float = _FIRST_CALLS
        """A call may start at once while fewer than this are in flight."""
        self.in_streak = False
        """The last refusal extended a streak too long to be chance."""
        self._base: int | None = 0
        """The calls that were in flight when the last pause ended; None during a pause."""
        self._window: float = _FIRST_CALLS
        """How many more than those may be in flight."""
        self._grown_at: float | None = None
        self._paused_at = self._paused_until = -math.inf
        self._pauses = 0
        self._streak = 0
        self._last_refused = -1
        self._isolated, self._observed = 0.0, 1.0
        """Decaying counts of the refusals that followed an accepted call, and of all calls."""

    @property
    def blocked(self) -> bool:
        """The endpoint has gone on refusing through several pauses."""
        return self._pauses >= 3

    def wait(self, in_flight: int, paced: bool, now: float) -> float:
        """Seconds until the next call may start. Calls that a rate limit already spaces out are `paced`."""
        if now < self._paused_until:
            return self._paused_until - now
        if self._base is None:  # the pause is over, and this call is the probe
            self._base = in_flight
            self._paused_until = now + _PROBE_S
            return 0
        if paced:
            return 0
        if in_flight >= self._base + self._window:  # grow only while the window is full
            if self._grown_at is not None:
                self._window *= 2 ** (min(now - self._grown_at, _DOUBLING_S) / _DOUBLING_S)
            self._grown_at = now
        self.ceiling = self._base + self._window
        return 0 if in_flight < self.ceiling else _RECHECK_S

    def refused(self, number: int, sent_at: float, retry_after: float | None, now: float) -> bool:
        """Note the refusal of the `number`th call, and say whether it begins a pause."""
        # Calls since the last refused one count as accepted. Refusals may arrive out of order: `passed` is then
        # negative, and the streak grows by two to take back the call that was wrongly counted.
        passed = number - self._last_refused - 1
        if passed > 0:
            self._isolated, self._observed = self._isolated * _DECAY + 1, self._observed * _DECAY + passed + 1
        # If this share of calls is refused at random, n in a row have the probability share ** n.
        share = (self._isolated - _IGNORED_REFUSALS) / self._observed
        threshold = max(_SHORTEST_STREAK, round(math.log(_FALSE_ALARM, share))) if share > 0 else _SHORTEST_STREAK
        # An accepted call shortens the streak but does not end it: an endpoint at its limit still accepts some.
        self._streak = min(threshold + 1, max(0, self._streak - max(passed, -1)) + 1)
        if self._last_refused < 0:  # the very first refusal always pauses: that costs less than a burst of refusals
            self._streak = threshold
        self.in_streak = passed <= 0 and self._streak >= threshold
        if self._streak == 1:
            self._pauses = 0
        self._last_refused = max(number, self._last_refused)
        # Calls that left before the last pause say nothing new, and must not push its end further out.
        if self._streak < threshold or sent_at <= self._paused_at:
            return False
        pause_s = min(_FIRST_PAUSE_S * 2 ** min(self._pauses, 10), retry_after or math.inf, _LONGEST_PAUSE_S)
        self._pauses += 1
        self._isolated = max(0, self._isolated - 1)  # the refusal that began this streak was not random
        self._paused_at, self._paused_until = now, now + max(_FIRST_PAUSE_S, pause_s)
        self.ceiling, self._base, self._window, self._grown_at = 0, None, 1, None
        return True

"""How fast one worker's calls in flight to one model may grow. No I/O, and the caller gives the time."""

_FIRST_CALLS = 4
_DOUBLING_S = 0.08
_RECHECK_S = 0.01


class Ramp:
    """Calls in flight double every 80 ms, so that an unknown limit refuses a few calls and not thousands."""

    def __init__(self, ceiling: float = _FIRST_CALLS) -> None:
        self.ceiling = ceiling
        self._grown_at: float | None = None

    def wait(self, in_flight: int, now: float) -> float:
        """Seconds until the next call may start."""
        if in_flight >= self.ceiling:
            if self._grown_at is not None:
                self.ceiling *= 2 ** (min(now - self._grown_at, _DOUBLING_S) / _DOUBLING_S)
            self._grown_at = now
        return 0 if in_flight < self.ceiling else _RECHECK_S

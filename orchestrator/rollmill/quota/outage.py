"""Tells a dead endpoint from bad luck, across all of a sweep's workers. No I/O, and the caller gives the time."""

from rollmill_workers.quota.messages import Traffic

_NEVER_REACHED_S = 5.0
_UNREACHABLE_S = 30.0
"""Long enough for a server to restart."""
_FAILING_S = 300.0


class OutageWatch:
    """One model. Any reply, to any worker, clears it."""

    def __init__(self, concurrency: int) -> None:
        self._too_many = min(32, 8 + 2 * concurrency)
        self._reached = False
        self._abandoned = self._failures = 0
        self._unreachable_since: float | None = None
        self._failing_since: float | None = None

    def verdict(self, traffic: Traffic, now: float) -> str | None:
        """Why the run should stop, if it should."""
        if traffic.replies or traffic.refused or traffic.failed > traffic.unreachable:
            self._reached, self._unreachable_since = True, None
        if traffic.replies:
            self._abandoned, self._failures, self._failing_since = 0, 0, None
            return None
        self._abandoned += traffic.abandoned
        if self._abandoned >= self._too_many:
            return f"failed {self._abandoned} trials in a row"
        if traffic.unreachable:
            self._unreachable_since = now if self._unreachable_since is None else self._unreachable_since
            if (seconds := now - self._unreachable_since) >= (_UNREACHABLE_S if self._reached else _NEVER_REACHED_S):
                return f"could not be reached for {seconds:.0f} s"
        if traffic.refused or traffic.failed:
            self._failures += traffic.refused + traffic.failed
            self._failing_since = now if self._failing_since is None else self._failing_since
            if (seconds := now - self._failing_since) >= _FAILING_S and self._failures >= self._too_many:
                return f"has refused or failed every call for {seconds:.0f} s"
        return None

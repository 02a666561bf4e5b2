"""The warning about a function that keeps other trials waiting for the suite thread."""

import threading
from collections import defaultdict

_WINDOW_S = 1.0
_QUICK_S = 0.001
"""A queue of calls that are quicker than this is a burst, which more threads would not speed up."""


class Delays:
    def __init__(self) -> None:
        self.calls = 0
        """Begun in this window."""
        self._window_s = 0.0
        self._held_s: defaultdict[str, float] = defaultdict(float)
        self._warned: set[str] = set()

    def note(self, name: str, seconds: float, waiting: int) -> None:
        """`name` has had the thread for a moment, with `waiting` calls behind it."""
        self._window_s += seconds
        if waiting:
            self._held_s[name] += seconds
        if self._window_s < _WINDOW_S:
            return
        if sum(self._held_s.values()) > max(_WINDOW_S / 2, self.calls * _QUICK_S):
            longest_s = max(self._held_s.values())
            for culprit, held_s in self._held_s.items():
                if held_s >= longest_s / 2 and culprit not in self._warned:
                    self._warned.add(culprit)
                    # On a new thread: it is outside every trial's context, and a full pipe holds up no call.
                    threading.Thread(target=_warn, args=(culprit,), daemon=True).start()
        self.calls, self._window_s = 0, 0.0
        self._held_s.clear()


def _warn(name: str) -> None:
    import structlog

    structlog.get_logger().warning(
        f"{name} holds up other trials, since synchronous code runs one call at a time. Declare a tool that is safe "
        "on several threads with Tool.from_function(f, parallel=True), Suite(parallel_tools=True) or "
        "run.parallel_tools. Make a slow grader async."
    )

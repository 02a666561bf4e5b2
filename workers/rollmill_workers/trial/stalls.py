"""When the event loop stood still. Time limits run on meanwhile, those of trials that did not block it too."""

import asyncio
import time
from collections import deque
from contextvars import Context

MATERIAL = 0.1
"""Of the time that an agent gave a call. If more went on our queues or a stall, it was not the model that was slow."""
STALLED = (
    "The agent gave up on a call while its worker's event loop stood still. Run slow synchronous code with "
    "asyncio.to_thread, in every agent and async tool of the sweep, or lower run.concurrency."
)
_BEAT_S = 0.1
_SHORTEST_S = 0.5
"""Any busy machine has shorter ones."""
_KEPT = 1000


class Stalls:
    """One timer for many trials, which runs from the first `enter` to the last `leave`."""

    def __init__(self) -> None:
        self.beat_at = 0.0
        self._trials = 0
        self._past: deque[tuple[float, float]] = deque(maxlen=_KEPT)
        """The end and the length of each."""
        self._timer: asyncio.TimerHandle | None = None

    def enter(self) -> None:
        self._trials += 1
        if not self._timer:
            self._beat()

    def leave(self) -> None:
        self._trials -= 1
        if self._timer and not self._trials:
            self._timer.cancel()
            self._timer = None

    def held_up(self, since: float) -> bool:
        """Whether they took a good part of this wait. One just before it counts: its limit may have been running."""
        now = time.monotonic()
        past_s = sum(seconds for end, seconds in self._past if end > since - _BEAT_S)
        return past_s + self._overdue_s(now) > MATERIAL * (now - since)

    def _overdue_s(self, now: float) -> float:
        late_s = now - self.beat_at - _BEAT_S
        return late_s if self._timer and late_s > _SHORTEST_S else 0.0

    def _beat(self) -> None:
        now = time.monotonic()
        if seconds := self._overdue_s(now):
            self._past.append((now, seconds))
        self.beat_at = now
        self._timer = asyncio.get_running_loop().call_later(_BEAT_S, self._beat, context=Context())

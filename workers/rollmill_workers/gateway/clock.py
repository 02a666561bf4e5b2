"""The time that counts against a program's `timeout`."""

import math
import time

from rollmill_workers.models.turn import ON_THE_WIRE, Caller
from rollmill_workers.trial.watch import Watch

LOOK_S = 0.1


class Clock:
    """It stands still while the trial waits in any queue of rollmill's, and while the worker does not run."""

    __slots__ = ("_began", "_looked_at", "_watch", "callers", "models_s", "own_s", "replaying")

    def __init__(self, watch: Watch) -> None:
        self._watch, self._looked_at = watch, time.monotonic()
        self.callers: list[Caller] = []
        self.replaying = 0
        """Calls that wait for the record."""
        self.own_s = self.models_s = 0.0
        """With no model at work, and with any. The second goes on record, since a replay does not spend it again."""
        self._began: dict[int, tuple[Caller, float]] = {}
        """`models_s` as each call was first seen, by the id of its caller. Holding that keeps the id its own."""

    @property
    def is_held_up(self) -> bool:
        """A call of any role waits for quota, a retry or the end of a pause, or a tool waits for its turn."""
        callers = self._all_callers()
        in_a_queue = self._watch.pauses > len(callers) + self.replaying
        return in_a_queue or any(caller.waiting != ON_THE_WIRE for caller in callers)

    def look(self) -> None:
        now, callers = time.monotonic(), self._all_callers()
        passed_s, self._looked_at = min(now - self._looked_at, 5 * LOOK_S), now
        self._began = {id(caller): self._began.get(id(caller), (caller, self.models_s)) for caller in callers}
        if retried := [began_s for caller, began_s in self._began.values() if is_retried(caller)]:
            self.models_s = min(self.models_s, *retried)  # failed attempts are the endpoint's time
        elif not self.is_held_up:
            if callers or self.replaying:
                self.models_s += passed_s
            else:
                self.own_s += passed_s

    def _all_callers(self) -> list[Caller]:
        latest = self._watch.caller  # which may be the simulated user's
        return self.callers if not latest or any(one is latest for one in self.callers) else [*self.callers, latest]


def is_retried(caller: Caller) -> bool:
    return caller.delayed_s == math.inf

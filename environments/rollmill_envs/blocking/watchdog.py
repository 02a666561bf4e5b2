"""A thread that keeps time for the calls that run on other threads."""

import os
import threading
from collections.abc import Callable
from time import monotonic, process_time, sleep

_TICK_S = 0.01
_QUIET_TICK_S = 0.05
"""While no call is caught running. Each tick takes the interpreter's lock from the event loop."""
_TICKS_TO_REST = 20


class Watchdog:
    """Its clock counts the time in which a call could run, not the time on the wall.

    It waits for the interpreter's lock as the calls do, and a tick counts the same however late it comes. So the clock
    stands still in a stopped process, and slows down when many calls compute at once.
    """

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.lock = threading.RLock()
        """Held during ticks. Reentrant, since the garbage collector may close a waiting coroutine at any point."""
        self._watched: dict[int, Callable[[float], None]] = {}
        self._quiet_ticks = 0
        self._running = False

    def watch(self, thread: int, on_tick: Callable[[float], None]) -> None:
        """Have `on_tick` called with the seconds of each tick. Hold the lock."""
        self._watched[thread] = on_tick
        self._quiet_ticks = 0
        if not self._running:
            threading.Thread(target=self._run, name="rollmill-watchdog", daemon=True).start()
            self._running = True

    def forget(self, thread: int) -> None:
        self._watched.pop(thread, None)

    def _run(self) -> None:
        while True:
            wall, cpu = monotonic(), process_time()
            sleep(_TICK_S if self._watched else _QUIET_TICK_S)
            with self.lock:
                if self._watched:
                    # Native code that keeps the interpreter's lock delays ticks, and has run all that time.
                    computed_s = min(monotonic() - wall, process_time() - cpu)
                    seconds = max(_TICK_S, computed_s / len(self._watched))
                    for on_tick in list(self._watched.values()):
                        on_tick(seconds)
                elif self._quiet_ticks < _TICKS_TO_REST:
                    self._quiet_ticks += 1
                else:
                    self._running = False
                    return


watchdog = Watchdog()

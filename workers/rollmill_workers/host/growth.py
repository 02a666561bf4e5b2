"""Keeps room for what live trials will grow to.

Nobody knows how long a trial will be, so all go on while memory is plentiful. Once they have filled two thirds of it,
only the oldest do: as many as could take all the steps that `max_steps` leaves them in half of what is free. The others
wait before their next step. Should the oldest all wait for something that those hold, such as a turn at tools, room on
disk or an agent's lock, they are joined by one waiting trial after another. So one can always finish and make room.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

_SHORT = 2 / 3
_SHORT_WHEN_STILL, _STILL_S = 0.9, 1.0
"""If those that may go on do not, they may be waiting for the others, and take no memory meanwhile."""
_STILL_AT_WORK_S = 30.0
"""The same for those in a model call or a tool, which is likelier to be slow than to wait for other trials."""
_UNSEEN_BYTES, _FEWEST_STEPS = 16 << 20, 16
"""A step is assumed to take so much until memory has been looked at again, so that sudden growth shows in time."""
_SOONEST_S, _LATEST_S = 0.01, 0.1
"""Between two looks while trials wait."""
_NOTABLE = 1 / 32
"""Growth by this share of the memory tells what a step takes."""


class Use(NamedTuple):
    """Of a worker's trials."""

    live: int
    held: float
    room: float
    """All that they may hold."""
    unseen_steps: int
    """Those that have been let through, and whose tools have yet to run."""


class Growth:
    def __init__(self, read_use: Callable[[], Use], is_at_work: Callable[[str], bool]) -> None:
        self._read_use, self._is_at_work = read_use, is_at_work
        self._steps: dict[str, int] = {}
        """Of each live trial, oldest first."""
        self._live_steps = self._max_steps = self._taken = 0
        self._allowance = _FEWEST_STEPS
        self._waiting: deque[tuple[str, asyncio.Future[None]]] = deque()
        self._waking = 0
        """Trials that have been let through since the last turn of the event loop."""
        self._timer: asyncio.TimerHandle | None = None
        self._looked_at = self._moved_at = 0.0
        self._taken_at_look = self._taken_at_mark = 0
        self._bytes_at_mark = self._step_bytes = 0.0
        self._short = _SHORT
        self._joined: set[str] = set()
        """Those that go on whatever their age, since the oldest may be waiting for them."""
        self.going_on: set[str] | None = None
        """None while memory is plentiful."""

    @property
    def is_holding_back(self) -> bool:
        return self.going_on is not None and len(self.going_on) < len(self._steps)

    def step(self, trial_id: str, max_steps: int) -> asyncio.Future[None] | None:
        """What a trial awaits before a step other than its first, if anything."""
        if trial_id not in self._steps:
            self._steps[trial_id], self._max_steps = 0, max(self._max_steps, max_steps)
        if self._allowance <= 0 and time.monotonic() - self._looked_at >= _SOONEST_S:
            self.look()
        if self._take(trial_id):
            return None
        self._waiting.append((trial_id, turn := asyncio.get_running_loop().create_future()))
        self._look_later()
        return turn

    def leave(self, trial_id: str) -> None:
        self._live_steps -= self._steps.pop(trial_id, 0)
        self._joined.discard(trial_id)
        if self.going_on:
            self.going_on.discard(trial_id)
        self._short, self._taken_at_look = _SHORT, -1

    def look(self) -> None:
        use, self._looked_at = self._read_use(), time.monotonic()
        if self._taken != self._taken_at_look or not (self._waiting and self.going_on):
            self._taken_at_look, self._moved_at = self._taken, self._looked_at
        elif self._looked_at - self._moved_at > _STILL_S:
            self._let_more_go_on(self.going_on, is_slow=use.unseen_steps > 0)
        self._measure_step(use)
        free = use.room - use.held
        self.going_on = self._oldest(free / 2) if self._steps and free < use.room * (1 - self._short) else None
        self._allowance = max(_FEWEST_STEPS, int(free / _UNSEEN_BYTES)) - use.unseen_steps - self._waking
        self._release()

    def _let_more_go_on(self, going_on: set[str], *, is_slow: bool) -> None:
        """Those that may go on have not."""
        is_at_work = is_slow or any(map(self._is_at_work, going_on))
        if is_at_work and self._looked_at - self._moved_at <= _STILL_AT_WORK_S:
            return
        if self._short == _SHORT_WHEN_STILL and not is_at_work:
            others = (one for one, _ in self._waiting if one in self._steps and one not in going_on)
            self._joined.update(islice(others, 1))
        self._short, self._moved_at = _SHORT_WHEN_STILL, self._looked_at

    def _measure_step(self, use: Use) -> None:
        """The average so far, or what the latest steps took if that is more."""
        grown, taken = use.held - self._bytes_at_mark, max(1, self._taken - self._taken_at_mark)
        notable = use.room * _NOTABLE
        # Growth may have had another cause, such as writing a shard. Steps that then add little show it.
        lately = grown / max(_FEWEST_STEPS, taken) if grown > notable else min(self._step_bytes, notable / taken)
        self._step_bytes = max(lately, use.held / max(_FEWEST_STEPS, self._live_steps + use.live))
        if abs(grown) > notable:
            self._bytes_at_mark, self._taken_at_mark = use.held, self._taken

    def _oldest(self, free: float) -> set[str]:
        chosen: set[str] = set()
        for trial_id, steps in self._steps.items():
            free -= self._step_bytes * max(self._max_steps - steps, 1 + steps // 4)  # a reply may call several tools
            if chosen and free < 0:
                break
            chosen.add(trial_id)
        return chosen | self._joined

    def _take(self, trial_id: str) -> bool:
        if self._allowance <= 0 or (self.going_on is not None and trial_id not in self.going_on):
            return False
        self._allowance -= 1
        self._steps[trial_id] += 1
        self._live_steps += 1
        self._taken += 1
        return True

    def _release(self) -> None:
        passed_over = []
        while self._waiting and self._allowance > 0:
            trial_id, turn = waiter = self._waiting.popleft()
            if turn.done():
                continue
            if trial_id not in self._steps or self._take(trial_id):  # a task may outlive its trial
                turn.set_result(None)
                turn.get_loop().call_soon(self._woke)
                self._waking += 1
            else:
                passed_over.append(waiter)
        self._waiting.extendleft(reversed(passed_over))
        self._look_later()

    def _woke(self) -> None:
        self._waking -= 1

    def _look_later(self) -> None:
        if self._waiting and not self._timer:
            delay_s = _SOONEST_S if self._allowance <= 0 else _LATEST_S
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self.look()

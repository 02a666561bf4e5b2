"""What a trial is doing, as it declares it: for timeouts, for `status`, and for blame after a crash."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from rollmill_envs.protocol import Activity
from rollmill_workers.crash_markers import CrashMarkers
from rollmill_workers.models.turn import Caller

ToolTurn = Callable[[str, float], Awaitable[None]]

AGENT_CODE = "the agent's own code"
LOOKS = 8
"""A worker looks at its trials so often within `run.tool_timeout`. A process that was paused has not been looking."""
NOTICEABLE_S = 0.1
"""An agent that gives up on an action that was held back for longer might have waited for the tool alone."""
LONG_HELD_S = 1.0
"""Once a trial has been held back for longer in all, a time limit over several steps may run out because of it."""
GAVE_UP_WHEN_HELD = "The agent gave up after it had waited for the worker to have room. Lower run.concurrency."
FOR_MEMORY = "memory"


class _Held:
    """A stopwatch that runs while any of a trial's tasks is held back."""

    __slots__ = ("_past_s", "_since", "waits")

    def __init__(self) -> None:
        self._past_s = self._since = 0.0
        self.waits = 0

    @property
    def seconds(self) -> float:
        return self._past_s + (time.monotonic() - self._since if self.waits else 0.0)

    def count(self, waits: int) -> None:
        self._past_s, self._since = self.seconds, time.monotonic()
        self.waits += waits


class Watch(Activity):
    __slots__ = ("_held", "_looks", "_markers", "_paused", "_slot", "_trial_id", "_turn", "caller", "step")

    def __init__(self, trial_id: str, markers: CrashMarkers, turn: ToolTurn | None = None) -> None:
        self._trial_id, self._markers, self._turn = trial_id, markers, turn
        self._slot: int | None = None
        self._paused = self._looks = 0
        self._held: _Held | None = None
        self.step: str | None = None
        self.caller: Caller | None = None
        """Of the latest model call, while it lasts."""

    def begin(self, step: str | None) -> None:
        self.step, self._looks = step, 0
        self._mark()

    def pause(self) -> None:
        self._paused += 1
        if self._slot is not None:
            self._mark()

    def resume(self) -> None:
        self._paused -= 1
        if self.step is AGENT_CODE:
            self._looks = 0
        self._mark()

    async def hold(self, turn: asyncio.Future[None]) -> None:
        """Wait for the worker to have room. That counts as queueing, and against no time limit."""
        self._held = held = self._held or _Held()
        held.count(1)
        self.pause()
        try:
            await turn
        finally:
            held.count(-1)
            self.resume()

    @property
    def held_s(self) -> float:
        return self._held.seconds if self._held else 0.0

    @property
    def is_held(self) -> bool:
        return self._held is not None and self._held.waits > 0

    @property
    def is_at_work(self) -> bool:
        """In a model call or the environment's code. Anywhere else it may be waiting for another trial."""
        return self.caller.waiting != FOR_MEMORY if self.caller else not self._paused and self.step is not AGENT_CODE

    @property
    def pauses(self) -> int:
        return self._paused

    async def turn(self, tool: str, rpm: float) -> None:
        if self._turn:
            await self._turn(tool, rpm)

    def overdue(self) -> bool:
        """Take one look."""
        self._looks += self.step is not None and not self._paused
        return self._looks > LOOKS

    def waiting_for(self) -> str:
        if self.caller:
            return self.caller.waiting.format(self.caller.role)
        return f"its turn for {self.step}" if self._paused and self.step else self.step or "its turn"

    def _mark(self) -> None:
        slot, self._slot = self._slot, None
        if slot is not None:
            self._markers.leave(slot)
        if self.step and not self._paused:
            self._slot = self._markers.enter(self._trial_id, own_slot=self.step is not AGENT_CODE)

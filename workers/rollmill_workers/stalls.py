"""Ending trials that await their environment for ever. It is read off their stacks, so trials spend nothing on it."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

from rollmill_workers.trial.actor import TrialActor
from rollmill_workers.trial.speaker import Speaker
from rollmill_workers.trial.stage import House

_STEPS = frozenset({"reset", "respond", "grade", "close"})
_LOOKS = 8
"""In each span of the limit."""


class StallWatch:
    def __init__(self, house: House) -> None:
        self._in_tools, self._limit_s = house.in_tools, house.job.run.tool_timeout
        self._next_look = 0.0
        self._seen: dict[str, tuple[Any, float]] = {}
        """By trial: the step that it was in at the last look, and since when."""

    def expire(self, trials: Mapping[str, TrialActor]) -> None:
        now, too_long = time.monotonic(), f"took over {self._limit_s:g} s (run.tool_timeout)"
        for trial_id, _ in takewhile(lambda call: call[1] < now - self._limit_s, self._in_tools.items()):
            if trial := trials.get(trial_id):
                trial.interrupt("environment", f"a tool call {too_long}")
        for trial, step in self._overdue(trials, now):
            if step == "reset" and not trial.replayable:
                continue  # it may be queueing for something outside, such as a server's next free session
            trial.interrupt("grader" if step == "grade" else "environment", f"the environment's {step} {too_long}")

    def _overdue(self, trials: Mapping[str, TrialActor], now: float) -> Iterator[tuple[TrialActor, str]]:
        """Trials that have been in one step for the whole limit, and were never seen waiting for a model in it."""
        if now < self._next_look:
            return
        self._next_look = now + self._limit_s / _LOOKS
        before, self._seen = self._seen, {}
        for trial_id, trial in trials.items():
            if step := _environment_step(trial.task):
                seen, since = before.get(trial_id, (None, now))
                if seen is step and now - since > self._limit_s:
                    yield trial, step.cr_code.co_name
                else:
                    self._seen[trial_id] = step, since if seen is step else now


def _environment_step(task: asyncio.Task[None]) -> Any:
    step = None
    awaited: Any = task.get_coro()
    while code := getattr(awaited, "cr_code", None):
        if code is Speaker.ask.__code__:
            return None
        if step is None and code.co_name in _STEPS:
            step = awaited
        awaited = awaited.cr_await
    return step

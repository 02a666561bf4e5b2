"""Checking that a solution always ends in the same state. Databases and files often hold the time or a random id."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from rollmill_envs.blocking.calls import queueing
from rollmill_envs.errors import FailedSolution
from rollmill_envs.grade import Difference, Grade
from rollmill_envs.grading.leeway import real_differences
from rollmill_envs.protocol import Activity
from rollmill_envs.state.snapshot import Snapshot
from rollmill_envs.task import Task

_TICK_S = 2.0
"""Two plays that agree, and were so far apart, do not depend on the time of day."""


def may_be_chance(grade: Grade) -> bool:
    """Whether the trial did something else in place of what the solution does, and not only more or less."""
    kinds = {difference.kind for difference in grade.differences}
    return "wrong_value" in kinds or len(kinds) > 1


class Repeatable:
    """Made when a task's solution has first been played."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._first_at = self._latest_at = time.monotonic()
        self._playing: tuple[asyncio.AbstractEventLoop, asyncio.Event] | None = None
        """Not a lock, which would be tied to the first run's event loop."""
        self._problem: str | None = None

    def refuse_if_not(self) -> None:
        if self._problem:
            raise FailedSolution(self._problem)

    async def confirm(self, solved: Snapshot, solve: Callable[[], Awaitable[Snapshot]], activity: Activity) -> None:
        """For a trial that has failed: play the solution again, unless a later play has answered for it."""
        enough_at = min(time.monotonic(), self._first_at + _TICK_S)
        while (playing := self._playing) and playing[0] is asyncio.get_running_loop():  # as in `Rubric.expected`
            with queueing(activity):
                await playing[1].wait()
        if self._latest_at < enough_at and not self._problem:
            began_at = time.monotonic()
            played = asyncio.Event()
            self._playing = asyncio.get_running_loop(), played
            try:
                if differences := real_differences(self._task, solved, await solve()):
                    self._problem = (
                        f"The solution of task {self._task.id} ends differently each time, in {_path(differences[0])}, "
                        "so no trial can match it. Add what holds the time or a random value to `ignore`."
                    )
                self._latest_at = began_at
            finally:
                self._playing = None
                played.set()
        self.refuse_if_not()


def _path(one: Difference) -> str:
    return f"{one.table}/{one.key}" if one.file else f"{one.table}.{one.key}.{one.field}".rstrip(".")

"""Playing each task's solution and a do-nothing agent, to find tasks that are unsolvable or pass for free."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct
from msgspec.structs import replace

from rollmill.sweep.plan import trial_seed
from rollmill_envs.grade import Grade, unmet
from rollmill_envs.protocol import BaseSuite
from rollmill_envs.secret_filter import hide_in_error
from rollmill_workers.messages import Script
from rollmill_workers.trial.offline import play_offline, scripted_setup

_PLAY_S = 600.0


class TaskAudit(Struct):
    task_id: str
    solution_passes: bool | None = None
    """None without a solution."""
    noop_passes: bool | None = None
    noop_reward: float | None = None
    error: str | None = None
    """Why the task could not be played or graded."""
    unmet: str | None = None
    """The checks that the solution failed, with their details."""

    @property
    def is_sound(self) -> bool:
        return not (self.solution_passes is False or self.noop_passes or self.error)


async def audit_task(suite: BaseSuite, task_id: str) -> TaskAudit:
    audit = TaskAudit(task_id)
    with _noting_errors(audit):
        if suite.describe(task_id).solution is not None:
            audit.solution_passes = False
            solved = await _play(suite, task_id, "solution")
            audit.solution_passes = bool(solved.passed)
            if not solved.passed:
                audit.unmet = unmet(replace(one, detail=hide_in_error(one.detail)) for one in solved.checks) or None
    with _noting_errors(audit):
        idle = await _play(suite, task_id, "idle")
        audit.noop_passes, audit.noop_reward = bool(idle.passed), float(idle.reward)
    return audit


@contextmanager
def _noting_errors(audit: TaskAudit) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        audit.error = audit.error or hide_in_error(f"{type(error).__name__}: {error}")


async def _play(suite: BaseSuite, task_id: str, script: Script) -> Grade:
    seed = trial_seed(0, suite.info.name, task_id, 0)
    try:
        async with asyncio.timeout(_PLAY_S):
            return await play_offline(scripted_setup(suite, task_id, script), task_id, seed)
    except TimeoutError as error:
        raise TimeoutError(str(error) or f"it did not end within {_PLAY_S:g} s") from error

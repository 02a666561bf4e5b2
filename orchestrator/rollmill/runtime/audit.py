"""Playing each task's solution and a do-nothing agent, to find tasks that are unsolvable or pass for free."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec import Struct

from rollmill.sweep.plan import trial_seed
from rollmill_envs.grade import Grade
from rollmill_envs.protocol import BaseSuite, Call
from rollmill_workers.trial.api import Trial
from rollmill_workers.trial.offline import FixedReply, make_call, play_offline

_IDLE_REPLY = "I am sorry, I cannot help with that."
_MOST_REPLIES = 50
_PLAY_S = 600.0


class TaskAudit(Struct):
    task_id: str
    solution_passes: bool | None = None
    """None without a solution."""
    noop_passes: bool | None = None
    noop_reward: float | None = None
    error: str | None = None
    """Why the task could not be played or graded."""


async def audit_task(suite: BaseSuite, task_id: str) -> TaskAudit:
    """No model is called: a judge is taken to approve of the solution, and not of doing nothing."""
    audit = TaskAudit(task_id)
    with _noting_errors(audit):
        task = suite.describe(task_id)
        if task.solution is not None:
            audit.solution_passes = False
            audit.solution_passes = bool((await _play(suite, task_id, task.solution, task.answer, "Yes")).passed)
    with _noting_errors(audit):
        idle = await _play(suite, task_id, (), _IDLE_REPLY, "No")
        audit.noop_passes, audit.noop_reward = bool(idle.passed), float(idle.reward)
    return audit


@contextmanager
def _noting_errors(audit: TaskAudit) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        audit.error = audit.error or f"{type(error).__name__}: {error}"


async def _play(suite: BaseSuite, task_id: str, calls: Sequence[Call], answer: str, verdict: str) -> Grade:
    go_on, goodbye = suite.info.simulated_user
    user = FixedReply(go_on)

    async def agent(trial: Trial) -> None:
        for call in calls:
            await make_call(trial, call)
        user.text = goodbye
        for _ in range(_MOST_REPLIES):
            if await trial.respond(answer) is None:
                return

    seed = trial_seed(0, suite.info.name, task_id, 0)
    try:
        async with asyncio.timeout(_PLAY_S):
            return await play_offline(suite, task_id, seed, agent, user, FixedReply(verdict))
    except TimeoutError as error:
        raise TimeoutError(str(error) or f"it did not end within {_PLAY_S:g} s") from error

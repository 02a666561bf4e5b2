"""Playing each task's solution and a do-nothing agent, to find tasks that are unsolvable or pass for free."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy

from msgspec import Struct

from rollmill.sweep.plan import trial_seed
from rollmill_envs.grade import Grade
from rollmill_envs.protocol import BaseSuite, Call, Ending, FixedReply, Message, TrialContext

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
    env = suite.open(task_id, TrialContext(trial_seed(0, suite.info.name, task_id, 0), user, FixedReply(verdict)))
    try:
        async with asyncio.timeout(_PLAY_S):
            messages, stop = list((await env.reset())[1]), None
            for position, step in enumerate(calls):
                result = await env.call(step.name, deepcopy(dict(step.arguments)))
                messages += _exchange(f"call_{position}", step, result.text or "")
                if stop := result.stop:
                    break
            user.text = goodbye
            for _ in range(_MOST_REPLIES):
                if stop:
                    break
                messages.append({"role": "assistant", "content": answer})
                stop = (await env.respond(answer)).stop
            return await env.grade(Ending(stop or "max_steps", messages))
    except TimeoutError as error:
        raise TimeoutError(str(error) or f"it did not end within {_PLAY_S:g} s") from error
    finally:
        await env.close()


def _exchange(call_id: str, step: Call, result: str) -> list[Message]:
    """A call as a trial's transcript has it, for graders that look at what was called."""
    function = {"name": step.name, "arguments": json.dumps(dict(step.arguments), default=str)}
    return [
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": call_id, "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": call_id, "content": result},
    ]

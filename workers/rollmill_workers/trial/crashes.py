"""What an agent's exception means: an end of its own making, or an error that gives no score."""

import traceback

from rollmill_envs.blocking.wrong_thread import thread_advice
from rollmill_envs.errors import InfrastructureError
from rollmill_envs.grade import CheckResult, Grade
from rollmill_envs.running.failures import is_outage
from rollmill_workers.models.turn import CallError
from rollmill_workers.trial.events import NONE, End

AGENT_ERROR = "agent_error"
GAVE_UP = "The agent stopped waiting for a model."
"""A note on the cancellation, which tells the agent's own time limit from an outage."""


class ContextOverflow(Exception):
    """The messages do not fit the model's context window. Uncaught, it ends the episode as `context_overflow`."""


class AgentFailed(InfrastructureError):
    """The agent met something that is not its own doing."""


class GenerateFailed(CallError):
    """The `generate` of a policy in this process raised."""


class ParseFailed(InfrastructureError):
    """Its `parse` raised on what was sampled."""


def grade_of_crash(trace: str) -> Grade:
    lines = (line.strip(" |") for line in reversed(trace.splitlines()))
    cause = next(line for line in lines if line.strip("+-"))  # an exception group is drawn in a frame
    return Grade(0.0, False, [CheckResult("the agent ran", False, "goal", cause)])


def outcome_of(error: BaseException) -> End | AgentFailed:
    if isinstance(error, AgentFailed):
        return error
    group = error if isinstance(error, BaseExceptionGroup) else BaseExceptionGroup("", [error])
    if group.split(ContextOverflow)[1] is None:
        return End("context_overflow")
    if (advice := thread_advice(error)) or _met_an_outage(group):
        message = f"The agent failed with {traceback.format_exception_only(error)[-1].strip()}"
        failure = AgentFailed(f"{message.rstrip('.')}. {advice}" if advice else message)
        failure.__cause__ = error
        return failure
    frames = error.__traceback__ and error.__traceback__.tb_next  # from the agent's own function on
    return End(AGENT_ERROR, NONE, "".join(traceback.format_exception(type(error), error, frames)))


def _met_an_outage(group: BaseExceptionGroup[BaseException]) -> bool:
    _, others = group.split(lambda error: GAVE_UP in getattr(error.__cause__, "__notes__", ()))
    return others is not None and (is_outage(others) or others.subgroup(ImportError) is not None)

"""A set of tools with the prompt that offers them."""

from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Any

from pydantic_core import ValidationError

from rollmill_envs.blocking.calls import escaped, queueing, run_blocking
from rollmill_envs.blocking.scope import Scope
from rollmill_envs.blocking.wrong_thread import thread_advice
from rollmill_envs.errors import BadPicture, InfrastructureError, ToolError
from rollmill_envs.grading.unawaited import AllAwaited
from rollmill_envs.hints import refuse_duplicates
from rollmill_envs.pacing import pace_of
from rollmill_envs.protocol import Activity, Observation, Prompt, TrialContext
from rollmill_envs.results import result_content
from rollmill_envs.running.failures import error_text, has_bad_picture_of_its_own, is_broken, is_outage
from rollmill_envs.state.overlay import MissingRow
from rollmill_envs.state.snapshot import Snapshot
from rollmill_envs.state.suspending import Suspending
from rollmill_envs.tools import Tool


class Toolbox:
    __slots__ = ("_parallel", "_scope", "prompt", "tools")

    def __init__(self, system: str, tools: Sequence[Tool], scope: Scope, parallel: bool = False) -> None:
        refuse_duplicates((tool.name for tool in tools), "The tool name")
        self.tools = {tool.name: tool for tool in tools}
        self.prompt = Prompt((system,) if system else (), tuple(tool.schema for tool in tools))
        self._scope, self._parallel = scope, parallel

    async def call(self, db: Snapshot, name: str, arguments: dict[str, Any], trial: TrialContext) -> Observation:
        tool = self.tools.get(name)
        if tool is None:
            return unknown_tool(name)
        if tool.rpm:
            await _wait_for_turn(name, tool.rpm, trial.activity)
        if tool.is_async:
            self._scope.apply()
            result = _start(tool, db, arguments)
        else:
            parallel = tool.parallel or self._parallel or trial.parallel_tools
            result = await run_blocking(name, partial(_start, tool, db, arguments), self._scope, trial, parallel)
            if type(result) is not Observation:
                self._scope.apply()
        if type(result) is Observation:
            return result
        try:
            while hasattr(result, "__await__"):
                result = await _RunningTool(result, db, name)
            observation = _observation(result)
        except (Exception, SystemExit) as error:
            observation = _failure(tool, db, arguments, error)
        db.settle()
        return observation


async def _wait_for_turn(name: str, rpm: float, activity: Activity) -> None:
    with queueing(activity):
        await activity.turn(name, rpm)
        await pace_of(name, rpm).wait()  # outside a run there are no turns, and in one several may arrive together


class _RunningTool(Suspending):
    """It is watched step by step, so that a waiting trial holds nothing for that."""

    __slots__ = ("_name",)

    def __init__(self, work: Awaitable[Any], db: Snapshot, name: str) -> None:
        Suspending.__init__(self, work, db)
        self._name = name

    def _step(self, advance: Any, *arguments: Any) -> Any:
        with AllAwaited("tool", self._name):
            return Suspending._step(self, advance, *arguments)


def _start(tool: Tool, db: Snapshot, arguments: dict[str, Any]) -> Any:
    """The observation, or an awaitable for the result. Validators and lazy results run where the tool does."""
    work = None
    try:
        work = tool.bind(db, arguments)
        with AllAwaited("tool", tool.name):
            result = work()
        if hasattr(result, "__await__"):
            return result
        observation = _observation(result)
    except (Exception, SystemExit) as error:
        observation = _failure(tool, db, arguments, error, started=work is not None)
    db.settle()
    return observation


def _observation(result: Any) -> Observation:
    return result if type(result) is Observation else Observation(result_content(result))


def _failure(
    tool: Tool, db: Snapshot, arguments: dict[str, Any], error: Exception | SystemExit, started: bool = True
) -> Observation:
    """What the model is told. Raises if the failure is not its doing."""
    if isinstance(error, SystemExit):
        raise escaped(tool.name, error) from error
    if isinstance(error, InfrastructureError) and not isinstance(error, BadPicture):
        raise error
    is_suites = is_broken(error, tool.run, arguments) or has_bad_picture_of_its_own(error, arguments, db)
    if (advice := thread_advice(error)) or is_outage(error) or is_suites:
        message = f"The tool {tool.name} failed with {type(error).__name__}: {error}"
        raise InfrastructureError(f"{message.rstrip('.')}. {advice}" if advice else message) from error
    refused = isinstance(error, ToolError) or (isinstance(error, ValidationError) and not (started and tool.validates))
    kind = KeyError if isinstance(error, MissingRow) else type(error)
    return Observation(error_text(error), error=True, exception=None if refused else kind.__name__)


def unknown_tool(name: str) -> Observation:
    return Observation(f"Error: there is no tool named {name!r}.", error=True)

"""A user's check or grade function, with the arguments that it asks for."""

import inspect
import traceback
from asyncio import CancelledError
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollmill_envs.blocking.calls import escaped, run_blocking
from rollmill_envs.blocking.scope import Scope
from rollmill_envs.blocking.wrong_thread import thread_advice
from rollmill_envs.disk.room import copying
from rollmill_envs.disk.snapshot import DiskSnapshot
from rollmill_envs.disk.threads import discard
from rollmill_envs.errors import BlockTimeout, InfrastructureError, InputError
from rollmill_envs.grading.judge import Judge
from rollmill_envs.grading.silence import refuse_if_it_cannot_fail
from rollmill_envs.grading.unawaited import AllAwaited
from rollmill_envs.hints import did_you_mean
from rollmill_envs.protocol import Ending, TrialContext
from rollmill_envs.signatures import is_async, name_of
from rollmill_envs.state.overlay import MissingRow
from rollmill_envs.state.snapshot import BaseState, Snapshot
from rollmill_envs.state.suspending import Suspending
from rollmill_envs.task import Task, private_task

_OFFERED = ("before", "judge", "messages", "raw_reply", "reply", "stop_reason", "task")
_WORDS = frozenset({"judge", "messages", "raw_reply", "reply"})
_STATE = ("db", "after", "state")
"""Names for the final state where it is not the first parameter."""


@dataclass(slots=True)
class Evidence:
    """What a grader may look at. It asks for one of `_OFFERED` by naming a parameter after it."""

    shared_task: Task
    start: BaseState
    db: Snapshot
    ending: Ending
    trial: TrialContext

    @property
    def task(self) -> Task:
        return private_task(self.shared_task)

    @property
    def before(self) -> Snapshot:
        before = self.start.fork(self.trial.seed)
        if type(before) is type(self.db) is DiskSnapshot and "sandbox" in self.db.attached:
            before.attached["sandbox"] = self.db.sandbox.untouched()
        return before

    @property
    def judge(self) -> Judge:
        if self.trial.judge is None:
            raise InfrastructureError(
                f"Task {self.shared_task.id} needs a judge. Set `judge: {{model: ...}}` in the sweep."
            )
        return Judge(self.trial.judge, self.ending)

    @property
    def messages(self) -> list[dict[str, Any]]:
        return deepcopy(list(self.ending.messages))

    @property
    def replies(self) -> list[str]:
        return [m["content"] for m in self.ending.speech if m["role"] == "assistant" and m.get("content")]

    @property
    def reply(self) -> str:
        return "".join(self.replies[-1:])

    @property
    def raw_reply(self) -> str:
        return self.ending.raw_reply

    @property
    def stop_reason(self) -> str:
        return self.ending.stop_reason


class Grader:
    __slots__ = ("_is_async", "_name", "_scope", "_takes_state_first", "function", "wants")

    def __init__(self, function: Callable[..., Any], scope: Scope) -> None:
        if not callable(function):
            raise InputError(f"{function!r} cannot grade. Give a function of the final state.")
        self.function = function
        self._name, self._is_async, self._scope = name_of(function), is_async(function), scope
        self._takes_state_first, self.wants = _wanted(function)
        refuse_if_it_cannot_fail(function)

    @property
    def reads_words(self) -> bool:
        return not _WORDS.isdisjoint(self.wants)

    async def __call__(self, evidence: Evidence) -> Any:
        """What it returns. A failed assert, or a row or file that is not there, gives False and the reason."""
        # Forks, so that no grader sees what another wrote.
        state = [evidence.db.fork()] if self._takes_state_first else []
        named = {name: evidence.db.fork() if name in _STATE else getattr(evidence, name) for name in self.wants}
        if type(evidence.db) is not DiskSnapshot:
            return await self._verdict(state, named, evidence.trial)
        forks = [value for value in (*state, *named.values()) if type(value) is DiskSnapshot]
        sandboxed = [fork for fork in forks if "sandbox" in fork.attached]
        for fork in sandboxed:
            fork.attached = fork.attached | {"sandbox": fork.sandbox.for_grader()}
        in_use = False
        try:
            async with copying(
                getattr(self.function, "__code__", self._name), forks, evidence.trial.activity, has_copies=True
            ):
                return await self._verdict(state, named, evidence.trial)
        except (CancelledError, BlockTimeout):  # It may still be running on its thread.
            in_use = True
            raise
        except Exception as error:
            if reason := next(filter(None, (fork.lacks(error) for fork in forks)), None):
                return False, reason
            raise
        finally:
            await discard(forks, evidence.trial.activity, in_use=in_use)
            for fork in sandboxed:
                await fork.sandbox.close()

    async def _verdict(self, state: list[Snapshot], named: dict[str, Any], trial: TrialContext) -> Any:
        with AllAwaited("grader", self._name):
            try:
                return await self._run(state, named, trial)
            except (AssertionError, MissingRow) as error:
                traceback.clear_frames(error.__traceback__)  # Its variables may hold a coroutine.
                return False, f"There is no row {error}." if isinstance(error, MissingRow) else str(error)

    async def _run(self, state: list[Snapshot], named: dict[str, Any], trial: TrialContext) -> Any:
        work = partial(self.function, *state, **named)
        try:
            result = work() if self._is_async else await run_blocking(self._name, work, self._scope, trial)
            while hasattr(result, "__await__"):
                self._scope.apply()
                for value in (*state, *named.values()):
                    result = Suspending(result, value) if isinstance(value, Snapshot) else result
                result = await result
        except SystemExit as error:
            raise escaped(self._name, error) from error
        except Exception as error:
            if advice := thread_advice(error):
                raise InfrastructureError(f"The grader {self._name} failed with {error!r}. {advice}") from error
            raise
        return result


def _wanted(function: Callable[..., Any]) -> tuple[bool, tuple[str, ...]]:
    """Whether the first parameter is the final state, and the names of the others to fill."""
    name = name_of(function)
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters:
        raise InputError(f"The grader {name} must take the final state first: def {name}(db).")
    state_first = parameters[0].name not in _OFFERED
    offered = _OFFERED if state_first else (*_STATE, *_OFFERED)
    wanted = []
    for parameter in parameters[state_first:]:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.name not in offered and parameter.default is parameter.empty:
            raise InputError(
                f"The grader {name} asks for {parameter.name!r}.{did_you_mean(parameter.name, offered)} "
                f"Besides the state it can ask for {', '.join(_OFFERED)}."
            )
        # Any other default is a value bound in a loop, as in `task=task`.
        if parameter.name in offered and parameter.default in (parameter.empty, None, "", (), []):
            wanted.append(parameter.name)
    return state_first, tuple(wanted)

"""A user's check or grade function, with the arguments that it asks for."""

import dis
import inspect
from collections.abc import Callable, Coroutine
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from types import CodeType
from typing import Any

from rollmill_envs.errors import InfrastructureError, InputError
from rollmill_envs.grading.judge import Judge
from rollmill_envs.hints import did_you_mean
from rollmill_envs.protocol import Ending, TrialContext
from rollmill_envs.running.blocking import pacer_for
from rollmill_envs.signatures import innermost, name_of
from rollmill_envs.state.snapshot import BaseState, Snapshot
from rollmill_envs.task import Task

_OFFERED = ("before", "judge", "messages", "reply", "stop_reason", "task")


@dataclass(slots=True)
class Evidence:
    """What a grader may look at. It asks for one of `_OFFERED` by naming a parameter after it."""

    task: Task
    start: BaseState
    db: Snapshot
    ending: Ending
    trial: TrialContext

    @property
    def before(self) -> Snapshot:
        return self.start.fork(self.trial.seed)

    @property
    def judge(self) -> Judge:
        if self.trial.judge is None:
            raise InfrastructureError(f"Task {self.task.id} needs a judge. Set `judge: {{model: ...}}` in the sweep.")
        return Judge(self.trial.judge, self.ending.messages)

    @property
    def messages(self) -> list[dict[str, Any]]:
        return deepcopy(list(self.ending.messages))

    @property
    def replies(self) -> list[str]:
        return [m["content"] for m in self.ending.messages if m["role"] == "assistant" and m.get("content")]

    @property
    def reply(self) -> str:
        return "".join(self.replies[-1:])

    @property
    def stop_reason(self) -> str:
        return self.ending.stop_reason


class Grader:
    __slots__ = ("function", "pacer", "wants")

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise InputError(f"{function!r} cannot grade. Give a function of the final state.")
        self.function = function
        self.pacer = pacer_for(function)
        self.wants = _wanted(function)

    def __call__(self, evidence: Evidence) -> Coroutine[Any, Any, Any]:
        """Run on a fork of the final state, so that no grader sees what another wrote."""
        extras = {name: getattr(evidence, name) for name in self.wants}
        return self.pacer.call(partial(self.function, evidence.db.fork(), **extras), evidence.trial.block_timeout)

    @property
    def only_asserts(self) -> bool:
        """It returns no value anywhere, so returning at all means that it passed."""
        code = getattr(innermost(self.function), "__code__", None)
        return code is not None and _returns_nothing(code)


def _wanted(function: Callable[..., Any]) -> tuple[str, ...]:
    name = name_of(function)
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters:
        raise InputError(f"The grader {name} must take the final state first: def {name}(db).")
    wanted = tuple(
        p.name for p in parameters[1:] if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    )
    for parameter in wanted:
        if parameter not in _OFFERED:
            raise InputError(
                f"The grader {name} asks for {parameter!r}.{did_you_mean(parameter, _OFFERED)} "
                f"After the state it can ask for {', '.join(_OFFERED)}."
            )
    return wanted


@lru_cache(maxsize=1024)
def _returns_nothing(code: CodeType) -> bool:
    for previous, step in pairwise(dis.get_instructions(code)):
        if step.opname == "RETURN_CONST" and step.argval is not None:
            return False
        if step.opname == "RETURN_VALUE" and (
            step.is_jump_target or (previous.opname, previous.argval) != ("LOAD_CONST", None)
        ):
            return False
    return True

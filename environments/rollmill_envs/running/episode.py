"""One trial of a `Task`."""

from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from rollmill_envs.grade import Grade
from rollmill_envs.grading.grader import Evidence
from rollmill_envs.grading.rubric import Expected, Rubric
from rollmill_envs.protocol import Ending, Environment, Message, Observation, Prompt, TrialContext
from rollmill_envs.running.toolbox import Toolbox
from rollmill_envs.running.user import SimulatedUser
from rollmill_envs.state.snapshot import BaseState
from rollmill_envs.task import Task


@dataclass(frozen=True, slots=True, weakref_slot=True)
class PreparedTask:
    """All that the trials of one task share."""

    task: Task
    start: BaseState
    toolbox: Toolbox
    rubric: Rubric


class Episode(Environment):
    __slots__ = ("_expected", "_shared", "_trial", "_user", "db")

    def __init__(self, shared: PreparedTask, trial: TrialContext) -> None:
        self._shared = shared
        self._trial = trial
        self._user: SimulatedUser | None = None
        self._expected: Expected | None = None
        self.db = shared.start.fork(trial.seed)

    async def reset(self) -> tuple[Prompt, Sequence[Message]]:
        shared = self._shared
        # First, so that a broken solution costs no model call.
        self._expected = await shared.rubric.expected(shared.start, shared.toolbox, self._trial)
        opening = shared.task.prompt
        if shared.task.user is not None:
            self._user = SimulatedUser(self._trial.user, shared.task.user)
            opening = await self._user.open(opening)
        return shared.toolbox.prompt, [{"role": "user", "content": opening}]

    def call(self, name: str, arguments: dict[str, Any]) -> Coroutine[Any, Any, Observation]:
        return self._shared.toolbox.call(self.db, name, arguments, self._trial.block_timeout)

    async def respond(self, text: str) -> Observation:
        return await (self._user.respond(text) if self._user else super().respond(text))

    async def grade(self, ending: Ending) -> Grade:
        shared = self._shared
        expected = self._expected or await shared.rubric.expected(shared.start, shared.toolbox, self._trial)
        return await shared.rubric.grade(Evidence(shared.task, shared.start, self.db, ending, self._trial), expected)

"""One trial of a `Task`."""

from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from rollmill_envs.grade import Grade
from rollmill_envs.grading.grader import Evidence
from rollmill_envs.grading.rubric import Expected, Rubric, run_solution
from rollmill_envs.protocol import Ending, Environment, Message, Observation, Prompt, TrialContext
from rollmill_envs.running.toolbox import Toolbox
from rollmill_envs.running.user import SimulatedUser
from rollmill_envs.state.snapshot import BaseState, Snapshot
from rollmill_envs.task import Task


@dataclass(frozen=True, slots=True, weakref_slot=True)
class PreparedTask:
    """All that the trials of one task share."""

    task: Task
    start: BaseState
    toolbox: Toolbox
    rubric: Rubric


class TaskEnvironment(Environment):
    """The user's side of a trial: the task's prompt, and its simulated user if it has one."""

    __slots__ = ("_trial", "_user")

    def __init__(self, trial: TrialContext) -> None:
        self._trial = trial
        self._user: SimulatedUser | None = None

    async def _opening(self, task: Task) -> list[Message]:
        opening = task.prompt
        if task.user is not None:
            self._user = SimulatedUser(self._trial.user, task.user)
            opening = await self._user.open(opening)
        return [{"role": "user", "content": opening}]

    async def respond(self, text: str) -> Observation:
        return await (self._user.respond(text) if self._user else super().respond(text))


class TableEnvironment(TaskEnvironment):
    __slots__ = ("_expected", "_shared", "db")

    def __init__(self, shared: PreparedTask, trial: TrialContext) -> None:
        TaskEnvironment.__init__(self, trial)
        self._shared = shared
        self._expected: Expected | None = None
        self.db = shared.start.fork(trial.seed)

    async def reset(self) -> tuple[Prompt, Sequence[Message]]:
        # First, so that a broken solution costs no model call.
        self._expected = await self._shared.rubric.expected(self._solve, self._trial.activity)
        return self._shared.toolbox.prompt, await self._opening(self._shared.task)

    def call(self, name: str, arguments: dict[str, Any]) -> Coroutine[Any, Any, Observation]:
        return self._shared.toolbox.call(self.db, name, arguments, self._trial)

    async def grade(self, ending: Ending) -> Grade:
        shared = self._shared
        expected = self._expected or await shared.rubric.expected(self._solve, self._trial.activity)
        return await shared.rubric.grade(Evidence(shared.task, shared.start, self.db, ending, self._trial), expected)

    async def _solve(self) -> Snapshot:
        solver = TableEnvironment(self._shared, self._trial)
        await run_solution(self._shared.task, solver.call)
        return solver.db

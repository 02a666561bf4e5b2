"""One trial of a `Task`."""

from collections.abc import Awaitable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rollmill_envs.content import as_content
from rollmill_envs.disk.fixture import SCHEMA
from rollmill_envs.disk.snapshot import DiskSnapshot, DiskState
from rollmill_envs.grade import Grade
from rollmill_envs.grading.grader import Evidence
from rollmill_envs.grading.repeatable import may_be_chance
from rollmill_envs.grading.rubric import Expected, Rubric, run_solution
from rollmill_envs.protocol import Ending, Environment, Message, Observation, Prompt, TrialContext
from rollmill_envs.running.toolbox import Toolbox
from rollmill_envs.running.user import SimulatedUser, UserTools
from rollmill_envs.running.workspace import Attachment, Workspace
from rollmill_envs.state.snapshot import BaseState, Snapshot
from rollmill_envs.task import Task


@dataclass(frozen=True, slots=True, weakref_slot=True)
class PreparedTask:
    """All that the trials of one task share."""

    task: Task
    start: BaseState
    toolbox: Toolbox
    rubric: Rubric
    user_toolbox: Toolbox | None = None
    attachments: Mapping[str, Attachment] = field(default_factory=dict)
    """By the name of the attribute of `db` that holds each one's value."""


class TaskEnvironment(Environment):
    """The user's side of a trial: the task's prompt, and its simulated user if it has one."""

    __slots__ = ("_trial", "_user")

    def __init__(self, trial: TrialContext) -> None:
        self._trial = trial
        self._user: SimulatedUser | None = None

    async def _opening(self, task: Task, tools: UserTools | None = None) -> list[Message]:
        opening = None if task.prompt is None else as_content(task.prompt)
        if task.user is not None:
            self._user = SimulatedUser(self._trial.user, task.user, tools)
            opening = await self._user.open(opening)
        return [{"role": "user", "content": opening}]

    @property
    def has_user(self) -> bool:
        return self._user is not None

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
        await self._open()
        own = self._shared.user_toolbox
        tools = UserTools(own.prompt.tools, partial(self._call, own)) if own else None
        return self._shared.toolbox.prompt, await self._opening(self._shared.task, tools)

    async def _open(self) -> None:
        pass

    def call(self, name: str, arguments: dict[str, Any]) -> Coroutine[Any, Any, Observation]:
        return self._call(self._shared.toolbox, name, arguments)

    def _call(self, toolbox: Toolbox, name: str, arguments: dict[str, Any]) -> Coroutine[Any, Any, Observation]:
        return toolbox.call(self.db, name, arguments, self._trial)

    async def grade(self, ending: Ending) -> Grade:
        shared = self._shared
        expected = self._expected or await shared.rubric.expected(self._solve, self._trial.activity)
        return await shared.rubric.grade(Evidence(shared.task, shared.start, self.db, ending, self._trial), expected)

    async def _solve(self) -> Snapshot:
        shared = self._shared
        play = type(self)(shared, self._trial)

        def call(name: str, arguments: dict[str, Any]) -> Awaitable[Observation]:
            return play._call(owner_of(name, shared.toolbox, shared.user_toolbox), name, arguments)

        try:
            await play._open()
            await run_solution(shared.task, call)
            await play._finish_solution()
        finally:
            await play.close()
        return play.db

    async def _finish_solution(self) -> None:
        pass


class WorkspaceEnvironment(TableEnvironment):
    """For a task that has fixtures or attachments. Other trials pay nothing for them."""

    __slots__ = ("_workspace",)
    db: DiskSnapshot

    def __init__(self, shared: PreparedTask, trial: TrialContext) -> None:
        TableEnvironment.__init__(self, shared, trial)
        self._workspace = Workspace(self.db, trial)

    async def _open(self) -> None:
        await self._workspace.open(self._shared.task, self._shared.attachments)

    def _call(self, toolbox: Toolbox, name: str, arguments: dict[str, Any]) -> Coroutine[Any, Any, Observation]:
        return self._workspace.call(name, arguments, partial(toolbox.call, self.db, name, arguments, self._trial))

    async def _finish_solution(self) -> None:
        await self._workspace.finish(lambda *_: None)

    async def grade(self, ending: Ending) -> Grade:
        await self._workspace.finish(self._shared.rubric.rows_needed(self._expected))
        plays = [self.db, *(self._expected or ())[1:]]
        self.db.alters_schema = any(
            place[1:] == (SCHEMA,) for db in plays if isinstance(db, DiskSnapshot) for place in db.captured
        )
        grade = await TableEnvironment.grade(self, ending)
        if self._expected and (repeatable := self._shared.rubric.repeatable) and may_be_chance(grade):
            await self.close()  # The solution may need the disk or the resources that this trial holds.
            await repeatable.confirm(self._expected[1], self._solve, self._trial.activity)
        return grade

    async def close(self) -> None:
        await self._workspace.close()


def environment(shared: PreparedTask, trial: TrialContext) -> TableEnvironment:
    return (WorkspaceEnvironment if type(shared.start) is DiskState else TableEnvironment)(shared, trial)


def owner_of(tool: str, agents: Toolbox, users: Toolbox | None) -> Toolbox:
    """Who makes a call of a solution: the agent, unless only the user has the tool."""
    return users if users and tool in users.tools and tool not in agents.tools else agents

"""A suite made of tables, plain functions and tasks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any
from weakref import WeakValueDictionary

from pydantic_core import ValidationError

from rollmill_envs.blocking.calls import run_blocking
from rollmill_envs.blocking.scope import Scope
from rollmill_envs.blocking.suite_thread import suite_thread
from rollmill_envs.checks import Check
from rollmill_envs.digest import digest
from rollmill_envs.disk.fixture import Fixture, notice_edits
from rollmill_envs.disk.snapshot import DiskState, check_fixtures, fixtures_in
from rollmill_envs.errors import InputError
from rollmill_envs.fingerprint import fingerprint, without_folders
from rollmill_envs.grading.rubric import Rubric
from rollmill_envs.hints import did_you_mean, refuse_duplicates
from rollmill_envs.protocol import BaseSuite, Call, HelperRole, SuiteInfo, TaskInfo, Training, TrialContext
from rollmill_envs.running.environment import PreparedTask, TableEnvironment, environment, owner_of
from rollmill_envs.running.failures import validation_problems
from rollmill_envs.running.resources import Resources
from rollmill_envs.running.sandboxed import attach_sandbox
from rollmill_envs.running.toolbox import Toolbox
from rollmill_envs.running.workspace import Attachment
from rollmill_envs.sandbox.bash import bash
from rollmill_envs.sandbox.settings import Sandbox
from rollmill_envs.state.diff import as_data
from rollmill_envs.state.snapshot import BaseState
from rollmill_envs.task import GeneratedTasks, StatePath, Task, as_tuple
from rollmill_envs.tools import Tool, as_tool

_RECENT_GENERATED = 128
_COMPARED_GENERATED = 8
_RECENT_TOOLBOXES = 1024
_CACHES = frozenset({"_tools", "_toolbox", "_prepared", "_live"})

ToolLike = Tool | Callable[..., Any]


class Suite(BaseSuite):
    """Tasks that share a system text, a starting state and tools.

    Args:
        state: Tables (dicts of rows by key), `Sqlite` databases, `Folder`s and any other values.
        tools: Functions that take the trial's state and then the model's arguments, or `Tool` objects.
        resources: Takes the task and gives an async context manager. What that yields is the trial's `db.resources`.
        sandbox: Gives each trial a shell of its own, as `db.sandbox`.
        grade: The grade function of tasks that have none of their own.
        unordered: Added to each task's `unordered`.
        ignore: Added to each task's `ignore`.
        replayable: False if tools act outside the state. An interrupted trial then restarts instead of replaying.
        parallel_tools: True if the synchronous tools are safe on several threads at once.
        version: Stands in for the digest of the source code. Change it whenever the code's behaviour changes.
        defaults: Settings by role for sweeps that do not set them, such as {"agent": {"max_steps": 30}}.
        notes: Lines printed under the suite's table.
    """

    def __init__(
        self,
        name: str,
        *,
        tasks: Iterable[Task] | GeneratedTasks,
        system: str = "",
        state: Mapping[str, Any] | None = None,
        tools: Iterable[ToolLike] = (),
        resources: Callable[[Task], AbstractAsyncContextManager[Any]] | None = None,
        sandbox: Sandbox | None = None,
        grade: Callable[..., Any] | None = None,
        unordered: Sequence[StatePath] = (),
        ignore: Sequence[StatePath] = (),
        replayable: bool = True,
        parallel_tools: bool = False,
        version: str | None = None,
        defaults: Mapping[str, Mapping[str, Any]] | None = None,
        notes: Sequence[str] = (),
        training: Training = "allowed",
    ) -> None:
        if not isinstance(state, Mapping | None):
            raise InputError(f'Suite {name}: state must be a dict of tables, such as {{"orders": {{"o1": {{...}}}}}}.')
        self._system = system
        self._state = BaseState(state or {})
        check_fixtures(self._state.tables)
        self._given_tools = as_tuple(tools)
        self._parallel_tools = parallel_tools
        self._scope = Scope.current()
        self._resources, self._sandbox = resources, _checked_sandbox(sandbox)
        self._attachments: dict[str, Attachment] = {}
        if resources is not None:
            self._attachments["resources"] = Resources(resources, self._scope)
        self._grade = grade
        self._unordered, self._ignore = as_tuple(unordered), as_tuple(ignore)
        self._version = version
        self._edits_seen = 0
        self._generated = tasks if isinstance(tasks, GeneratedTasks) else None
        self._tasks = {} if isinstance(tasks, GeneratedTasks) else _by_id(name, as_tuple(tasks))
        self._ids = self._generated.ids if self._generated else tuple(self._tasks)
        self._toolbox(system, None)
        self.info = SuiteInfo(
            name,
            needs=frozenset(self._generated.needs if self._generated else self._check_tasks()),
            defaults=defaults or {},
            notes=as_tuple(notes),
            replayable=replayable,
            generated=self._generated is not None,
            training=training,
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _CACHES}

    @cached_property
    def _tools(self) -> dict[str, Tool]:
        return Toolbox("", [as_tool(tool) for tool in self._given_tools], self._scope).tools

    @cached_property
    def _toolbox(self) -> Callable[..., Toolbox]:
        return lru_cache(_RECENT_TOOLBOXES)(self._make_toolbox)

    @cached_property
    def _prepared(self) -> Callable[[str], PreparedTask]:
        return lru_cache(_RECENT_GENERATED if self._generated else None)(self._prepare)

    @cached_property
    def _live(self) -> WeakValueDictionary[str, PreparedTask]:
        """Tasks with a trial under way, which further trials share even when they are no longer recent."""
        return WeakValueDictionary()

    @property
    def task_ids(self) -> Sequence[str]:
        return self._ids

    def task(self, task_id: str) -> Task:
        return self._prepared(task_id).task if self._generated else self._tasks[task_id]

    def describe(self, task_id: str) -> TaskInfo:
        task = self.task(task_id)
        if not (task.user_tools and task.solution):
            return task.info
        agents, users = self._toolboxes(task)
        steps = [replace(step, by_user=owner_of(step.name, agents, users) is users) for step in task.solution]
        return replace(task.info, solution=steps)

    def open(self, task_id: str, trial: TrialContext) -> TableEnvironment:
        return environment(self._prepared(task_id), trial)

    async def open_async(self, task_id: str, trial: TrialContext) -> TableEnvironment:
        if self._generated and task_id not in self._live:
            prepared = await run_blocking("GeneratedTasks.make", partial(self._prepared, task_id), self._scope, trial)
            return environment(prepared, trial)
        return self.open(task_id, trial)

    def identity(self) -> Mapping[str, str]:
        if (edits := notice_edits()) != self._edits_seen:  # What the solutions do may have changed with a fixture.
            self._edits_seen = edits
            for cache in ("_prepared", "_live"):
                vars(self).pop(cache, None)
        identity = {
            "system": digest(self._system),
            "state": fingerprint(self._state.tables),
            "tool_schemas": digest([as_data(tool.identity) for tool in self._tools.values()]),
            "grader": fingerprint([None, self._unordered, self._ignore]),
        }
        identity |= _sandbox_identity(self._sandbox)
        return identity | ({"version": self._version} if self._version else {})

    def task_identity(self, task_id: str) -> Mapping[str, str]:
        return {} if self._generated else self.parts(self._tasks[task_id])

    def parts(self, task: Task) -> dict[str, str]:
        """Digests of a task's data."""
        solution = task.solution if task.match_solution else None
        tools, user_tools = (
            [tool if isinstance(tool, str) else self._tool(tool).identity for tool in given or ()]
            for given in (task.tools, task.user_tools)
        )
        parts = {
            "prompt": task.prompt,
            "system": task.system,
            "user": task.user,
            "state": task.state,
            "tool_schemas": None if task.tools is None else tools,
            "user_tools": user_tools or None,
            "grader": [
                None if solution is None else [[step.name, as_data(dict(step.arguments))] for step in solution],
                [[item.name, item.guardrail] if isinstance(item, Check) else None for item in task.checks],
                *(task.unordered, task.ignore, task.says, task.answer, without_folders(task.metadata)),
            ],
        }
        digests = {name: fingerprint(part) for name, part in parts.items() if part is not None}
        return digests | _sandbox_identity(task.sandbox)

    def functions(self) -> Iterator[Callable[..., Any]]:
        """The tools, graders and generator that the suite was given."""
        tasks = self._tasks.values()
        tools = [
            *self._given_tools,
            *(tool for task in tasks for tool in (*(task.tools or ()), *task.user_tools)),
        ]
        yield from (tool.run if isinstance(tool, Tool) else tool for tool in tools if not isinstance(tool, str))
        yield from (item.test if isinstance(item, Check) else item for task in tasks for item in task.checks)
        yield from (function for fixture in self.fixtures(self._tasks) for function in fixture.functions)
        yield from filter(
            None,
            [self._resources, self._grade, self._generated and self._generated.make, *(task.grade for task in tasks)],
        )

    def fixtures(self, task_ids: Iterable[str]) -> Iterator[Fixture]:
        """The databases and folders of the suite and of these tasks."""
        tasks = list(map(self.task, task_ids))
        for state in (self._state.tables, *(task.state for task in tasks)):
            yield from fixtures_in(state).values()
        for sandbox in filter(None, [self._sandbox, *(task.sandbox for task in tasks)]):
            yield from sandbox.folders

    @property
    def sandboxes(self) -> set[Sandbox]:
        """Apart from those that generated tasks have of their own."""
        return set(filter(None, [self._sandbox, *(task.sandbox for task in self._tasks.values())]))

    def _tool(self, tool: str | ToolLike) -> Tool:
        if not isinstance(tool, str):
            return as_tool(tool)
        if tool not in self._tools:
            raise InputError(f"there is no tool {tool!r}.{did_you_mean(tool, self._tools)}")
        return self._tools[tool]

    def _make_toolbox(self, system: str, tools: tuple[str | ToolLike, ...] | None) -> Toolbox:
        chosen = list(self._tools.values() if tools is None else map(self._tool, tools))
        return Toolbox(system, chosen, self._scope, self._parallel_tools)

    def _prepare(self, task_id: str) -> PreparedTask:
        prepared = self._live.get(task_id)
        if prepared is None:
            if self._generated:
                task = suite_thread.run(partial(self._scope.context().run, self._generated.make, task_id))
            else:
                task = self._tasks[task_id]
            toolbox, rubric, user_toolbox = self._equip(task)
            start = self._state.patched(task.state) if task.state else self._state
            attachments = self._attachments
            if sandbox := task.sandbox or self._sandbox:
                attachments = attachments | {"sandbox": partial(attach_sandbox, sandbox)}
            if attachments or fixtures_in(start.tables):
                start = DiskState.of(start)
            prepared = PreparedTask(task, start, toolbox, rubric, user_toolbox, attachments)
            self._live[task_id] = prepared
        return prepared

    def _toolboxes(self, task: Task) -> tuple[Toolbox, Toolbox | None]:
        """The agent's and the user's."""
        agents = self._toolbox(self._system if task.system is None else task.system, task.tools)
        return agents, self._toolbox("", task.user_tools) if task.user_tools else None

    def _equip(self, task: Task) -> tuple[Toolbox, Rubric, Toolbox | None]:
        if self._unordered or self._ignore or self._grade:
            unordered, ignore = (*self._unordered, *task.unordered), (*self._ignore, *task.ignore)
            task = replace(task, unordered=unordered, ignore=ignore, grade=task.grade or self._grade)
        try:
            task.validate()
            check_fixtures(task.state or {}, self._state.tables)
            toolbox, user_toolbox = self._toolboxes(task)
            offered = [*toolbox.tools.values(), *(user_toolbox.tools.values() if user_toolbox else ())]
            if not (_checked_sandbox(task.sandbox) or self._sandbox) and any(tool.run is bash for tool in offered):
                raise InputError("rollmill.bash runs only in a sandbox. Give the suite `sandbox=Sandbox(...)`.")
            for step in task.solution or ():
                _check_step(step, toolbox, user_toolbox)
            rubric = Rubric(task, self._scope)
            rubric.refuse_if_empty()
            return toolbox, rubric, user_toolbox
        except InputError as error:
            raise InputError(f"Task {task.id}: {error}") from None

    def _check_tasks(self) -> set[HelperRole]:
        """Refuse a faulty task now, before anything is paid for, and find which helper models are needed."""
        needs: set[HelperRole] = set()
        for task in self._tasks.values():
            if self._equip(task)[1].needs_judge:
                needs.add("judge")
            if task.user is not None:
                needs.add("user")
        return needs


def graders_want(suite: Suite, task_id: str) -> set[str]:
    """The arguments that a task's functions ask for."""
    return suite._prepared(task_id).rubric.wants


def is_solved_in_its_sandbox(suite: Suite, task_id: str) -> bool:
    """Then playing its solution acts on nothing outside the trial."""
    prepared = suite._prepared(task_id)
    sandbox, tools = prepared.task.sandbox or suite._sandbox, prepared.toolbox.tools
    only_commands = all(step.name in tools and tools[step.name].run is bash for step in prepared.task.solution or ())
    return bool(sandbox and not sandbox.network and only_commands)


def portable_identity(suite: BaseSuite, declared: Mapping[str, str]) -> dict[str, str]:
    """What every process that loads the suite must agree on. Of generated tasks, the first few stand for all."""
    identity = dict(declared)
    if isinstance(suite, Suite) and suite.info.generated:
        first = (suite.task(suite.task_ids[at]) for at in range(min(_COMPARED_GENERATED, len(suite.task_ids))))
        identity["generated tasks"] = digest(list(map(suite.parts, first)))
    return identity


def _checked_sandbox(sandbox: Sandbox | None) -> Sandbox | None:
    if not isinstance(sandbox, Sandbox | None):
        raise InputError(f"sandbox must be a Sandbox(...), not {sandbox!r}.")
    return sandbox


def _sandbox_identity(sandbox: Sandbox | None) -> dict[str, str]:
    identity = {"sandbox": fingerprint(sandbox.identity)} if sandbox else {}
    return identity | ({"hidden files": sandbox.hidden.original.digest} if sandbox and sandbox.hidden else {})


def _by_id(suite: str, tasks: Sequence[Task]) -> dict[str, Task]:
    if not tasks or not all(isinstance(task, Task) for task in tasks):
        raise InputError(f"Suite {suite}: tasks must be a list of one or more Task(...).")
    refuse_duplicates((task.id for task in tasks), f"Suite {suite}: the task id")
    return {task.id: task for task in tasks}


def _check_step(step: Call, agents: Toolbox, users: Toolbox | None) -> None:
    if not isinstance(step, Call):
        raise InputError(f'its solution holds {step!r}. Write each step as call("tool", argument=...).')
    toolbox = owner_of(step.name, agents, users)
    if step.name not in toolbox.tools:
        raise InputError(
            f"its solution calls {step.name!r}, which it does not have.{did_you_mean(step.name, toolbox.tools)}"
        )
    try:
        toolbox.tools[step.name].bind(None, as_data(dict(step.arguments)))
    except ValidationError as error:
        raise InputError(f"its solution calls {step.name} wrongly. {validation_problems(error)}") from None

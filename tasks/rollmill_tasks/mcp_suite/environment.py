"""The suite, and a trial with a session of its own."""

import asyncio
import socket
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import orjson
from platformdirs import user_cache_path

from rollmill_envs.blocking.calls import queueing
from rollmill_envs.content import as_content
from rollmill_envs.digest import digest
from rollmill_envs.errors import InfrastructureError, InputError
from rollmill_envs.grade import Change, CheckResult, Grade
from rollmill_envs.grading.grader import Evidence
from rollmill_envs.grading.leeway import changes_that_count
from rollmill_envs.grading.rubric import Expected, require, run_solution
from rollmill_envs.hints import did_you_mean
from rollmill_envs.pacing import Pace
from rollmill_envs.protocol import (
    Activity,
    BaseSuite,
    Ending,
    HelperRole,
    Message,
    Observation,
    Prompt,
    SuiteInfo,
    TaskInfo,
    TrialContext,
)
from rollmill_envs.references import map_texts
from rollmill_envs.running.environment import TaskEnvironment
from rollmill_envs.running.toolbox import unknown_tool
from rollmill_envs.secret_filter import hide
from rollmill_envs.state.diff import differences
from rollmill_envs.state.snapshot import BaseState, Snapshot
from rollmill_envs.tools import function_schema
from rollmill_tasks.mcp_suite.session import Server, Session, connect
from rollmill_tasks.mcp_suite.slots import Slots
from rollmill_tasks.mcp_suite.task_file import McpTask
from rollmill_tasks.options import absolute

_PROBED_TASKS = 5
_TEARDOWN_S = 5
_STARTS = Pace(rpm=600)
"""Of stdio servers, by one worker. Many that start at once all start slowly, and may miss their timeout."""
_KEEP_APART = (
    "Keep state per session (a stdio server's files go in {scratch}), or reset it in __reserved__init and set "
    "max_sessions: 1."
)
_RESERVED = "__reserved__"
_INIT, _EFFECTS, _TEARDOWN = (_RESERVED + name for name in ("init", "geteffects", "teardown"))


class World:
    """A session that has been set up for one task."""

    def __init__(self, session: Session, state_tool: str | None) -> None:
        self.session = session
        self._state_tool = state_tool
        self.report: dict[str, Any] = {}
        """The state tool's last answer."""
        self.start = BaseState({})

    async def ask(self, tool: str, **arguments: Any) -> Any:
        answer = await self.session.call(tool, arguments)
        if not answer.error and isinstance(answer.text, str):
            with suppress(orjson.JSONDecodeError):
                return orjson.loads(answer.text or "{}")
        raise InfrastructureError(f"The MCP tool {tool} should answer with JSON, but said: {answer.text}")

    async def read(self) -> dict[str, Any]:
        if self._state_tool:
            report = await self.ask(self._state_tool)
            self.report = report if isinstance(report, dict) else {"state": report}
        state: dict[str, Any] = self.report.get("result_db_state") or self.report
        return state

    def as_snapshot(self, state: Mapping[str, Any]) -> Snapshot:
        db = self.start.fork()
        db.clear()
        db.update(state)
        return db


class McpSuite(BaseSuite):
    def __init__(
        self,
        server: Server,
        tasks: dict[str, McpTask],
        files: list[Path],
        system: str,
        allowed: list[str] | None,
        state_tool: str | None,
        replayable: bool,
    ) -> None:
        self._server, self._tasks, self._system = server, tasks, system
        self._allowed, self._state_tool = allowed, state_tool
        self._ids = tuple(tasks)
        self._served: frozenset[str] = frozenset()
        self.offered: dict[str, dict[str, Any]] = {}
        """Schemas of the agent's tools, known after the first session."""
        name = digest(server.url or [server.command, str(server.folder)])
        self._folder = user_cache_path("rollmill") / "mcp-slots" / socket.gethostname() / name
        self.slots = Slots(self._folder, server.max_sessions)
        self._shown_isolated = False
        self.prompt = lru_cache(1024)(self._prompt)
        self._isolation: asyncio.Task[str | None] | None = None
        needs: set[HelperRole] = {"user" for task in tasks.values() if task.task.user is not None}
        needs.update("judge" for task in tasks.values() if task.rubric.needs_judge)
        images = [absolute(Path(name), files[0].parent) for task in tasks.values() for name in task.entry.images]
        self.info = SuiteInfo(
            f"mcp:{files[0].stem}",
            needs=frozenset(needs),
            replayable=replayable,
            sources=(*files, *server.files, *images),
        )

    @property
    def task_ids(self) -> Sequence[str]:
        return self._ids

    def identity(self) -> Mapping[str, str]:
        if not self._served:
            # A thread, because the caller may be inside a running loop.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(asyncio.run, self._look_at_server()).result()
        server = self._server
        scripts = [digest(file.read_bytes()) for file in server.files]
        return {
            "server": digest([*map_texts([server.command, server.env], hide), scripts]),
            "system": digest(self._system),
            "tool_schemas": digest(self.offered),
            "grader": digest(self._state_tool),
        }

    def task_identity(self, task_id: str) -> Mapping[str, str]:
        task = self._tasks[task_id]
        fields = task.entry.model_dump(exclude={"id", "images", "answer", "domain", "group"})
        if task.entry.images:
            fields["prompt"] = as_content(task.task.prompt or "")
        identity = {name: digest(fields.pop(name)) for name in ("prompt", "user", "system", "init")}
        return identity | {"grader": digest(fields)}

    def describe(self, task_id: str) -> TaskInfo:
        return self._tasks[task_id].task.info

    def open(self, task_id: str, trial: TrialContext) -> "McpEnvironment":
        return McpEnvironment(self, self._tasks[task_id], trial)

    @asynccontextmanager
    async def world(self, task: McpTask, activity: Activity) -> AsyncIterator[World]:
        if not self._server.url:
            with queueing(activity):
                await _STARTS.wait()
        async with connect(self._server) as session:
            await self._learn_tools(session)
            world = World(session, self._state_tool or (_EFFECTS if _EFFECTS in self._served else None))
            try:
                if _INIT in self._served:
                    answer = await world.ask(_INIT, config=task.entry.init)
                    if isinstance(answer, dict) and answer.get("status") == "error":
                        raise InfrastructureError(f"{_INIT} failed for task {task.entry.id}: {answer}")
                world.start = BaseState(await world.read())
                yield world
            finally:
                if _TEARDOWN in self._served:
                    with suppress(InfrastructureError, TimeoutError):
                        await asyncio.wait_for(session.call(_TEARDOWN, {}), _TEARDOWN_S)

    async def solve(self, task: McpTask, activity: Activity) -> Snapshot:
        async with self.slots.hold(activity), self.world(task, activity) as world:
            await run_solution(task.task, world.session.call)
            return world.as_snapshot(await world.read())

    async def require_isolation(self) -> None:
        """Find out, once, whether one session sees another's writes."""
        probe = self._isolation
        if probe is None or (probe.done() and (probe.cancelled() or probe.exception())):
            probe = self._isolation = asyncio.create_task(self._find_leak())
        if place := await asyncio.shield(probe):
            raise InfrastructureError(
                f"The MCP server's sessions share state: one saw another's write to {place}. {_KEEP_APART}"
            )

    def require_a_goal(self, task: McpTask, expected: Expected | None) -> None:
        """A solution that changes nothing may have been carried out already, in state that all sessions share."""
        entry = task.entry
        by_state_alone = not (entry.says or entry.grade or task.rubric.needs_judge or task.golden)
        if entry.solution and expected and not expected[0] and by_state_alone and not self._shown_isolated:
            raise InfrastructureError(
                f"The solution of task {entry.id} changes nothing, so an idle agent would pass. The MCP server's "
                f"sessions may share state that holds an earlier run's writes. {_KEEP_APART} "
                "If nothing should change, write `solution: []`."
            )

    async def _find_leak(self) -> str | None:
        solvable = (task for task in self._tasks.values() if task.task.solution)
        for task in islice(solvable, _PROBED_TASKS):
            wrote, leaked = await self._probe(task)
            # A write that leaked is still there next time, when the same calls change nothing and so show nothing.
            finding = self._folder / f"leak-{digest(task.entry.model_dump(include={'init', 'solution'}))}"
            if leaked:
                finding.write_text(place := f"{leaked[0].table}.{leaked[0].key}", "utf-8")
                return place
            if wrote:
                finding.unlink(missing_ok=True)
                self._shown_isolated = True
                break
            with suppress(FileNotFoundError):
                return f"{finding.read_text('utf-8')}, and every new session starts with it"
        return None

    async def _probe(self, task: McpTask) -> tuple[list[Change], list[Change]]:
        """What a solution writes, and what of it shows in a session beside its own or in the next one."""

        def changes(world: World, state: Mapping[str, Any]) -> list[Change]:
            return changes_that_count(task.task, world.as_snapshot(state))

        sessions, idle = min(2, self._server.max_sessions), Activity()
        async with self.slots.hold(idle, sessions):
            async with AsyncExitStack() as stack:
                *bystanders, writer = [await stack.enter_async_context(self.world(task, idle)) for _ in range(sessions)]
                for step in task.task.solution or ():
                    await writer.session.call(step.name, dict(step.arguments))
                wrote = changes(writer, await writer.read())
                leaked = [change for other in bystanders for change in changes(other, await other.read())]
            if wrote and not leaked:
                async with self.world(task, idle) as later:
                    leaked = [change for change in changes(writer, await later.read()) if change in wrote]
        return wrote, leaked

    def _prompt(self, system: str | None) -> Prompt:
        system = self._system if system is None else system
        return Prompt((system,) if system else (), tuple(self.offered.values()))

    async def _look_at_server(self) -> None:
        try:
            async with connect(self._server) as session:
                await self._learn_tools(session)
        except InfrastructureError as error:
            raise InputError(f"Check the mcp suite's {'url' if self._server.url else 'command'}. {error}") from None

    async def _learn_tools(self, session: Session) -> None:
        if self._served:
            return
        served = {tool.name: tool for tool in await session.list_tools()}
        for name in [*(self._allowed or ()), *filter(None, [self._state_tool])]:
            if name not in served:
                raise InputError(f"The MCP server has no tool {name!r}.{did_you_mean(name, served)}")
        offered = {
            name: function_schema(name, served[name].description or "", served[name].input_schema)
            for name in (served if self._allowed is None else self._allowed)
            if not name.startswith(_RESERVED) and name != self._state_tool
        }
        for task in self._tasks.values():
            self._check_task(task, served.keys(), offered.keys())
        self.offered, self._served = offered, frozenset(served)

    def _check_task(self, task: McpTask, served: Collection[str], offered: Collection[str]) -> None:
        entry = task.entry
        for step in task.task.solution or ():
            if step.name not in offered:
                hint = did_you_mean(step.name, offered)
                raise InputError(f"Task {entry.id} calls {step.name!r}, which the agent does not have.{hint}")
        if entry.init and _INIT not in served:
            raise InputError(f"Task {entry.id} has `init`, but the MCP server has no {_INIT} tool to take it.")
        reads_state = task.task.match_solution or entry.expect or task.golden
        if reads_state and not self._state_tool and _EFFECTS not in served:
            raise InputError(f"Task {entry.id} is graded by state. Set `state_tool` to a tool that returns it as JSON.")


class McpEnvironment(TaskEnvironment):
    _world: World

    def __init__(self, suite: McpSuite, task: McpTask, trial: TrialContext) -> None:
        super().__init__(trial)
        self._suite, self._task = suite, task
        self._held = AsyncExitStack()
        self._expected: Expected | None = None

    async def reset(self) -> tuple[Prompt, Sequence[Message]]:
        suite, task, activity = self._suite, self._task, self._trial.activity
        with queueing(activity):  # One probe serves all trials, and it waits for sessions too.
            await suite.require_isolation()
        self._expected = await task.rubric.expected(partial(suite.solve, task, activity), activity)
        suite.require_a_goal(task, self._expected)
        await self._held.enter_async_context(suite.slots.hold(activity))
        self._world = await self._held.enter_async_context(suite.world(task, activity))
        return suite.prompt(task.task.system), await self._opening(task.task)

    async def call(self, name: str, arguments: dict[str, Any]) -> Observation:
        return await self._world.session.call(name, arguments) if name in self._suite.offered else unknown_tool(name)

    async def grade(self, ending: Ending) -> Grade:
        world, task = self._world, self._task
        db = world.as_snapshot(await world.read())
        grade = await task.rubric.grade(Evidence(task.task, world.start, db, ending, self._trial), self._expected)
        if task.golden:
            result, golden = (world.report.get(f"{side}_db_hash") for side in ("result", "golden"))
            if not result or not golden:
                raise InfrastructureError("The MCP server's state has no result_db_hash or no golden_db_hash.")
            require(grade, CheckResult("state hash", result == golden, "goal"))
            if state := world.report.get("golden_db_state"):
                grade.expected = world.as_snapshot(state).changes()
                grade.differences = [] if result == golden else differences(grade.expected, grade.changes or [])
        return grade

    async def close(self) -> None:
        await asyncio.shield(self._held.aclose())

"""What all trials of a scenario share, and what all trials of a task share."""

import json
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from rollmill_envs.errors import InputError
from rollmill_envs.grade import Change
from rollmill_envs.protocol import Observation, Prompt
from rollmill_tasks.thinkingbox.database import OpenTables, State
from rollmill_tasks.thinkingbox.dataset import UNSUPPORTED, Agent, Case, Scenario, ToolDefinition
from rollmill_tasks.thinkingbox.search import PolicySearch
from rollmill_tasks.thinkingbox.server import Server


@dataclass(frozen=True, slots=True)
class Prepared:
    start: State
    golden: State
    expected: list[Change]


class Domain:
    def __init__(
        self, name: str, scenario: Scenario, agent: Agent, server: Server, search: PolicySearch, now: datetime | None
    ) -> None:
        self._server, self._search, self._now = server, search, now
        self._tool_names = {tool.name for tool in scenario.tools}
        if missing := self._tool_names - {tool.name for tool in server.tools}:
            cause = f" Upstream said: {server.warnings[0]}." if server.warnings else ""
            raise InputError(f"The server {name} lacks {', '.join(sorted(missing))}.{cause} {UNSUPPORTED}")
        offered = [_without_titles(tool) for tool in server.tools if tool.name in self._tool_names]
        self.prompt = Prompt(
            tuple(filter(None, (agent.system_instructions, scenario.bot_instructions))),
            tuple(_schema(tool) for tool in agent.builtin_tools + offered),
        )
        self._prepared: dict[str, Prepared] = {}

    async def call(self, tables: OpenTables, name: str, arguments: dict[str, Any]) -> Observation:
        if name not in self._tool_names:
            return Observation(f"Error: function '{name}' does not exist", error=True)
        try:
            return Observation(json.dumps(await self._server.call(tables, name, arguments, self._search, self._now)))
        except Exception as error:
            return Observation(json.dumps({"error": self._server.unaliased(str(error)), "tool": name}), error=True)

    async def prepare(self, case: Case) -> Prepared:
        """The task's first and golden states, made once."""
        if case.id not in self._prepared:
            init = case.settings.init[case.scenario]
            tables = OpenTables(self._seed)
            self._server.patch(tables, deepcopy(init.data_patch or {}))
            start = self._seed.after(tables)
            tables = OpenTables(start)
            for call in init.golden_calls:
                with suppress(Exception):  # As upstream does.
                    await self._server.call(tables, call.tool, deepcopy(call.parameters), self._search, self._now)
            golden = start.after(tables)
            self._prepared[case.id] = Prepared(start, golden, golden.changes_since(start))
        return self._prepared[case.id]

    @cached_property
    def _seed(self) -> State:
        return State.seeded(self._server)


def _without_titles(tool: ToolDefinition) -> ToolDefinition:
    schema = deepcopy(tool.input_schema)
    for part in (schema, *schema.get("properties", {}).values()):
        part.pop("title", None)
    return ToolDefinition(tool.name, tool.description, schema)


def _schema(tool: ToolDefinition) -> dict[str, Any]:
    parameters = {**tool.input_schema, "additionalProperties": False}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}

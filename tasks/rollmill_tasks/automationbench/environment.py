"""One trial: a world of simulated apps, and the tools that act on it."""

import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmill_envs.grade import Grade
from rollmill_envs.protocol import Ending, Environment, Message, Observation, Prompt
from rollmill_tasks.automationbench.catalogue import TaskRow
from rollmill_tasks.automationbench.grading import grade_world
from rollmill_tasks.automationbench.search import SEARCH_TOOLS
from rollmill_tasks.automationbench.stand_ins import Chance
from rollmill_tasks.automationbench.upstream import Tool, cached_search, load_upstream, takes_world

_IN_BAND_ERROR = re.compile(r'\{\s*("errors?":|"(success|ok)": false)')
_SHORTEST_SHRUNK = 200


@dataclass(frozen=True, slots=True)
class Setup:
    package: Path
    toolset: str
    search_top_k: int | None
    shrink_searches: bool


class AutomationEnvironment(Environment):
    __slots__ = ("_chance", "_prompt", "_seed", "_setup", "_shrunk_to", "_task", "_world")

    def __init__(self, setup: Setup, task: TaskRow, prompt: Prompt, seed: int) -> None:
        self._setup, self._task, self._prompt, self._seed = setup, task, prompt, seed
        self._chance = Chance(seed)
        self._world: Any = None
        self._shrunk_to = 0

    async def reset(self) -> tuple[Prompt, Sequence[Message]]:
        return self._prompt, [dict(message) for message in self._task.prompt if message["role"] != "system"]

    async def call(self, name: str, arguments: dict[str, Any]) -> Observation:
        upstream = load_upstream(self._setup.package)
        # As upstream has it, a tool that the task did not grant is hidden but still runs.
        tool = upstream.tools(self._setup.toolset, self._setup.search_top_k).get(name)
        if tool is None:
            return Observation(repr(name), error=True)
        arguments = {key: value for key, value in arguments.items() if value != {}}
        with self._chance.in_effect(), warnings.catch_warnings(action="ignore"):
            if takes_world(tool):
                if self._world is None:
                    self._world = upstream.new_world(self._task)
                self._chance.wait_a_second()
                arguments["world"] = self._world
            try:
                text = cached_search(tool, json.dumps(arguments)) if _is_search(tool) else str(tool(**arguments))
            except Exception as error:
                return Observation(upstream.package.unaliased(str(error)), error=True)
        return Observation(upstream.package.unaliased(text), error=_IN_BAND_ERROR.match(text) is not None)

    def reject(self, name: str, arguments: str) -> Observation:
        try:
            parsed = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            return Observation(str(error), error=True)
        if isinstance(parsed, dict):  # Valid only to Python, such as one with a NaN.
            return super().reject(name, arguments)
        return Observation(f"Expected tool arguments to be a dict, got {type(parsed).__name__}: {parsed}", error=True)

    def revise(self, messages: Sequence[Message]) -> Sequence[Message] | None:
        """Once a step executes a tool, cut the search results of earlier steps down to the tools' names."""
        if not self._setup.shrink_searches:
            return None
        step = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
        if "execute_tool" not in _called(messages[step]).values():
            return None
        revised = list(messages)
        called: dict[str, str] = {}
        for index in range(self._shrunk_to, step):
            message = messages[index]
            called |= _called(message)
            text = message["content"]
            is_search = called.get(message.get("tool_call_id", "")) == "search_tools"
            if is_search and len(text) >= _SHORTEST_SHRUNK and text.startswith("["):
                names = ", ".join(found["name"] for found in json.loads(text))
                revised[index] = message | {"content": f"[Previously found: {names}]"}
        self._shrunk_to = step
        return revised

    async def grade(self, ending: Ending) -> Grade:
        return grade_world(load_upstream(self._setup.package), self._task, self._seed, self._world)


def _is_search(tool: Tool) -> bool:
    return tool.__name__ in SEARCH_TOOLS and not takes_world(tool)


def _called(message: Message) -> dict[str, str]:
    return {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}

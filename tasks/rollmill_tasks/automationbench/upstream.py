"""Upstream's worlds, tools and scoring, loaded once per process."""

import inspect
import json
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from rollmill_tasks.automationbench.catalogue import TaskRow, load_catalogue
from rollmill_tasks.automationbench.search import speed_up_searches
from rollmill_tasks.automationbench.stand_ins import STAND_INS, SetSortingList
from rollmill_tasks.upstream.private_import import PrivatePackage

Tool = Callable[..., Any]

_SHOWING_SETS = ("schema.mailchimp", "tools.zapier.gmail.thread")
"""Modules that show the model a set as a list."""
_CACHED_SEARCHES = 2048


class Upstream:
    def __init__(self, folder: Path, zapier_schemas: Mapping[str, Mapping[str, Any]]) -> None:
        self.package = PrivatePackage(folder, STAND_INS)
        self.world_class = self.package.module("schema.world").WorldState
        self.partial_credit = self.package.module("rubric").partial_credit
        self.check = self.package.module("rubric.registry").AssertionRegistry.check
        logging.getLogger(self.partial_credit.__module__).setLevel(logging.ERROR)  # It logs what it also raises.
        self.tools = cache(self._tools)
        speed_up_searches(self.package, zapier_schemas)
        for name in _SHOWING_SETS:
            with suppress(ModuleNotFoundError):
                self.package.module(name).list = SetSortingList

    def _tools(self, toolset: str, search_top_k: int | None) -> dict[str, Tool]:
        if toolset == "zapier":
            meta = self.package.module("tools.zapier.meta")
            search = meta.make_search_tools(max_top_k=search_top_k) if search_top_k else meta.search_tools
            tools = [search, meta.execute_tool]
        elif toolset == "api":
            tools = self.package.module("tools.api").API_TOOLS
        else:
            tools = self.package.module("tools").ALL_TOOLS
        return {tool.__name__: tool for tool in tools}

    def new_world(self, task: TaskRow) -> Any:
        world = self.world_class(**json.loads(task.seed_state))
        world.meta.allowed_services = list(task.services)
        return world


@cache
def load_upstream(folder: Path) -> Upstream:
    return Upstream(folder, load_catalogue(folder).toolsets["limited_zapier"])


@cache
def takes_world(tool: Tool) -> bool:
    return "world" in inspect.signature(tool).parameters


@lru_cache(_CACHED_SEARCHES)
def cached_search(tool: Tool, arguments: str) -> str:
    return str(tool(**json.loads(arguments)))

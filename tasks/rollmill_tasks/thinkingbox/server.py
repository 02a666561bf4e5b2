"""One of upstream's tool servers, imported and called directly: no MCP, proxy or search server."""

import copy
import inspect
import logging
import sys
from datetime import datetime
from functools import cache
from importlib import import_module
from logging.handlers import BufferingHandler
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rollmill_envs.digest import tree_digest
from rollmill_envs.errors import InputError
from rollmill_tasks.thinkingbox.checkout import pin_clock, pinned_time
from rollmill_tasks.thinkingbox.dataset import UNSUPPORTED, ToolDefinition
from rollmill_tasks.thinkingbox.search import PolicySearch
from rollmill_tasks.upstream.private_import import PrivatePackage


class _Unused:
    """Takes the place of FastMCP's classes, with which a server registers its tools as it is imported."""

    def __init__(self, *args: object, **kwargs: object) -> None: ...

    def add_tool(self, tool: object) -> None: ...

    def tool(self, **kwargs: object) -> Any:
        return lambda function: function


_UNUSED_MODULES = {
    "fastmcp": SimpleNamespace(FastMCP=_Unused),
    "fastmcp.server.tasks.config": SimpleNamespace(TaskConfig=_Unused),
    "fastmcp.tools.function_tool": SimpleNamespace(FunctionTool=_Unused),
    "typesense": SimpleNamespace(),
}
_NEEDED_NAMES = (
    "_seeded._tool_map",
    "_seeded.call_tool",
    "_seeded.apply_data_patch",
    "_seeded.db._store",
    "_seeded.db._model_cls_to_stem",
    "_tools_module._g_typesense",
    "_state_module.get_stable_database_state",
)

Rows = dict[type, list[Any]]
"""A database as upstream keeps it: pydantic rows by their class."""


class Server:
    def __init__(self, package: Path, name: str) -> None:
        private = _private(package)
        self.unaliased = private.unaliased
        logger = logging.getLogger(private.alias)
        # Upstream logs a traceback for a model's bad call, and only warns of a tool that it could not import.
        logger.propagate = False
        logger.handlers = [warnings := BufferingHandler(capacity=10_000)]
        warnings.setLevel(logging.WARNING)
        try:
            self._seeded = private.module(f"mcp_{name}").sandbox_system
            self._tools_module = private.module("utils.sandbox_tools_system")
            self._state_module = private.module("utils.db_utils")
            attrgetter(*_NEEDED_NAMES)(self)
        except (ImportError, OSError, AttributeError, SyntaxError, ValueError) as error:
            raise InputError(f"{package}: cannot load the server {name}: {error}. {UNSUPPORTED}") from None
        finally:
            logger.handlers = [logging.NullHandler()]
            logger.setLevel(logging.CRITICAL)
        self.warnings = [record.getMessage() for record in warnings.buffer]
        self.code_digest = _code_digest(package)
        self.tools = [ToolDefinition(**tool) for tool in self._seeded.list_tools()]
        self.table_names: dict[type, str] = self._seeded.db._model_cls_to_stem
        self.seed_rows: Rows = self._seeded.db._store
        for module in {sys.modules[type(tool).__module__] for tool in self._seeded._tool_map.values()}:
            if "datetime.now(" in inspect.getsource(module):
                pin_clock(module)

    def patch(self, rows: Rows, patch: dict[str, Any]) -> None:
        self._system_on(rows).apply_data_patch(patch)

    async def call(
        self, rows: Rows, name: str, arguments: dict[str, Any], search: PolicySearch, now: datetime | None
    ) -> Any:
        # The index is a global of upstream's. Its tools never suspend, so it stays ours throughout the call.
        self._tools_module._g_typesense = search
        token = pinned_time.set(now)
        try:
            return await self._system_on(rows).call_tool(name, arguments)
        finally:
            pinned_time.reset(token)

    def graded_rows(self, table: type, rows: list[Any]) -> list[dict[str, Any]]:
        """One table as upstream hashes it: sorted, and without the fields that it marks as unstable."""
        db = self._system_on({table: rows}).db
        db._model_cls_to_stem = {table: ""}
        graded: list[dict[str, Any]] = self._state_module.get_stable_database_state(db)[""]
        return graded

    def _system_on(self, rows: Rows) -> Any:
        system = copy.copy(self._seeded)
        system.db = copy.copy(system.db)
        system.db._store = rows
        return system


@cache
def load_server(checkout: Path, name: str) -> Server:
    modules = sorted(checkout.glob(f"servers/*/*/mcp_{name}.py"))
    if not modules:
        raise InputError(f"{checkout / 'servers'}: has no server mcp_{name}.py. {UNSUPPORTED}")
    import_module("odata_query")  # Without it, upstream would drop some tools in silence.
    return Server(modules[0].parent, name)


@cache
def _private(package: Path) -> PrivatePackage:
    return PrivatePackage(package, _UNUSED_MODULES)


@cache
def _code_digest(package: Path) -> str:
    return tree_digest(package, ".py", ".json")

"""One of upstream's environments, on state of its own."""

from collections.abc import Iterator, Mapping
from random import Random
from typing import Any, Literal, NamedTuple
from uuid import UUID

from rollmill_envs.protocol import Observation
from rollmill_tasks.tau2_bench.rows import Rows, Table
from rollmill_tasks.tau2_bench.upstream import next_uuid
from rollmill_tasks.upstream.private_import import PrivatePackage

Side = Literal["assistant", "user"]
Edit = tuple[str, str, Any, Any]
"""Table, key, before and after."""


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    side: Side


class Tables:
    """Copy-on-write views of shared tables."""

    __slots__ = ("_copied", "rows")

    def __init__(self, shared: Mapping[str, Table], written_in_scans: str = "") -> None:
        self._copied: list[tuple[Rows, str]] = []
        self.rows = {name: Rows(table, self._copied, name == written_in_scans) for name, table in shared.items()}

    def settle(self) -> None:
        """Let go of the copies that were only read."""
        while self._copied:
            rows, key = self._copied.pop()
            rows.drop_if_unchanged(key)

    def edits(self) -> Iterator[Edit]:
        return ((name, *edit) for name, rows in self.rows.items() for edit in rows.edits())


class World:
    __slots__ = ("_ids", "_package", "_seed", "environment", "tables")

    def __init__(self, package: PrivatePackage, environment: Any, tables: Tables | None, seed: int | str) -> None:
        self._package, self.environment, self.tables, self._seed = package, environment, tables, seed
        self._ids = 0

    def run(self, call: ToolCall) -> Observation:
        environment, token = self.environment, next_uuid.set(self.new_uuid)
        try:
            result = environment.make_tool_call(call.name, requestor=call.side, **call.arguments)
            environment.sync_tools()
        except MemoryError:
            raise
        except Exception as error:
            return Observation(self._package.unaliased(f"Error: {error}"), error=True)
        else:
            return Observation(self._package.unaliased(environment.to_json_str(result)))
        finally:
            next_uuid.reset(token)
            if self.tables:
                self.tables.settle()

    def writes(self, tool: str) -> bool:
        """Whether upstream runs calls of this tool again when it grades."""
        return bool(self.environment._has_tool(tool) and self.environment._is_mutating_tool(tool))

    def new_uuid(self) -> UUID:
        self._ids += 1
        return UUID(int=Random(f"{self._seed} {self._ids}").getrandbits(128), version=4)

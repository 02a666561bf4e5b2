"""Snapshots of a server's database, and upstream's hash of one.

Tools edit rows in place, so trials share only pickles. A trial unpickles a table when a tool first asks for it, and
only such tables are serialised again for the hash.
"""

import json
import pickle
from hashlib import sha256
from typing import Any, NamedTuple

from rollmill_envs.grade import Change
from rollmill_envs.state.diff import table_changes
from rollmill_tasks.thinkingbox.server import Server


class Table(NamedTuple):
    pickled: bytes
    text: str
    """Its part of the JSON that upstream hashes."""
    keys: tuple[str, ...]
    """One for each row of `text`."""

    def rows(self) -> dict[str, Any]:
        return dict(zip(self.keys, json.loads(self.text), strict=True))


class OpenTables(dict[type, list[Any]]):
    """The tables that one trial has touched. Upstream's database reads through `get` alone."""

    __slots__ = ("start",)

    def __init__(self, start: "State") -> None:
        self.start = start

    def get(self, table: type, default: Any = None) -> Any:
        if table not in self and table in self.start.tables:
            self[table] = pickle.loads(self.start.tables[table].pickled)
        return super().get(table, default)


class State:
    """A database at one moment. It never changes."""

    __slots__ = ("server", "tables")

    def __init__(self, server: Server, tables: dict[type, Table]) -> None:
        self.server, self.tables = server, tables

    @classmethod
    def seeded(cls, server: Server) -> "State":
        rows = server.seed_rows
        return cls(server, {table: _frozen(server, table, rows.get(table, [])) for table in server.table_names})

    def after(self, touched: OpenTables) -> "State":
        frozen = {table: _frozen(self.server, table, rows, self.tables[table]) for table, rows in touched.items()}
        return State(self.server, self.tables | frozen)

    def hash(self) -> str:
        names = self.server.table_names
        texts = sorted((names[table], frozen.text) for table, frozen in self.tables.items())
        return sha256(("{" + ",".join(f"{json.dumps(name)}:{text}" for name, text in texts) + "}").encode()).hexdigest()

    def tables_unlike(self, other: "State") -> list[type]:
        return [table for table, frozen in self.tables.items() if frozen.text != other.tables[table].text]

    def changes_since(self, start: "State") -> list[Change]:
        changes: list[Change] = []
        for table in self.tables_unlike(start):
            before, after = start.tables[table].rows(), self.tables[table].rows()
            changes += table_changes(self.server.table_names[table], before, after)
        return changes


def _frozen(server: Server, table: type, rows: list[Any], earlier: Table | None = None) -> Table:
    pickled = pickle.dumps(rows)
    if earlier and pickled == earlier.pickled:
        return earlier
    graded = server.graded_rows(table, rows)
    # Upstream sorts by `id`, so a table without that column is still in the order of `rows`.
    keys = (str(fields["id"] if "id" in fields else row.get_id()) for fields, row in zip(graded, rows, strict=True))
    return Table(pickled, json.dumps(graded, sort_keys=True, separators=(",", ":")), tuple(keys))

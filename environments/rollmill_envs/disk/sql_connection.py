"""A trial's connection to its database. It knows a transaction that the model began from one that a tool left open."""

import re
import sqlite3
from collections.abc import Sequence
from typing import Any, Self

_BEGINS = re.compile(r"(?:[\s;]|--[^\n]*|/\*.*?\*/)*+(BEGIN|SAVEPOINT)\b", re.IGNORECASE | re.DOTALL)


class _Cursor(sqlite3.Cursor):
    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        connection = self.connection
        assert isinstance(connection, Connection)
        connection.changes_at_begin = None
        if connection.in_transaction:
            return super().execute(sql, parameters)
        connection.begun_by, connection.spans_calls = None, False
        super().execute(sql, parameters)
        if _BEGINS.match(sql):
            connection.begun_by, connection.changes_at_begin = sql, connection.total_changes
        return self


class Connection(sqlite3.Connection):
    is_closed = spans_calls = False
    begun_by: str | None = None
    """The statement that began a transaction in this tool call, unless sqlite3 did so of its own accord."""
    changes_at_begin: int | None = None
    """`total_changes`, for as long as that is the latest statement."""

    def cursor(self, factory: Any = _Cursor) -> Any:
        return super().cursor(factory)

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        cursor: sqlite3.Cursor = self.cursor()
        return cursor.execute(sql, parameters)

    def end_call(self, arguments: Sequence[object]) -> None:
        """Commit, unless the model began the transaction: in its own SQL, or with a tool that does nothing else."""
        begun_by, self.begun_by = self.begun_by, None
        if begun_by and arguments:
            self.spans_calls = any(_statements(begun_by) <= _statements(str(value)) for value in arguments)
        elif begun_by:
            self.spans_calls = self.changes_at_begin == self.total_changes
        self.spans_calls &= self.in_transaction
        if not self.spans_calls:
            self.commit()

    def close(self) -> None:
        """Its writes count, whether or not they were committed."""
        if not self.is_closed:
            self.commit()
            self.abandon()

    def abandon(self) -> None:
        self.is_closed = True
        super().close()


def _statements(sql: str) -> set[str]:
    return {part.strip().lower() for part in sql.split(";")} - {""}

"""A SQLite database as state."""

import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from rollmill_envs.disk import sql_rows
from rollmill_envs.disk.files import copy_file, reading
from rollmill_envs.disk.fixture import Copy, Fixture, Limit, Original, beside_caller, edited_meanwhile
from rollmill_envs.disk.scratch import scratch
from rollmill_envs.disk.sql_clock import in_utc, stop_clock
from rollmill_envs.disk.sql_connection import Connection
from rollmill_envs.errors import InfrastructureError, InputError, ToolError
from rollmill_envs.state.edits import Edits, Place

OnConnect = Callable[[sqlite3.Connection], object]

_OLDEST = (3, 37)
_PARTS = ("", "-wal", "-journal")
"""After a crash, or while a program has the database open, the file alone is not all of it."""
_REFUSED_PRAGMAS = frozenset(
    {"hard_heap_limit", "max_page_count", "soft_heap_limit", "temp_store_directory", "writable_schema"}
)
_STEPS_BETWEEN_CHECKS = 1_000_000
_MOST_STEPS = 1_000_000_000
"""Of SQLite's, in one tool call. Unlike seconds, they are the same on a busy machine and in a replay."""
_STEPS_OF_A_DATE = 500
"""As many take about as long as a date function under `now`, which goes through Python."""


class Sqlite(Fixture):
    """A database in a suite's state. `db[name]` is a `sqlite3.Connection` to the trial's own copy, made on first use.

    Args:
        path: Relative to the suite's file. The database is only ever read.
        on_connect: Called with each new connection, to set pragmas or a `row_factory`, or add functions.
        now: A time at which SQLite's clock stands still, so that trials that read what it stamped can be replayed.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, on_connect: OnConnect | None = None, now: str | datetime | None = None
    ) -> None:
        self._path, self._on_connect = beside_caller(path), on_connect
        self.now = None if now is None else in_utc(now)
        self._refuse_unless(self.path.is_file(), "database")
        if sqlite3.sqlite_version_info < _OLDEST:
            raise InputError(f"Sqlite needs SQLite 3.37 or later, and this Python has {sqlite3.sqlite_version}.")
        if not (on_connect is None or callable(on_connect)):
            raise InputError(f"on_connect must be a function that takes the connection, not {on_connect!r}.")

    @property
    def files(self) -> dict[Path, Path]:
        return {Path(f"{self._path}{part}"): Path(f"{self.path.resolve()}{part}") for part in _parts(self.path)}

    @property
    def functions(self) -> list[Callable[..., Any]]:
        return [self._on_connect] if self._on_connect else []

    def _read(self) -> Original:
        try:
            return _Database(self.path.resolve(), self._on_connect)
        except (sqlite3.Error, OSError) as error:
            raise InputError(f"The database {self.path} cannot be read: {error}.") from error

    def copy(self, folder: Path) -> Copy:
        original = self.original
        assert isinstance(original, _Database)
        with original.unedited():
            return _DatabaseCopy(_copy(original.path, folder), original, self._on_connect, self.now)


def _parts(path: Path) -> dict[str, tuple[int, int]]:
    """The size and time of each file that holds some of the database."""
    parts, real = {}, path.resolve()
    for part in _PARTS:
        with suppress(FileNotFoundError):
            if (status := os.stat(f"{real}{part}")).st_size or not part:
                parts[part] = status.st_size, status.st_mtime_ns
    return parts


def _copy(source: Path, folder: Path) -> Path:
    """Byte for byte. To open a database in WAL mode, even for reading, would make files beside it."""
    target, parts = folder / source.name, _parts(source)
    for part, (size, _) in parts.items():
        with reading(path := f"{source}{part}", os.stat(path), own=False) as file:
            copy_file(file, size, f"{target}{part}")
    with target.open("rb") as copy:
        in_wal_mode = copy.read(19)[18:] == b"\2"
    if in_wal_mode or len(parts) > 1:
        with closing(sqlite3.connect(target)) as connection:
            connection.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = DELETE")
    return target


class _Database(Original):
    def __init__(self, path: Path, on_connect: OnConnect | None) -> None:
        self.path, self._on_connect = path, on_connect
        self._parts = _parts(path)
        self.size = sum(size for size, _ in self._parts.values())
        self.digest = self._digest()

    def _digest(self) -> str:
        with self.address() as address, closing(_for_reading(address, self._on_connect)) as connection:
            return sql_rows.digest_of(connection)

    def is_current(self) -> bool:
        """A program that only reads a database may still rewrite its files."""
        if (parts := _parts(self.path)) != self._parts:
            try:
                if self._digest() != self.digest:
                    return False
            except (sqlite3.Error, OSError):
                return False
            self._parts = parts
        return True

    @contextmanager
    def unedited(self) -> Iterator[None]:
        if not self.is_current():
            raise edited_meanwhile(self.path)
        parts = self._parts
        yield
        if _parts(self.path) != parts:
            raise edited_meanwhile(self.path)

    @contextmanager
    def address(self) -> Iterator[str]:
        """A URI by which it can be read."""
        if len(_parts(self.path)) <= 1:
            yield f"{self.path.as_uri()}?immutable=1&mode=ro"
            return
        folder = scratch.make()
        try:
            yield _copy(self.path, folder).as_uri()
        finally:
            scratch.remove(folder)


def _for_reading(address: str, on_connect: OnConnect | None) -> sqlite3.Connection:
    connection = sqlite3.connect(address, uri=True)
    if on_connect:  # For its collations and extensions. It may also write, which an original does not allow.
        with suppress(sqlite3.OperationalError):
            on_connect(connection)
        connection.rollback()
        connection.set_authorizer(None)
    sql_rows.prepare(connection)
    return connection


def _authorize(action: int, first: str | None, second: str | None, *_: object) -> int:
    """SQL that a model wrote may reach neither other files nor the settings that all connections share."""
    if action == sqlite3.SQLITE_ATTACH:
        refused = first not in ("", ":memory:")  # VACUUM attaches the first.
    else:
        refused = action == sqlite3.SQLITE_PRAGMA and second is not None and str(first).lower() in _REFUSED_PRAGMAS
    return sqlite3.SQLITE_DENY if refused else sqlite3.SQLITE_OK


class _DatabaseCopy(Copy):
    """One connection serves the whole trial, since pragmas, temporary tables and `last_insert_rowid` belong to it."""

    def __init__(self, path: Path, original: _Database, on_connect: OnConnect | None, now: str | None) -> None:
        self._path, self._original, self._on_connect, self._now = path, original, on_connect, now
        self._steps = 0
        self._connection: Connection | None = None
        os.utime(path, ns=(0, 0))  # So that any write shows.

    def value(self) -> sqlite3.Connection:
        if self._connection is None or self._connection.is_closed:
            try:
                self._connection = self._connect()
            except Exception as error:
                raise InfrastructureError(f"Connecting to a copy of {self._path.name} failed: {error!r}") from error
        return self._connection

    def _connect(self) -> Connection:
        connection = sqlite3.connect(self._path, factory=Connection, check_same_thread=False, cached_statements=16)
        # A copy need not survive a crash, and a journal in memory takes no descriptor.
        connection.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY")
        connection.set_authorizer(_authorize)
        connection.set_progress_handler(self._has_run_too_long, _STEPS_BETWEEN_CHECKS)
        if self._now:
            stop_clock(connection, self._now, self._count_date)
        if self._on_connect:
            self._on_connect(connection)
            connection.commit()
        return connection

    def _count_date(self) -> None:
        self._steps += _STEPS_OF_A_DATE

    def _has_run_too_long(self) -> bool:
        """It is also where `run.block_timeout`, which can interrupt only Python, gets at a query."""
        self._steps += _STEPS_BETWEEN_CHECKS
        return self.serves_tools and self._steps > _MOST_STEPS

    def commit(self, arguments: Sequence[object]) -> None:
        steps, self._steps = self._steps, 0
        self._commit(arguments)
        if steps > _MOST_STEPS:
            raise ToolError("Error: the query took too long, and was stopped.")

    def _commit(self, arguments: Sequence[object]) -> None:
        connection = self._connection
        if connection is None or connection.is_closed:
            return
        try:
            connection.end_call(arguments)
        except sqlite3.IntegrityError as error:  # A deferred constraint.
            connection.rollback()
            raise ToolError(f"Error: {error}") from error
        finally:
            with suppress(sqlite3.Error):  # A waiting trial keeps no pages in memory.
                connection.execute("PRAGMA shrink_memory")

    def close(self, *, in_use: bool = False) -> None:
        connection, self._connection = self._connection, None
        if connection is None or connection.is_closed:
            return
        if in_use:  # Closing it under a query could crash.
            connection.interrupt()
            return
        try:
            if connection.spans_calls:  # These writes too count without a commit, unless they break a constraint.
                with suppress(sqlite3.IntegrityError):
                    connection.commit()
        finally:
            connection.abandon()

    def changes(self, name: str, limit: Limit) -> dict[Place, Edits]:
        if (parts := _parts(self._path)).keys() == {""} and parts[""][1] == 0:
            return {}
        original = self._original
        with (
            original.unedited(),
            original.address() as old,
            closing(_for_reading(f"{self._path.as_uri()}?mode=ro", self._on_connect)) as connection,
        ):
            connection.execute("ATTACH ? AS old", (old,))
            return sql_rows.changes(connection, name, limit)

    def copy(self, folder: Path) -> Copy:
        return _DatabaseCopy(_copy(self._path, folder), self._original, self._on_connect, self._now)

"""A snapshot that also has databases, folders, and what was opened for its trial."""

import errno
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rollmill_envs.disk.files import printable
from rollmill_envs.disk.fixture import Copy, Fixture, Limit
from rollmill_envs.disk.folder import FolderForReading
from rollmill_envs.disk.scratch import scratch
from rollmill_envs.errors import InfrastructureError, InputError
from rollmill_envs.grade import Change
from rollmill_envs.state.diff import shown
from rollmill_envs.state.edits import Edits, Place, stored_changes
from rollmill_envs.state.snapshot import BaseState, Snapshot
from rollmill_envs.state.values import MISSING

_NO_SUCH_FILE = (errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.EACCES)
_NOT_IN_SCHEMA = ("no such table", "no such column")

folders_in_use: set[Path] = set()
"""Of all snapshots in this process."""


class DiskSnapshot(Snapshot):
    """Its copies are made on first use, and stay until `remove`. A fork copies those, at its own first use."""

    __slots__ = (
        "_copies",
        "_folder",
        "_forked",
        "_lock",
        "_removed_from_disk",
        "alters_schema",
        "attached",
        "captured",
        "serves_tools",
    )

    _copies: dict[str, Copy]
    _forked: Mapping[str, Copy]
    _folder: Path | None
    _lock: threading.Lock
    _removed_from_disk: bool
    attached: dict[str, Any]
    """What was opened for the trial, by its attribute's name. Forks share it."""
    captured: dict[Place, Edits]
    """What the trial changed outside its tables. It is known once the episode has ended."""
    serves_tools: bool
    """It is a trial's or a solution's own, and not a grader's."""
    alters_schema: bool
    """The trial or its solution did, so a table that a grader cannot find need not be a slip of the grader's."""

    @classmethod
    def over(cls, base: Mapping[str, Any], seed: int = 0) -> "DiskSnapshot":
        self: Any = super().over(base, seed)
        self._copies, self._forked, self.attached, self.captured = {}, {}, {}, {}
        self._folder, self._lock = None, threading.Lock()
        self._removed_from_disk = self.alters_schema = self.serves_tools = False
        return self  # type: ignore[no-any-return]

    def _attachment(self, name: str) -> Any:
        if name not in self.attached:
            raise AttributeError(f"There is no db.{name}: the suite has no `{name}`, or this is `before`.")
        return self.attached[name]

    @property
    def resources(self) -> Any:
        return self._attachment("resources")

    @property
    def sandbox(self) -> Any:
        return self._attachment("sandbox")

    def __getitem__(self, name: Any) -> Any:
        if not isinstance(self._base.get(name), Fixture):
            return Snapshot.__getitem__(self, name)
        with self._lock:
            copy = self._copy_of(name)
            copy.is_used, copy.serves_tools = True, self.serves_tools
            return copy.value()

    def copy_now(self, name: str) -> None:
        """This blocks."""
        with self._lock:
            self._copy_of(name)

    def _copy_of(self, name: str) -> Copy:
        if self._removed_from_disk:
            raise InfrastructureError(f"db[{name!r}] was used after its trial had ended.")
        if name in self._copies:
            return self._copies[name]
        try:
            self._folder = self._folder or scratch.make()
            folders_in_use.add(self._folder)
            folder = self._folder / str(len(self._copies))
            folder.mkdir()
            self._copies[name] = self._forked.get(name, self._base[name]).copy(folder)
            return self._copies[name]
        except OSError as error:  # Otherwise the model would be told, as if its tool had refused.
            raise InfrastructureError(f"db[{name!r}] could not be copied: {error}") from error

    def __setitem__(self, name: Any, value: Any) -> None:
        self._refuse_if_fixture(name)
        Snapshot.__setitem__(self, name, value)

    def __delitem__(self, name: Any) -> None:
        self._refuse_if_fixture(name)
        Snapshot.__delitem__(self, name)

    def _refuse_if_fixture(self, name: Any) -> None:
        if isinstance(self._base.get(name), Fixture):
            raise InfrastructureError(f"db[{name!r}] cannot be replaced or removed. Change what it holds.")

    def commit(self, arguments: Sequence[object]) -> None:
        """Call it after each tool call. Raises ToolError if a database refused what the call wrote."""
        with ExitStack() as stack:
            for copy in self._copies.values():
                stack.callback(copy.commit, arguments)

    @property
    def uncopied(self) -> dict[str, int]:
        """The size of each database and folder that has no copy yet."""
        return {name: one.original.size for name, one in fixtures_in(self._base).items() if name not in self._copies}

    def has_used(self, name: str) -> bool:
        return name in self._copies and self._copies[name].is_used

    def fork(self) -> "DiskSnapshot":
        other: Any = Snapshot.fork(self)
        other._forked, other.attached, other.captured = {**self._forked, **self._copies}, self.attached, self.captured
        other.alters_schema = self.alters_schema
        return other  # type: ignore[no-any-return]

    @property
    def is_on_disk(self) -> bool:
        return self._folder is not None or self._lock.locked()

    def lacks(self, error: Exception) -> str | None:
        """What a grader missed, if it raised this because a file is not there, or a table or a column."""
        path = str(getattr(error, "filename", None))
        if isinstance(error, OSError) and error.errno in _NO_SUCH_FILE and path.startswith(f"{self._folder}/"):
            return f"{printable(self.without_own_paths(path))}: {error.strerror}."
        if self.alters_schema and type(error).__module__ == "sqlite3" and str(error).startswith(_NOT_IN_SCHEMA):
            return f"There is {error}."
        return None

    def without_own_paths(self, text: str) -> str:
        """With paths in its folders made relative. They differ each time, so a trial that saw one would not replay."""
        for copy in self._copies.values():
            if isinstance(copy, FolderForReading):
                text = text.replace(f"{copy.path}/", "").replace(str(copy.path), ".")
        return text.replace(f"{self._folder}/", "") if self._folder else text

    def capture(self, limit: Limit) -> None:
        """Close the copies and compare them with their originals. This blocks."""
        with self._lock:
            for name in filter(self._copies.__contains__, self._base):
                self._copies[name].close()
                self.captured |= self._copies[name].changes(name, limit)

    def remove(self, *, in_use: bool) -> None:
        """Remove the copies. This blocks."""
        with self._lock:
            self._removed_from_disk = True
            copies, folder, self._copies, self._folder = self._copies, self._folder, {}, None
        try:
            for copy in copies.values():
                copy.close(in_use=in_use)
        finally:
            if folder:
                try:
                    scratch.remove(folder)
                finally:
                    folders_in_use.discard(folder)

    def changes(self) -> list[Change]:
        return Snapshot.changes(self) + stored_changes(self.captured)

    def changed_rows(self) -> list[tuple[str, Any, Any, Any]]:
        captured = dict(self.captured)
        for name in {place[0] for place, edits in captured.items() if not edits.complete}:
            captured |= self._forked[name].changes(name, lambda *_: None)
        return Snapshot.changed_rows(self) + [
            (".".join(place), key, *(None if side is MISSING else shown(side) for side in sides))  # type: ignore[misc]
            for place, edits in captured.items()
            for key, sides in edits.rows.items()
        ]


class DiskState(BaseState):
    """The start of a task that has fixtures or attachments."""

    __slots__ = ()

    @classmethod
    def of(cls, start: BaseState) -> "DiskState":
        state = cls({})
        state.tables = start.tables
        return state

    def fork(self, seed: int = 0) -> DiskSnapshot:
        return DiskSnapshot.over(self.tables, seed)


def fixtures_in(state: Mapping[str, Any] | None) -> dict[str, Fixture]:
    return {name: value for name, value in (state or {}).items() if isinstance(value, Fixture)}


def check_fixtures(state: Mapping[str, Any], under: Mapping[str, Any] | None = None) -> None:
    """`under` is the suite's state, if this is a task's."""
    for name, value in state.items():
        if isinstance(old := (under or {}).get(name), Fixture) and not isinstance(value, Fixture):
            kind = type(old).__name__
            raise InputError(f"state[{name!r}] cannot be merged into a {kind}. Give the task a {kind}(...) of its own.")
        parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        if any(issubclass(kind, Fixture) for kind in set(map(type, parts))):
            raise InputError(f"state[{name!r}] holds a Sqlite or a Folder. Give each a name of its own in the state.")

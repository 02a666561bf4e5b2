"""What `Sqlite` and `Folder` have in common: a path that each trial gets its own copy of."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from rollmill_envs.errors import InfrastructureError, InputError
from rollmill_envs.hints import did_you_mean
from rollmill_envs.state.edits import Edits, Place

SCHEMA = "sqlite_schema"
"""The table that a change to a database's schema is listed under."""

Limit = Callable[[Place, bool], int | None]
"""How many changed rows of a table are enough to grade it, given whether it has a primary key. None for all."""

_sent: tuple[Path, frozenset[Path]] | None = None


def read_from(root: Path, fixtures: list[str]) -> None:
    """Note that these paths of the driver's lie under `root` on this machine."""
    global _sent
    _sent = root, frozenset(map(Path, fixtures))


def beside_caller(path: str | os.PathLike[str]) -> Path:
    """For a constructor: the path, taken from the folder of the file that called it. A notebook has no file."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"Give a path, not {path!r}.")
    file = sys._getframe(2).f_globals.get("__file__")
    return Path(os.path.abspath(Path(file or ".").parent / Path(path).expanduser()))


def on_this_machine(path: Path) -> Path:
    if _sent is None:
        return path
    root, fixtures = _sent
    original = Path("/", path.relative_to(root)) if path.is_relative_to(root) else path
    if not fixtures.isdisjoint([original, *original.parents]):
        return Path(f"{root}{original}")
    if path.is_dir() and original != path:  # It would lack its hidden files, and others.
        raise InputError(f"{original} was not sent to this node. Name it, or a folder above it, in Suite(state=).")
    return path


def edited_meanwhile(path: object) -> InfrastructureError:
    return InfrastructureError(f"{path} was changed while trials were starting from it.")


class Original(ABC):
    """A fixture as it was when it was read. A trial that finds it changed is an error."""

    digest: str
    """Of what it holds, wherever it lies."""
    size: int
    """Bytes of disk that a copy takes."""

    @abstractmethod
    def is_current(self) -> bool: ...


_originals: dict[tuple[Path, tuple[str, ...]], Original] = {}
_edits = 0


def notice_edits() -> int:
    """For the start of a run, in a process that may have seen others. Returns how many edits there have been."""
    global _edits
    for key, original in list(_originals.items()):
        if not original.is_current():
            _originals.pop(key, None)
            _edits += 1
    return _edits


class Copy(ABC):
    """One trial's."""

    is_used = serves_tools = False

    @abstractmethod
    def value(self) -> Any:
        """What a tool or a grader gets."""

    @abstractmethod
    def changes(self, name: str, limit: Limit) -> dict[Place, Edits]:
        """Called after `close`."""

    @abstractmethod
    def copy(self, folder: Path) -> "Copy":
        """For a grader, in an empty folder. Called after `close`."""

    def commit(self, arguments: Sequence[object]) -> None:  # noqa: B027
        """Keep what a tool call wrote, or undo it and raise ToolError. `arguments`: the values that it was given."""

    def close(self, *, in_use: bool = False) -> None:  # noqa: B027
        """It is `in_use` if a call that was given up on may still be running."""


class Fixture(ABC):
    _path: Path
    exclude: tuple[str, ...] = ()
    now: str | None = None
    _senders_digest: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is sent a suite must start its trials from the data that the driver saw."""
        known = _originals.get((self._path, self.exclude))
        return vars(self) | ({"_senders_digest": known.digest} if known else {})

    @property
    def path(self) -> Path:
        return on_this_machine(self._path)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self._path)!r})"

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def _refuse_unless(self, exists: bool, kind: str) -> None:
        if not exists:
            hint = did_you_mean(self.path.name, [path.name for path in self.path.parent.glob("*")])
            raise InputError(f"There is no {kind} {self.path}.{hint} Paths are relative to the suite's file.")

    @property
    def files(self) -> dict[Path, Path]:
        """What a worker on another machine needs, and where each really lies."""
        return {self._path: self.path.resolve()}

    @property
    def functions(self) -> list[Callable[..., Any]]:
        return []

    @property
    def original(self) -> Original:
        """It is read once in a process, however many tasks name it."""
        key = self._path, self.exclude
        original = _originals.get(key) or _originals.setdefault(key, self._read())
        if self._senders_digest not in (None, original.digest):
            raise edited_meanwhile(self.path)
        return original

    @abstractmethod
    def _read(self) -> Original: ...

    @abstractmethod
    def copy(self, folder: Path) -> Copy:
        """In an empty folder."""

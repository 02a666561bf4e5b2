"""What `Sqlite` and `Folder` have in common: a path that each trial gets its own copy of."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from rollmill_envs.errors import InputError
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


class Copy(ABC):
    """One trial's."""

    @abstractmethod
    def value(self) -> Any:
        """What a tool or a grader gets."""

    @abstractmethod
    def changes(self, name: str, limit: Limit) -> dict[Place, Edits]:
        """Called after `close`."""

    @abstractmethod
    def copy(self, folder: Path) -> "Copy":
        """For a grader, in an empty folder. Called after `close`."""

    def settle(self) -> None:  # noqa: B027
        """A tool call has ended."""

    def close(self, *, in_use: bool = False) -> None:  # noqa: B027
        """It is `in_use` if a call that was given up on may still be running."""


class Fixture(ABC):
    _path: Path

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
    def files(self) -> list[Path]:
        """What a worker on another machine needs."""
        return [self.path]

    @property
    @abstractmethod
    def digest(self) -> str:
        """Of what it holds, wherever it lies."""

    @property
    @abstractmethod
    def size(self) -> int:
        """Bytes of disk that a copy takes."""

    @abstractmethod
    def refresh(self) -> None:
        """Take note of any edits, as at the start of a run. Otherwise a trial that meets one is an error."""

    @abstractmethod
    def copy(self, folder: Path) -> Copy:
        """In an empty folder."""

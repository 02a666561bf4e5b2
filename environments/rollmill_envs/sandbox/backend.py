"""What a kind of sandbox implements. Bubblewrap is built in; a container or a remote service would do the same."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rollmill_envs.errors import InfrastructureError
from rollmill_envs.state.edits import Edits

if TYPE_CHECKING:
    from rollmill_envs.sandbox.settings import Sandbox

Limit = Literal["time", "memory", "processes", "output"]


class SandboxError(InfrastructureError):
    """The sandbox itself failed. What a command does never raises this."""


@dataclass(frozen=True, slots=True)
class CommandResult:
    stdout: str
    stderr: str
    returncode: int
    """As a shell gives it: 128 and more for a signal, and 124 for a timeout."""
    limit: Limit | None = None
    """The limit for which it was stopped."""
    truncated: bool = False
    """The middle of its output was left out."""


@dataclass(frozen=True, slots=True)
class Saved:
    """All that has been written in a sandbox."""

    digest: str
    """The same for the same files, whatever their times."""
    data: list[Any] | None
    """None if it is too large to keep. Lists, numbers and plain text, from which keys can be filtered."""


class Program(ABC):
    """An agent's program, which runs beside the sandbox's commands."""

    @property
    def waited_s(self) -> float:
        """For how long it has been ready to run while the machine ran others."""
        return 0.0

    @abstractmethod
    async def run(self, command: Sequence[str], variables: Mapping[str, str]) -> CommandResult: ...

    @abstractmethod
    async def stop(self) -> None:
        """End all of its processes. `run` then returns."""


class Instance(ABC):
    """One sandbox. Calls come one at a time, apart from a `Program`'s. Nothing of it may outlive the worker."""

    @abstractmethod
    async def run(self, command: str, timeout: float, stdin: bytes) -> CommandResult:
        """Run a shell command in the working folder. What it leaves in the background goes on."""

    @abstractmethod
    async def stop(self) -> None:
        """Return once no process is left. The files stay."""

    @abstractmethod
    async def changes(self) -> Edits:
        """How the working folder differs from the start, by path. Called after `stop`."""

    @abstractmethod
    async def copy(self) -> "Instance":
        """For a grader: another with the same files, and with `hidden`. Called after `stop`."""

    @abstractmethod
    async def close(self) -> None: ...

    async def save(self) -> Saved | None:
        """Called after `stop`. Without it, an episode that has ended cannot be graded again."""
        return None

    async def digest(self) -> str | None:
        """Of all that has been written, between two commands. None if a process runs, or it would take long."""
        return None

    async def program(self, mounts: Sequence[str]) -> Program:
        """It also sees these paths of the host, read-only."""
        raise SandboxError("This kind of sandbox cannot run an agent's program.")

    async def listen(self, port: int) -> socket.socket | None:
        """A socket that accepts the sandbox's connections to this port of 127.0.0.1. None if they reach the host."""
        return None


class Backend(ABC):
    @abstractmethod
    async def check(self) -> None:
        """Raise SandboxError, with the reason, unless this machine can have such sandboxes."""

    @abstractmethod
    async def start(self, sandbox: "Sandbox", saved: list[Any] | None = None) -> Instance:
        """A new one, as the settings describe it, or as an instance was when it gave this `Saved.data`."""

    def shows(self, sandbox: "Sandbox", path: Path) -> bool:
        """Whether commands could read this real path of the host. A run is refused if its folder is one."""
        return False

    def tidy(self) -> None:  # noqa: B027
        """A worker is ending: remove what was kept for further sandboxes."""

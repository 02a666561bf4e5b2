"""`Sandbox`: what a suite says about its trials' sandboxes."""

import math
import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from rollmill_envs.disk.files import content_of, reading
from rollmill_envs.disk.fixture import beside_caller
from rollmill_envs.disk.folder import Folder
from rollmill_envs.disk.tree import Tree, version_of
from rollmill_envs.errors import InputError

if TYPE_CHECKING:
    from rollmill_envs.sandbox.backend import Backend

HIDDEN = "/hidden"
VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_TAKEN = re.compile(r"/(bin|dev|etc|hidden|lib\w*|proc|sbin|sys|\.rollmill)(/.*)?|/(tmp|usr|home)?")

PathLike = str | os.PathLike[str]


class Sandbox:
    """Gives each trial a shell of its own, as `db.sandbox`. Paths are relative to the suite's file.

    Args:
        files: The folder in whose copy commands start. Like `hidden`, it may be a `Folder`, to exclude paths.
        root: An unpacked image or its tar file. Without one, commands see the host's programs, read-only.
        network: True shares the host's network, its loopback too.
        hidden: A folder that only graders' commands see, read-only, as /hidden.
        workdir: Where commands start, and where changes are compared. Without `files`, it may be a folder of `root`.
        env: Variables for commands. They get none of the host's.
        timeout: Seconds for a command that is given no limit of its own.
        memory_mb: For all processes together.
        disk_mb: For all that is written, which is held in memory.
        processes: Threads count too.
        output_kb: What is kept of a command's stdout, and of its stderr.
        backend: Another kind of sandbox than bubblewrap.
    """

    def __init__(
        self,
        files: PathLike | Folder | None = None,
        root: PathLike | None = None,
        network: bool = False,
        *,
        hidden: PathLike | Folder | None = None,
        workdir: str = "/sandbox",
        env: Mapping[str, str] | None = None,
        timeout: float = 60,
        memory_mb: int = 2048,
        disk_mb: int = 512,
        processes: int = 256,
        output_kb: int = 1024,
        backend: "Backend | None" = None,
    ) -> None:
        self.files = files if files is None or isinstance(files, Folder) else Folder(beside_caller(files))
        self.hidden = hidden if hidden is None or isinstance(hidden, Folder) else Folder(beside_caller(hidden))
        self.root = None if root is None else beside_caller(root)
        self.suite_folder = beside_caller(".")
        self.network, self.env, self.timeout = network, dict(env or {}), timeout
        self.workdir = os.path.normpath(workdir)
        self.memory_mb, self.disk_mb, self.processes, self.output_kb = memory_mb, disk_mb, processes, output_kb
        self._backend = backend
        self._validate()

    def _validate(self) -> None:
        if not isinstance(self.network, bool):
            raise InputError(f"Sandbox: network must be True or False, not {self.network!r}.")
        check_timeout(self.timeout)
        for name, least in {"memory_mb": 16, "disk_mb": 1, "processes": 4, "output_kb": 1}.items():
            if type(value := getattr(self, name)) is not int or value < least:
                raise InputError(f"Sandbox: {name} must be a whole number of at least {least}, not {value!r}.")
        for name, value in self.env.items():
            if not (isinstance(name, str) and VARIABLE.fullmatch(name) and isinstance(value, str)) or "\0" in value:
                raise InputError(
                    f"Sandbox: env takes variables' names and texts, which {name!r} and its value are not."
                )
        of_the_host = not self.root and PurePosixPath(self.workdir).is_relative_to("/usr")
        if not re.match("/[^/]", self.workdir) or _TAKEN.fullmatch(self.workdir) or of_the_host:
            raise InputError(f"Sandbox: workdir must be a folder of its own, such as /app, not {self.workdir!r}.")
        if self.root and not self.root.exists():
            raise InputError(
                f"Sandbox: there is no {self.root}. `root` is an unpacked image or its tar file, as from "
                "`docker export`. No image is pulled by name."
            )
        if self.hidden and self.copies(self.hidden.path):
            raise InputError("Sandbox: hidden lies in `files` or `root`, so the agent would see it. Move it out.")

    def copies(self, path: Path) -> bool:
        """Whether this path of the host lies in `files` or `root`."""
        given = [self.files.path if self.files else None, self.root]
        return any(place and path.resolve().is_relative_to(place.resolve()) for place in given)

    @property
    def backend(self) -> "Backend":
        from rollmill_envs.sandbox.bubblewrap.backend import BUBBLEWRAP

        return self._backend or BUBBLEWRAP

    @property
    def folders(self) -> list[Folder]:
        return [folder for folder in (self.files, self.hidden) if folder]

    @property
    def root_digest(self) -> str | None:
        return _digest(self.root, version_of(self.root.stat())) if self.root else None

    @property
    def identity(self) -> list[Any]:
        """All about it that an agent can notice."""
        limits = [self.timeout, self.memory_mb, self.disk_mb, self.processes, self.output_kb]
        files = self.files and self.files.original.digest
        return [files, self.root_digest, self.network, self.workdir, self.env, limits]


def check_timeout(seconds: object) -> None:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise InputError(f"A sandbox's timeout must be a number of seconds above 0, not {seconds!r}.")


@cache
def _digest(root: Path, version: object) -> str:
    try:
        if root.is_dir():
            return Tree(root).digest
        with reading(str(root.resolve()), status := root.stat(), own=False) as file:
            return content_of(file, status.st_size, as_text=False).compared
    except OSError as error:
        raise InputError(f"Sandbox: the root {root} cannot be read: {error}") from error

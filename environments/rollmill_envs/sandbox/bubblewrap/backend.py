"""A sandbox made of a `Space` for its files and of `Shell`s for its processes."""

import asyncio
import math
import os
import shlex
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from rollmill_envs.disk.threads import to_the_end
from rollmill_envs.sandbox.backend import Backend, CommandResult, Instance, Program, SandboxError, Saved
from rollmill_envs.sandbox.bubblewrap import upper
from rollmill_envs.sandbox.bubblewrap.group import group
from rollmill_envs.sandbox.bubblewrap.helpers import program
from rollmill_envs.sandbox.bubblewrap.layers import Layers, remove_unused
from rollmill_envs.sandbox.bubblewrap.shell import Shell
from rollmill_envs.sandbox.bubblewrap.space import Space
from rollmill_envs.sandbox.bubblewrap.view import covered, is_of_the_system, own_folders
from rollmill_envs.sandbox.settings import VARIABLE, Sandbox
from rollmill_envs.state.edits import Edits

T = TypeVar("T")
Fill = Callable[[Path], None]

_STARTING_AT_ONCE = 8
_FEW_FILES = 2000
_NEEDS = (
    "It needs Linux 6.6, bubblewrap 0.8 and the right to make user namespaces, which a container has only with "
    "seccomp, AppArmor and its masked /proc paths unconfined: see docs/sandbox.md."
)

_starting: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()


def _turn_to_start() -> asyncio.Semaphore:
    return _starting.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_STARTING_AT_ONCE))


async def _in_thread(work: Callable[[], T], undo: Callable[[T], None] = lambda _: None) -> T:
    """A cancellation waits for it, since it reaches its files through a descriptor that would then be closed."""
    done = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        return await to_the_end(done)
    except asyncio.CancelledError:
        if not done.exception():
            undo(done.result())
        raise


class Bubblewrap(Backend):
    async def check(self) -> None:
        if sys.platform != "linux":
            raise SandboxError("Sandboxes need Linux.")
        program("bwrap")
        try:
            instance = await self.start(Sandbox())
            try:
                await instance.shell()
                os.setxattr(instance.space.upper, "user.probe", b"")  # which the overlay needs, to replace a folder
            finally:
                await instance.close()
        except (SandboxError, OSError) as error:
            raise SandboxError(f"{str(error).rstrip('.')}. {_NEEDS}") from error
        finally:
            self.tidy()

    async def start(self, sandbox: Sandbox, saved: list[Any] | None = None) -> "_Instance":
        return await _start(sandbox, partial(upper.restore, saved) if saved else None, grading=False)

    def tidy(self) -> None:
        remove_unused()
        group.close_if_empty()

    def shows(self, sandbox: Sandbox, path: Path) -> bool:
        return not sandbox.root and is_of_the_system(path) and not any(map(path.is_relative_to, covered(sandbox)))


BUBBLEWRAP = Bubblewrap()


async def _start(sandbox: Sandbox, fill: Fill | None, *, grading: bool) -> "_Instance":
    filling = (lambda folder: _in_thread(partial(fill, folder))) if fill else None
    async with _turn_to_start():
        space = Space(await _in_thread(partial(Layers, sandbox), Layers.release))
        try:
            # A grader has room to work, however full the agent left the disk.
            await space.open((sandbox.disk_mb << 20) * (1 + grading), sandbox.network, filling)
        except BaseException:
            space.close()
            raise
    return _Instance(sandbox, space, grading=grading, is_used=fill is not None)


class _Instance(Instance):
    def __init__(self, sandbox: Sandbox, space: Space, *, grading: bool, is_used: bool) -> None:
        self._sandbox, self.space, self._grading, self._is_used = sandbox, space, grading, is_used
        self._shell: Shell | None = None
        self._programs: list[Shell] = []

    async def shell(self) -> Shell:
        if self._shell and self._shell.is_killed:
            await self._shell.stop()
            self._shell = None
        self._shell = self._shell or await self._new_shell({})
        return self._shell

    async def _new_shell(self, mounts: Mapping[str, str]) -> Shell:
        async with _turn_to_start():
            return await Shell.start(self._sandbox, self.space, grading=self._grading, mounts=mounts)

    async def run(self, command: str, timeout: float, stdin: bytes) -> CommandResult:
        try:
            shell = await self.shell()
        except SandboxError:
            if not self._is_used:
                raise
            await self._start_a_fresh_one()
            try:
                shell = await self.shell()
            except SandboxError as error:  # Then it is what commands did to the files, such as removing /bin/sh.
                return CommandResult("", str(error), 127)
        self._is_used = True
        script = f'[ -x /bin/bash ] && s=bash || s=sh; exec "/bin/$s" -c {shlex.quote(command)} "$s"'
        result = await shell.run(script, {}, timeout, stdin)
        if shell.is_killed:
            await shell.stop()
        return result

    async def _start_a_fresh_one(self) -> None:
        fresh = await _start(self._sandbox, None, grading=self._grading)
        try:
            await fresh.shell()
        finally:
            await fresh.close()

    @property
    def _shells(self) -> list[Shell]:
        return [*self._programs, *filter(None, [self._shell])]

    async def stop(self) -> None:
        await asyncio.gather(*(shell.stop() for shell in self._shells))

    async def changes(self) -> Edits:
        return await _in_thread(
            partial(upper.changes, self.space.upper, self._sandbox.workdir, self.space.layers.start)
        )

    async def copy(self) -> Instance:
        return await _start(self._sandbox, partial(upper.copy, self.space.upper), grading=True)

    async def save(self) -> Saved:
        return await _in_thread(partial(upper.save, self.space.upper, is_stopped=True))

    async def digest(self) -> str | None:
        size, files = self.space.measure()
        if size <= upper.MOST_SAVED and files <= _FEW_FILES and all(shell.is_idle for shell in self._shells):
            with suppress(OSError):  # A command has shut us out of something.
                return (await _in_thread(partial(upper.save, self.space.upper, is_stopped=False))).digest
        return None

    async def program(self, mounts: Sequence[str]) -> Program:
        workdir = Path(self._sandbox.workdir)
        for path in map(Path, mounts):
            if path.is_relative_to(workdir) or workdir.is_relative_to(path):
                raise SandboxError(
                    f"The agent needs {path}, where the sandbox has its files. Give it another `workdir`."
                )
            if path.resolve() in own_folders(self._sandbox):
                raise SandboxError(f"agent.mounts has {path}, which holds the suite's answers. Name what is in it.")
        needed = [path for path in mounts if not BUBBLEWRAP.shows(self._sandbox, Path(path))]
        self._programs.append(shell := await self._new_shell(await self.space.mount(needed)))
        self._is_used = True
        return _Program(shell)

    async def listen(self, port: int) -> socket.socket | None:
        return await self.space.listen(port)

    async def close(self) -> None:
        try:
            await self.stop()
        finally:
            self.space.close()


class _Program(Program):
    """It has a shell of its own, so commands neither see it nor can stop it."""

    def __init__(self, shell: Shell) -> None:
        self._shell = shell

    @property
    def waited_s(self) -> float:
        return self._shell.clock.waited_s if self._shell.clock else 0.0

    async def run(self, command: Sequence[str], variables: Mapping[str, str]) -> CommandResult:
        for name, value in [*variables.items(), *(("command", word) for word in command)]:
            if not VARIABLE.fullmatch(name) or "\0" in value:
                raise SandboxError(f"A shell cannot pass on the agent's {name!r}.")
        return await self._shell.run(f"exec {shlex.join(command)}", variables, math.inf, b"")

    async def stop(self) -> None:
        await self._shell.stop()

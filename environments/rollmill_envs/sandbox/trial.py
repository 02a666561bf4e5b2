"""`db.sandbox`: one trial's sandbox, which starts on first use, and the copies of it that graders get."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cache, partial
from typing import Any
from weakref import WeakSet

from rollmill_envs.digest import digest
from rollmill_envs.errors import InputError, ToolError
from rollmill_envs.sandbox.backend import Backend, CommandResult, Instance, SandboxError, Saved
from rollmill_envs.sandbox.settings import Sandbox, check_timeout
from rollmill_envs.state.edits import Edits, Place

TABLE = "sandbox"
"""What a grade lists its changed files under."""
_UNTOUCHED = Saved("", [])

_used: set[Backend] = set()
_started: WeakSet[Sandbox] = WeakSet()


class TrialSandbox:
    def __init__(self, settings: Sandbox, start: Callable[[], Awaitable[Instance]] | None = None) -> None:
        self.settings = settings
        _used.add(settings.backend)
        self.statuses: list[int] = []
        """Of the commands that the record does not have yet."""
        self._start = start or partial(settings.backend.start, settings)
        self._instance: Instance | None = None
        self._loop, self._turn = asyncio.get_running_loop(), asyncio.Lock()
        self._ended = self._closed = False
        self._others: list[TrialSandbox] = []

    async def run(self, command: str, timeout: float | None = None, *, stdin: str | bytes = b"") -> CommandResult:
        """Run a shell command, after any that is under way. One that fails or is stopped raises nothing."""
        if not isinstance(command, str):
            raise SandboxError(f"db.sandbox.run takes one string, as you would type it in a shell, not {command!r}.")
        if asyncio.get_running_loop() is not self._loop:
            raise SandboxError("Make the function that uses db.sandbox an `async def`, and await the command there.")
        if "\0" in command:
            raise ToolError("Error: a command cannot hold a NUL character.")
        check_timeout(timeout := self.settings.timeout if timeout is None else timeout)
        data = stdin.encode(errors="replace") if isinstance(stdin, str) else stdin
        async with self.using() as instance:
            if self._ended:
                raise SandboxError("The sandbox was used after its episode had ended.")
            result = await instance.run(command, timeout, data)
        self.statuses.append(result.returncode)
        return result

    @asynccontextmanager
    async def using(self) -> AsyncIterator[Instance]:
        async with self._turn:
            if self._closed:
                raise SandboxError("The sandbox was used after its trial had ended.")
            try:
                self._instance = self._instance or await self._start()
                yield self._instance
            except OSError as error:  # Otherwise the model would be told, as if its tool had refused.
                raise SandboxError(f"The sandbox failed: {error}") from error

    async def end(self) -> None:
        """Stop every process, for good."""
        self._ended = True
        if self._instance or self._turn.locked():
            async with self.using() as instance:
                await instance.stop()

    async def finish(self) -> dict[Place, Edits]:
        """Its changes, once the episode has ended and before any grader runs."""
        await self.end()
        if not self._instance:
            return {}
        async with self.using() as instance:
            return {(TABLE,): await instance.changes()}

    async def save(self) -> Saved | None:
        """Call it after `end`."""
        if not self._instance:
            return _UNTOUCHED
        async with self.using() as instance:
            return await instance.save()

    async def digest(self) -> str | None:
        async with self.using() as instance:
            return await instance.digest()

    @property
    def origin(self) -> str:
        """A digest of the files that it started from."""
        files = self.settings.files
        return digest([files and files.original.digest, self.settings.root_digest, self.settings.workdir])

    async def restore(self, data: list[Any]) -> None:
        """Become what `save` gave."""
        async with self._turn:
            old, self._instance = self._instance, None
            self._start = partial(self.settings.backend.start, self.settings, data or None)
            if old:
                await old.close()
        if data:
            async with self.using():
                pass

    def for_grader(self) -> "TrialSandbox":
        """It has the final files, and no other grader sees what it writes."""
        return self._keep(TrialSandbox(self.settings, self._copy))

    def untouched(self) -> "TrialSandbox":
        return self._keep(TrialSandbox(self.settings))

    def _keep(self, other: "TrialSandbox") -> "TrialSandbox":
        self._others.append(other)
        return other

    async def _copy(self) -> Instance:
        async with self.using() as instance:
            return await instance.copy()

    async def close(self) -> None:
        self._closed = True
        try:
            await asyncio.gather(*(other.close() for other in self._others))
        finally:
            if self._instance:  # First, since that ends a command that some task of a tool's is still waiting for.
                await self._instance.stop()
            async with self._turn:
                instance, self._instance = self._instance, None
                if instance:
                    await instance.close()


def tidy_sandboxes() -> None:
    for backend in _used.copy():
        backend.tidy()


async def check_start(settings: Sandbox) -> None:
    """Try a root once in each process, so that a faulty one costs no model call."""
    if settings.root and settings not in _started:
        probe = TrialSandbox(settings)
        try:
            if (result := await probe.run(":")).returncode:
                raise SandboxError(f"The shell of {settings.root} does not work: {result.stderr[:500]}")
        finally:
            await probe.close()
        _started.add(settings)


@cache
def check_machine(backend: Backend) -> None:
    """Refuse a machine that cannot have this kind of sandbox."""
    try:
        with ThreadPoolExecutor(1) as thread:  # This one may have a running loop.
            thread.submit(lambda: asyncio.run(backend.check())).result()
    except (SandboxError, OSError) as error:
        raise InputError(f"The suite needs a sandbox, which this machine cannot start. {error}") from error

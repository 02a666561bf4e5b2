"""A program's processes in its trial's sandbox, as the worker sees them."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rollmill_envs.sandbox.backend import CommandResult, Program
from rollmill_envs.sandbox.trial import TrialSandbox
from rollmill_workers.gateway.session import Session


class _Text(NamedTuple):
    text: str
    cut: bool = False
    """Never: the sandbox leaves out the middle, and says so there."""


class SandboxedProcesses:
    def __init__(
        self, program: Program, server: asyncio.Server | None, command: Sequence[str], variables: Mapping[str, str]
    ) -> None:
        self._program, self._server = program, server
        self.ended = asyncio.create_task(program.run(command, variables))

    @classmethod
    async def start(
        cls,
        sandbox: TrialSandbox,
        session: Session,
        command: Sequence[str],
        variables: Mapping[str, str],
        mounts: Sequence[str],
    ) -> "SandboxedProcesses":
        async with sandbox.using() as instance:
            program = await instance.program(mounts)
            listener = await instance.listen(session.gateway.port)
            return cls(program, await session.gateway.serve_also(listener) if listener else None, command, variables)

    @property
    def result(self) -> CommandResult:
        """Raises if the sandbox itself failed."""
        return self.ended.result()

    @property
    def stdout(self) -> _Text:
        return _Text(self.result.stdout)

    @property
    def stderr(self) -> _Text:
        return _Text(self.result.stderr)

    def waited_for_a_core_s(self) -> float:
        return self._program.waited_s

    async def stop(self) -> None:
        if self._server:
            self._server.close()
        await self._program.stop()
        await asyncio.wait([self.ended])

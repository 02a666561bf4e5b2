"""What one play of a task holds outside memory: copies of databases and folders, and whatever is attached to `db`."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from rollmill_envs.blocking.calls import escaped
from rollmill_envs.disk.fixture import Limit
from rollmill_envs.disk.room import copying
from rollmill_envs.disk.snapshot import DiskSnapshot
from rollmill_envs.disk.threads import discard, on_disk, to_the_end
from rollmill_envs.errors import BlockTimeout, InfrastructureError, ToolError
from rollmill_envs.images import with_texts
from rollmill_envs.protocol import Observation, TrialContext
from rollmill_envs.running.failures import leaves
from rollmill_envs.task import Task

Attachment = Callable[[Task, TrialContext], AbstractAsyncContextManager[Any]]
"""It is entered before the first tool call, and left after grading. A task's solution enters one of its own."""

_open: dict["Workspace", asyncio.Task[Any] | None] = {}


def yet_to_close(trials: Iterable[asyncio.Task[Any]]) -> set[asyncio.Task[Any]]:
    """Those whose teardown has not ended. A worker should wait for them before it ends."""
    return {task for task in trials if not task.done()} & {task for task in _open.copy().values() if task}


class Workspace:
    """Attachments are entered and left by a task of their own, so that cancelling the trial cuts no teardown short."""

    __slots__ = ("_closing", "_holder", "_in_use", "_opened", "_trial", "db")

    def __init__(self, db: DiskSnapshot, trial: TrialContext) -> None:
        self.db, self._trial = db, trial
        db.serves_tools = True
        self._in_use = False
        """A call was given up on, and may still be running on its thread."""
        self._holder: asyncio.Task[None] | None = None
        self._opened, self._closing = asyncio.Event(), asyncio.Event()

    async def open(self, task: Task, attachments: Mapping[str, Attachment]) -> None:
        _open[self] = asyncio.current_task()
        if attachments:
            self._holder = asyncio.create_task(self._hold(task, attachments))
            self._holder.add_done_callback(lambda _: self._opened.set())
            await self._opened.wait()
            if self._holder.done():
                holder, self._holder = self._holder, None
                holder.result()

    async def _hold(self, task: Task, attachments: Mapping[str, Attachment]) -> None:
        try:
            async with AsyncExitStack() as stack:
                for name, attach in attachments.items():
                    self.db.attached[name] = await stack.enter_async_context(attach(task, self._trial))
                self._opened.set()
                # Thrown into their code, it would skip a teardown that is not in a `finally`.
                with suppress(asyncio.CancelledError):
                    await self._closing.wait()
        except SystemExit as error:
            raise escaped("The suite's resources", error) from error

    async def call(
        self, name: str, arguments: dict[str, Any], call: Callable[[], Awaitable[Observation]]
    ) -> Observation:
        async with copying(name, [self.db], self._trial.activity, has_copies=self.db.is_on_disk):
            try:
                seen = await call()
            except (asyncio.CancelledError, BlockTimeout):
                self._in_use = True
                raise
        try:
            self.db.commit(list(leaves(arguments)))
        except ToolError as error:
            return Observation(str(error), error=True)
        return replace(seen, text=with_texts(seen.text, self.db.without_own_paths)) if seen.text else seen

    async def finish(self, limit: Limit) -> None:
        """Fill in `db.captured`."""
        if sandbox := self.db.attached.get("sandbox"):
            self.db.captured |= await sandbox.finish()
        if self.db.is_on_disk:
            await on_disk(partial(self.db.capture, limit), self._trial.activity)

    async def close(self) -> None:
        try:
            await to_the_end(asyncio.create_task(self._close()))
        finally:
            _open.pop(self, None)

    async def _close(self) -> None:
        try:
            if holder := self._holder:
                self._closing.set()
                if not self._opened.is_set():
                    holder.cancel()
                if not (await asyncio.wait([holder], timeout=self._trial.block_timeout))[0]:
                    holder.cancel()
                    limit = f"{self._trial.block_timeout:g} s (run.block_timeout)"
                    raise InfrastructureError(f"Closing db.{' and db.'.join(self.db.attached)} took over {limit}.")
                if not holder.cancelled():
                    holder.result()
        finally:
            self.db.attached.clear()
            await discard([self.db], self._trial.activity, in_use=self._in_use)

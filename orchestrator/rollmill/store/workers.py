"""The workers as the store knows them: each can run a function, and some reach the run directory."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from rollmill.store.folder import STAGING, Folder, LocalFolder, open_folder
from rollmill.store.lock import Lock, lock_for

Call = Callable[..., Awaitable[Any]]
"""Runs a function with its arguments on a worker."""
_PROBE_S = 30.0


@dataclass
class _Worker:
    call: Call
    jobs: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """One job at a time, for the sake of its memory."""
    probe: asyncio.Task[None] | None = None
    """Made when first needed, which in a small run is never."""
    reaches: bool | None = None


class Workers:
    def __init__(self, folder: Folder, lock: Lock) -> None:
        self._folder, self._lock = folder, lock
        self._workers: dict[Call, _Worker] = {}

    def add(self, call: Call) -> None:
        self._workers[call] = _Worker(call)

    def remove(self, call: Call) -> None:
        self._workers.pop(call, None)

    @asynccontextmanager
    async def one(self) -> AsyncIterator[tuple[Call, bool]]:
        """The one with the fewest jobs, and whether it reaches the directory. Raises LookupError if there is none."""
        if not self._workers:
            raise LookupError
        worker = min(self._workers.values(), key=lambda worker: (worker.jobs, worker.reaches is False))
        worker.jobs += 1
        try:
            async with worker.turn:
                await asyncio.shield(self._probe(worker))
                yield worker.call, bool(worker.reaches)
        finally:
            worker.jobs -= 1

    def staging(self, call: Call) -> str | None:
        """Where the worker may write rows, once it is known to reach a directory in which files move for free."""
        if isinstance(self._folder, LocalFolder) and (worker := self._workers.get(call)):
            self._probe(worker)
            if worker.reaches:
                return f"{self._folder.address}/{STAGING}"
        return None

    def _probe(self, worker: _Worker) -> asyncio.Task[None]:
        worker.probe = worker.probe or asyncio.create_task(self._observe(worker))
        return worker.probe

    async def _observe(self, worker: _Worker) -> None:
        """Each must read what the other wrote: a worker may see a copy of the run, or be another user."""
        folder, token, name = self._folder, self._lock.token, f"{STAGING}/{uuid.uuid4().hex}"
        try:
            await asyncio.wait_for(worker.call(_answer, folder.address, token, name), _PROBE_S)
            worker.reaches = await asyncio.to_thread(folder.read, name) == token.encode()
        except Exception:  # no such folder there, no credentials, or no worker any more
            worker.reaches = False


def _answer(address: str, token: str, name: str) -> None:
    """On a worker."""
    if lock_for(folder := open_folder(address)).has_token(token):
        folder.append(name, token.encode())

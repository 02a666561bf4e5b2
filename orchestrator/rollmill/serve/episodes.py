"""Trials whose model is a client. They run on a worker in this process, as a sweep's do, so a suite's rules hold."""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import count

from rollmill.cluster.link import LocalFleet
from rollmill.feed.engine.planning import with_local_agent
from rollmill.feed.engine.tasks import Cycle, Tasks
from rollmill.runtime.coordinator import Coordinator
from rollmill.runtime.schedule import lease_for, take_first
from rollmill.runtime.tally import Tally
from rollmill.store.no_recorder import NoRecorder
from rollmill.sweep.plan import Plan, trial_seed
from rollmill.sweep.spec import Sweep
from rollmill_envs.errors import InfrastructureError
from rollmill_envs.protocol import Prompt
from rollmill_workers.messages import Lease
from rollmill_workers.models.apis.reply import name_calls
from rollmill_workers.models.chat import Chat, MessageChat
from rollmill_workers.models.turn import Caller, Turn
from rollmill_workers.rows import ErrorRow, Row


class RemoteTrial:
    def __init__(self, suite: str, lease: Lease) -> None:
        self.suite, self.lease = suite, lease
        self.events: asyncio.Queue[MessageChat | Row | ErrorRow] = asyncio.Queue()
        self.turns: asyncio.Queue[Turn] = asyncio.Queue()
        self._steps = 0

    async def advance(self, turn: Turn | None = None) -> MessageChat | Row | ErrorRow:
        """Take a turn. Return the conversation once the client is to speak again, or else the result."""
        if turn:
            name_calls(turn.calls, self._steps)
            self._steps += 1
            self.turns.put_nowait(turn)
        return await self.events.get()


class Episodes:
    """The coordinator's source of trials, and the model of their agents."""

    open_ended = True

    def __init__(self, sweep: Sweep, plan: Plan) -> None:
        self.plan, self.tasks, self._cycle = plan, Tasks(plan), Cycle(plan)
        self._live: dict[int, RemoteTrial] = {}
        self._queue: deque[Lease] = deque()
        self._numbers, self._positions = count(), count()
        job = replace(with_local_agent(sweep, plan.job, self), journaled=False, images_in_rows=True)
        tally = Tally(plan, {})
        self._coordinator = Coordinator(job, self, {}, NoRecorder(), tally, LocalFleet(), gather_s=0)

    @property
    def remaining(self) -> int:
        return len(self._queue)

    def take(self, admit: Callable[[int], bool]) -> Lease | None:
        return take_first(self._queue, admit)

    def ended(self, lease: Lease, result: Row | ErrorRow) -> bool:
        if trial := self._live.get(lease.repeat):
            trial.events.put_nowait(result)
        return False

    def chat(self, prompt: Prompt) -> Chat:
        return MessageChat(prompt)

    async def reply(self, chat: Chat, caller: Caller) -> Turn:
        assert isinstance(chat, MessageChat)
        if (trial := self._live.get(caller.repeat)) is None:
            raise InfrastructureError("The client has left.")
        trial.events.put_nowait(chat)
        return await trial.turns.get()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._running = asyncio.create_task(self._coordinator.run())
        self._running.add_done_callback(self._stopped)
        try:
            yield
        finally:
            self._coordinator.stop(None)
            await self._running

    @asynccontextmanager
    async def open(self, task: str | None, seed: int | None) -> AsyncIterator[RemoteTrial]:
        """Without a task, the seed chooses one; without either, tasks come in the sweep's seeded order."""
        if task is None:
            cell, task_id = self._cycle.at(next(self._positions) if seed is None else seed)
        else:
            cell, task_id = self.tasks.find(task)
        if len(self._live) >= self.plan.job.run.concurrency:
            raise InfrastructureError(f"{len(self._live):,} episodes are open, which is all of run.concurrency.")
        if self._running.done():
            raise InfrastructureError(str(self._coordinator.stop_reason))
        lease, suite = lease_for(self.plan, cell, task_id, next(self._numbers)), self.plan.job.cells[cell].suite
        lease.seed = trial_seed(self.plan.seed, suite, task_id, secrets.randbits(62) if seed is None else seed)
        trial = self._live[lease.repeat] = RemoteTrial(suite, lease)
        self._queue.append(lease)
        self._coordinator.poke()
        try:
            yield trial
        finally:
            del self._live[lease.repeat]
            if lease in self._queue:
                self._queue.remove(lease)
            elif self._coordinator.cancel(lease.trial_id):
                self._coordinator.poke()

    def _stopped(self, _: object) -> None:
        for trial in self._live.values():
            cell = self.plan.job.cells[trial.lease.cell]
            trial.events.put_nowait(trial.lease.failed(cell, "cancelled", str(self._coordinator.stop_reason)))

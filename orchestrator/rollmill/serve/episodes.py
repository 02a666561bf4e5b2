"""Trials whose agent is a client. They run in the same agent loop as a sweep's, so a suite's rules hold for both."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import count

from rollmill.feed.engine.planning import with_local_agent
from rollmill.feed.engine.tasks import Tasks
from rollmill.feed.transcript import Transcript
from rollmill.quota.service import QuotaService
from rollmill.sweep.plan import Plan, trial_id, trial_seed
from rollmill.sweep.spec import Sweep
from rollmill_envs.errors import InfrastructureError
from rollmill_envs.protocol import Prompt
from rollmill_workers.crash_markers import CrashMarkers
from rollmill_workers.host.worker import POLL_S
from rollmill_workers.messages import Lease
from rollmill_workers.models.apis.reply import name_calls
from rollmill_workers.models.chat import Chat
from rollmill_workers.models.turn import Caller, Turn
from rollmill_workers.pool import ModelPool
from rollmill_workers.quota.client import QuotaClient
from rollmill_workers.rows import ErrorRow, Row
from rollmill_workers.stalls import StallWatch
from rollmill_workers.trial.actor import TrialActor
from rollmill_workers.trial.stage import House, Stage


class RemoteEpisode:
    def __init__(self, stage: Stage, lease: Lease) -> None:
        self.suite, self.lease = stage.cell.suite, lease
        self.steps = 0
        self.actor = TrialActor(stage, lease)
        self._events: asyncio.Queue[Transcript | Row | ErrorRow] = asyncio.Queue()
        self._turns: asyncio.Queue[Turn] = asyncio.Queue()
        self.actor.task = asyncio.create_task(self._run())

    async def advance(self, turn: Turn | None = None) -> Transcript | Row | ErrorRow:
        """Take a turn. Return the conversation once the agent is to speak again, or else the result."""
        if turn:
            name_calls(turn.calls, self.steps)
            self.steps += 1
            self._turns.put_nowait(turn)
        return await self._events.get()

    async def ask(self, transcript: Transcript) -> Turn:
        self._events.put_nowait(transcript)
        return await self._turns.get()

    async def close(self) -> None:
        self.actor.task.cancel()
        await asyncio.wait([self.actor.task])

    async def _run(self) -> None:
        self._events.put_nowait(await self.actor.run())


class Episodes:
    """Also the voice of all of their agents."""

    def __init__(self, sweep: Sweep, plan: Plan) -> None:
        self.plan, self.tasks = plan, Tasks(plan)
        job = with_local_agent(sweep, plan.job, self)
        self._due = asyncio.Event()
        self._gate, self._quota = QuotaClient(job, self._due.set), QuotaService(job, 0.0, False)
        self._house = House(job, ModelPool(job, self._gate), CrashMarkers(None))
        self._stages = [Stage(self._house, cell) for cell in job.cells]
        self._live: dict[int, RemoteEpisode] = {}
        self._numbers, self._positions = count(), count()

    def chat(self, prompt: Prompt) -> Chat:
        return Transcript(prompt)

    async def reply(self, chat: Chat, caller: Caller) -> Turn:
        assert isinstance(chat, Transcript)
        return await self._live[caller.repeat].ask(chat)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        overseeing = asyncio.create_task(self._oversee())
        try:
            yield
        finally:
            overseeing.cancel()
            await asyncio.wait([overseeing])
            await self._house.models.close()
            await self._quota.close()

    @asynccontextmanager
    async def open(self, task: str | None, seed: int | None) -> AsyncIterator[RemoteEpisode]:
        """Without a task, the seed chooses one; without either, tasks come in the sweep's seeded order."""
        if task is None:
            cell, task_id = self.tasks.at(next(self._positions) if seed is None else seed)
        else:
            cell, task_id = self.tasks.find(task)
        if len(self._live) >= self.plan.job.run.concurrency:
            raise InfrastructureError(f"{len(self._live):,} episodes are open, which is all of run.concurrency.")
        if self._quota.out_of_money:
            raise InfrastructureError(str(self._quota.stop_reason))
        number, spec = next(self._numbers), self.plan.job.cells[cell]
        own_seed = trial_seed(self.plan.seed, spec.suite, task_id, secrets.randbits(62) if seed is None else seed)
        task_hash = self.plan.selections[cell].task_hash(task_id)
        lease = Lease(trial_id(spec.id, task_hash, own_seed, number), cell, task_id, task_hash, number, own_seed)
        episode = self._live[number] = RemoteEpisode(self._stages[cell], lease)
        try:
            yield episode
        finally:
            del self._live[number]
            await episode.close()
            self._house.admission.leave(lease.trial_id)

    async def _oversee(self) -> None:
        """The user's and the judge's calls keep to the sweep's limits and budget, and tools to its timeout."""
        stalls = StallWatch(self._house)
        while True:
            stalls.expire({episode.lease.trial_id: episode.actor for episode in self._live.values()})
            self._due.clear()
            self._gate.apply(await self._quota.exchange("serve", self._gate.report()))
            if self._quota.out_of_money:
                for episode in self._live.values():
                    episode.actor.interrupt("cancelled", str(self._quota.stop_reason))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), POLL_S)

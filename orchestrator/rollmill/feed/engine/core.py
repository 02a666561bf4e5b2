"""The feed at work: it joins the scheduler to the run directory and the workers. All of it runs on one event loop."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec
import structlog

from rollmill.feed.engine.records import Finished, Options, Position
from rollmill.feed.engine.scheduler import GroupScheduler
from rollmill.feed.engine.spool import Spool
from rollmill.feed.engine.tasks import Tasks
from rollmill.feed.errors import FeedError
from rollmill.runtime.check import Checking
from rollmill.runtime.launch import Session, open_session
from rollmill.store.folder import open_folder
from rollmill.sweep.plan import Plan
from rollmill_envs.errors import InputError
from rollmill_workers.messages import Policy
from rollmill_workers.policy.steering import Steering
from rollmill_workers.rows import Row

_SAVE_S = 0.25
_START_POLL_S = 0.01


class Engine:
    def __init__(self, session: Session, spool: Spool, options: Options, state: Position | None) -> None:
        self._session, self._spool = session, spool
        position, groups, strays = _recover(session, spool, state)
        self.scheduler = GroupScheduler(session.plan, options, position, self._on_change)
        self.scheduler.restore(groups)
        if position.version and not state:
            structlog.get_logger().warning(
                "going on from an earlier feed in this directory; if your weights differ, call set_policy first",
                version=position.version,
            )
        self._strays = strays
        self.policy = Policy(position.version)
        self.local_steering = Steering()
        """For a policy in this process."""
        self._news = asyncio.Event()
        self._stop = asyncio.Event()
        self._warned: set[str] = set()
        self._rollouts: set[asyncio.Task[Any]] = set()

    @asynccontextmanager
    async def running(self, address: str | None) -> AsyncIterator[None]:
        self._running = asyncio.create_task(self._session.run(self.scheduler, address, None, self._stop))
        self._running.add_done_callback(lambda _: self._news.set())
        saver = asyncio.create_task(self._keep_saving())
        saver.add_done_callback(lambda _: self._stop.set())  # Nothing more may run that cannot be stored.
        try:
            await self._session.recorder.add(self._strays, [], [])
            while self._session.coordinator is None:
                self._check_alive()
                await asyncio.wait([self._running], timeout=_START_POLL_S)
            await self.steer()
            yield
        finally:
            self._stop.set()
            await asyncio.wait([self._running, saver, *self._rollouts])
            self.scheduler.close()
            await self._save()
            saver.result()

    async def wait_for_group(self) -> None:
        """Return when `scheduler.lend` is worth another try. This changes nothing, so it is safe to cancel."""
        if not self.scheduler.can_answer:
            self._check_alive()
            self._news.clear()
            await self._news.wait()

    async def rollout(self, names: Sequence[str], size: int, context: Any) -> list[Finished]:
        request, task = self.scheduler.request(names, size, context), asyncio.current_task()
        assert task
        self._rollouts.add(task)
        try:
            while request.left:
                if request.failure:
                    raise FeedError(f"the rollout is incomplete: {request.failure}")
                self._check_alive()
                self._news.clear()
                await self._news.wait()
        finally:
            self._rollouts.remove(task)
            self.scheduler.end_request(request)
        return [group for group in request.groups if group]

    async def steer(self, **changes: Any) -> None:
        """Return once every worker follows the changed policy."""
        policy = self.policy = msgspec.structs.replace(self.policy, **changes)
        self.local_steering.follow(policy)
        self.scheduler.steer(policy.version, policy.paused)
        if self._session.coordinator:
            await self._session.coordinator.set_policy(policy)

    def _on_change(self) -> None:
        self._news.set()
        if self.scheduler.remaining and self._session.coordinator:
            self._session.coordinator.poke()

    def _check_alive(self) -> None:
        if self._running.done():
            reason = self._session.recorder.failure or self._running.result()
            raise FeedError(f"the feed stopped: {reason}")

    async def _keep_saving(self) -> None:
        while not self._stop.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop.wait(), _SAVE_S)
            await self._save()
            for problem in self.scheduler.stats().untrainable_turns.keys() - self._warned:
                self._warned.add(problem)
                structlog.get_logger().warning("some turns are masked out; feed.stats counts them", reason=problem)

    async def _save(self) -> None:
        recorder = self._session.recorder
        # One moment's picture. Rows become durable first, so that a crash can repeat a group but not lose it.
        position, undelivered, rows = self.scheduler.position(), self.scheduler.undelivered(), self.scheduler.drain()
        new = self._spool.encode_new(undelivered)
        await recorder.add(rows, [], [])
        await recorder.flush()
        if not recorder.failure:
            try:
                await asyncio.to_thread(self._spool.save, position, {group.id for group in undelivered}, new)
            except OSError as error:
                recorder.failure = f"cannot save the feed's position: {error}"


@asynccontextmanager
async def open_engine(plan: Plan, out: str, options: Options, state: Position | None) -> AsyncIterator[Engine]:
    if state and state.order_id != Tasks(plan).order_id:
        raise InputError("the saved state is that of a feed with another seed or other tasks. Leave out `state`.")
    async with open_session(plan, out, Checking(options.accept_changes)) as session:
        yield Engine(session, Spool(open_folder(out)), options, state)


def _recover(session: Session, spool: Spool, state: Position | None) -> tuple[Position, list[Finished], list[Row]]:
    """Where to go on, the groups to deliver first, and rows that a crash parted from the rest of their group."""
    import numpy as np

    saved, groups = spool.read()
    order_id = Tasks(session.plan).order_id
    if saved and saved.order_id != order_id:  # The sweep has gained tasks.
        saved = Position(order_id, saved.version, next_group_id=saved.next_group_id)
    saved = saved or Position(order_id)
    stored = np.concatenate([np.zeros(0, int), *session.stored_repeats])
    spooled = [row.repeat for group in groups for row in group.rows]
    recorded = set(np.intersect1d(stored, spooled).tolist())

    whole, strays = [], []
    for group in groups:
        missing = [row for row in group.rows if row.repeat not in recorded]
        if len(missing) == len(group.rows):
            whole.append(group)
        else:
            strays += [msgspec.structs.replace(row, dropped="unfinished") for row in missing]
    position = state or saved
    # Trial ids never come round again, even when the position goes back.
    used = max(
        position.next_group_id, saved.next_group_id, int(stored.max(initial=-1)) + 1, max(spooled, default=-1) + 1
    )
    return msgspec.structs.replace(position, next_group_id=used), whole, strays

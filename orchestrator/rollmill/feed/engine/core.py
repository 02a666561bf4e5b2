"""The feed at work: it joins the scheduler to the run directory and the workers. All of it runs on one event loop."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec
import structlog

from rollmill.feed.engine.evaluation import Evaluation, free_name, settle_killed
from rollmill.feed.engine.mix import Mix
from rollmill.feed.engine.order import fits
from rollmill.feed.engine.planning import replicas_of
from rollmill.feed.engine.records import Finished, Position
from rollmill.feed.engine.scheduler import Controls, GroupScheduler
from rollmill.feed.engine.spool import Spool
from rollmill.feed.engine.tasks import Cycle
from rollmill.feed.errors import FeedError
from rollmill.runtime.check import Checking
from rollmill.runtime.launch import Session, open_session
from rollmill.store.folder import open_folder
from rollmill.store.rewinds import Rewind, add_rewinds
from rollmill.sweep.plan import Plan
from rollmill_envs.errors import InputError
from rollmill_workers.messages import Policy
from rollmill_workers.policy.steering import Steering
from rollmill_workers.rows import Row

_SAVE_S = 0.25
_START_POLL_S = 0.01
_LONG_PAUSE_S = 60


class Engine:
    def __init__(self, session: Session, out: str, controls: Controls, state: Position | None) -> None:
        folder = open_folder(out)
        self._session, self._spool, self._folder = session, Spool(folder), folder
        settle_killed(folder, session.recorder.ledger)
        position, groups, strays = _recover(session, self._spool, controls.mix, state)
        self.scheduler = GroupScheduler(session.plan, controls, position, self._on_change)
        self._rewinds: list[Rewind] = []
        """Those that are not on disk yet."""
        if state and (saved := self._spool.position()) and state.version < saved.version:
            self._rewinds.append(Rewind(state.version, position.next_group_id))
        if (position.version or position.model or position.base_url) and not state:
            structlog.get_logger().warning(
                "going on from an earlier feed in this directory; if your weights differ, call set_policy first",
                version=position.version,
                **{name: value for name in ("model", "base_url") if (value := getattr(position, name))},
            )
        self._strays = strays
        replicas = replicas_of(session.plan, position.base_url) if position.base_url else ()
        self.policy = Policy(position.version, position.model, replicas)
        self.local_steering = Steering()
        """For a policy in this process."""
        self.pauses = 0
        self._news = asyncio.Event()
        self._stop = asyncio.Event()
        self._warned: set[str] = set()
        self._rollouts: set[asyncio.Task[Any]] = set()
        self._evaluations: set[Evaluation] = set()
        self._saving = asyncio.Lock()
        self.scheduler.restore(groups)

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
            for evaluation in self._evaluations:
                evaluation.stop("the feed was closed")
            await self._evaluations_ended()
            await asyncio.wait([self._running, saver, *self._rollouts])
            self.scheduler.close()
            await self._save()
            saver.result()

    async def wait_for_group(self) -> None:
        """Return when `scheduler.lend` is worth another try. This changes nothing, so it is safe to cancel."""
        if not self.scheduler.can_answer:
            await self._wait_for_news()

    async def rollout(self, names: Sequence[str], size: int, context: Any) -> list[Finished]:
        request, task = self.scheduler.request(names, size, context), asyncio.current_task()
        assert task
        self._rollouts.add(task)
        try:
            while request.left:
                if request.failure:
                    raise request.failure
                await self._wait_for_news()
        finally:
            self._rollouts.remove(task)
            self.scheduler.end_request(request)
        return [group for group in request.groups if group]

    @asynccontextmanager
    async def evaluation(self) -> AsyncIterator[Evaluation]:
        """Of the policy as it is now, or as it will be after a pause that is under way."""
        while self.policy.paused:
            await self._wait_for_news()
        self._check_alive()
        name = free_name(self._folder, self.policy.version, {other.name for other in self._evaluations})
        evaluation = Evaluation(self._session, self.policy, self.scheduler.mix, self._folder, name)
        self._evaluations.add(evaluation)
        try:
            yield evaluation
        finally:
            self._evaluations.remove(evaluation)
            self._news.set()

    async def pause(self) -> int:
        """Return the pause's number."""
        await self._evaluations_ended()
        number = self.pauses = self.pauses + (not self.policy.paused)
        await self.steer(paused=True)
        return number

    async def set_mix(self, weights: Mapping[str, float]) -> None:
        self.scheduler.set_mix(weights)
        await self._save()

    def position(self) -> Position:
        policy = self.policy
        return msgspec.structs.replace(self.scheduler.position(), model=policy.model, base_url=list(policy.replicas))

    async def steer(self, **changes: Any) -> None:
        """Return once every worker follows the changed policy, and a new name or URL is on disk."""
        policy = msgspec.structs.replace(self.policy, **changes)
        if policy.version < self.policy.version:
            self._rewinds.append(Rewind(policy.version, self.scheduler.position().next_group_id))
        if changes.keys() & {"model", "replicas"}:
            self.scheduler.forget_errors()
        self.policy = policy
        for evaluation in self._evaluations:
            evaluation.follow(policy)
        self.local_steering.follow(policy)
        self.scheduler.steer(policy.version, policy.paused)
        if self._session.coordinator:
            await self._session.coordinator.set_policy(policy)
        if changes.keys() & {"model", "replicas"}:
            await self._save()

    async def _evaluations_ended(self) -> None:
        while self._evaluations:
            self._news.clear()
            await self._news.wait()

    async def _wait_for_news(self) -> None:
        self._check_alive()
        self._news.clear()
        try:
            async with asyncio.timeout(_LONG_PAUSE_S if self.policy.paused else None):
                await self._news.wait()
        except TimeoutError:
            structlog.get_logger().warning("a caller waits for trials, and the feed is still paused: call resume")

    def _on_change(self) -> None:
        self._news.set()
        if self.scheduler.remaining and self._session.coordinator:
            self._session.coordinator.poke()

    @property
    def stopped(self) -> str | None:
        if not self._running.done():
            return None
        reason = str(self._session.recorder.failure or self._running.exception() or self._running.result())
        return f"the feed stopped: {reason.rstrip('.')}. To go on, mend that and start it again on the same directory."

    def _check_alive(self) -> None:
        if stopped := self.stopped:
            if not self._session.recorder.failure:
                self._running.result()  # an error of its own keeps its kind
            raise FeedError(stopped)

    async def _keep_saving(self) -> None:
        while not self._stop.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop.wait(), _SAVE_S)
            await self._save()
            for problem in self.scheduler.stats().untrainable_turns.keys() - self._warned:
                self._warned.add(problem)
                structlog.get_logger().warning("some turns are masked out; feed.stats counts them", reason=problem)

    async def _save(self) -> None:
        await asyncio.shield(self._save_in_turn())  # A cancelled caller must not let a second write overlap.

    async def _save_in_turn(self) -> None:
        async with self._saving:
            await self._write()

    async def _write(self) -> None:
        recorder = self._session.recorder
        # One moment's picture. Rows become durable first, so that a crash can repeat a group but not lose it.
        position, undelivered, rows = self.position(), self.scheduler.undelivered(), self.scheduler.drain()
        new = self._spool.encode_new(undelivered)
        rewinds, self._rewinds = self._rewinds, []
        await recorder.add(rows, [], [])
        await recorder.flush()
        if not recorder.failure:
            try:
                if rewinds:
                    await asyncio.to_thread(add_rewinds, self._folder, rewinds)
                await asyncio.to_thread(self._spool.save, position, {group.id for group in undelivered}, new)
            except OSError as error:
                recorder.failure = f"cannot save the feed's position: {error}"


@asynccontextmanager
async def open_engine(plan: Plan, out: str, controls: Controls, state: Position | None) -> AsyncIterator[Engine]:
    if state and not fits(state, plan, controls.mix):
        raise InputError("the saved state is that of a feed with another seed or other tasks. Leave out `state`.")
    async with open_session(plan, out, Checking(controls.options.accept_changes)) as session:
        yield Engine(session, out, controls, state)


def _recover(
    session: Session, spool: Spool, mix: Mix, state: Position | None
) -> tuple[Position, list[Finished], list[Row]]:
    """Where to go on, the groups to deliver first, and rows that a crash parted from the rest of their group."""
    import numpy as np

    saved, groups = spool.read()
    order_id = Cycle(session.plan).id
    if saved and not fits(saved, session.plan, mix):  # The sweep has other tasks, so their order begins again.
        kept = {name: getattr(saved, name) for name in ("version", "next_group_id", "model", "base_url", "mix")}
        saved = Position(order_id, **kept)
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

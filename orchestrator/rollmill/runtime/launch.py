"""From a plan to a finished or resumable run directory."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import msgspec
import structlog

from rollmill.cluster.connect import open_fleet
from rollmill.progress import INTERRUPTED, Progress
from rollmill.runtime.changes import ChangedSweep
from rollmill.runtime.check import Checking, ReplayCheck
from rollmill.runtime.continuation import Continuation, continue_run
from rollmill.runtime.coordinator import Coordinator
from rollmill.runtime.fork import Bisection
from rollmill.runtime.preflight import Preflight
from rollmill.runtime.reuse import Reuse
from rollmill.runtime.schedule import Schedule, Source, SpareSource
from rollmill.runtime.stored import hold_tables, planned_done, replies_usd, unfinished_records
from rollmill.runtime.tally import Tally
from rollmill.store.folder import Folder, LocalFolder, open_folder
from rollmill.store.lock import Lock
from rollmill.store.log import segments
from rollmill.store.manifest import read_manifest
from rollmill.store.reader import StoredRun
from rollmill.store.recorder import Recorder
from rollmill.store.recovery import Done, Recovered, recover
from rollmill.store.replies import RECENT_FOLDER
from rollmill.store.requests import answer_requests
from rollmill.store.results import shard_names
from rollmill.store.writer import claim
from rollmill.sweep.plan import Plan
from rollmill_envs.errors import InputError
from rollmill_envs.secret_filter import hide_in_error
from rollmill_workers.messages import Policy, Stored

if TYPE_CHECKING:
    from rollmill.runtime.stop_early import StopEarly

_FLUSH_S = 0.25
_TICKS_PER_PROGRESS = 2

OnProgress = Callable[[Progress], None]


@dataclass(frozen=True)
class Outcome:
    reason: str | None
    """Why work is left; None when every planned trial is scored."""
    progress: Progress
    untried: bool = False
    """The source ran out, and some planned trials were never offered."""

    @property
    def complete(self) -> bool:
        return self.reason is None


class Session:
    """One process's turn at a run directory."""

    def __init__(self, folder: Folder, lock: Lock, plan: Plan, checking: Checking, stack: ExitStack) -> None:
        self._folder = folder
        self._check: ReplayCheck | None = None
        self._records: dict[str, Stored] = {}
        self._stopping: StopEarly | None = None
        self._paid_usd = 0.0
        self.erred: dict[tuple[str, str], int] = {}
        """By suite and stored arm, the trials that have an error and no row."""
        with _using(folder):
            stored = read_manifest(folder)
            saved = sum(cell.saved for cell in stored.cells) if stored else 0
            recovered = recover(folder, plan.size - saved, _warn)
            manifest = msgspec.structs.replace(plan.manifest, id=uuid.uuid4().hex)
            self._continuation = Continuation(replace(plan, manifest=manifest))
            if stored:
                self._continue(plan, recovered, checking, stack)
            self.recorder = Recorder(folder, lock, recovered.replies, _warn)
            self.recorder.ledger.catch_up(self._paid_usd)
        self.plan = plan = self._continuation.plan
        self.stored_repeats = [done.repeats for done in recovered.done.values()] if plan.is_feed else []
        self.done = planned_done(plan, recovered.done)
        self.tally = Tally(plan, self.done)
        self.coordinator: Coordinator | None = None
        """There is one from when the cluster is up."""
        self.policy: Policy | None = None
        """For a feed's evaluation: the one that all trials sample."""
        self.pack_rows = False
        self.spares: SpareSource | None = None

    def _continue(self, plan: Plan, recovered: Recovered, checking: Checking, stack: ExitStack) -> None:
        from rollmill.query.status import rows_usd

        tables = hold_tables(StoredRun(self._folder.address), stack)
        self._records = unfinished_records(tables, recovered.replies)
        if tables.run.manifest.paid_for_every_reply:
            self._paid_usd = rows_usd(tables) + replies_usd(self._records.values())
        try:
            continuation = continue_run(tables, plan)
        except ChangedSweep:
            if recovered.done or self._records:
                raise
            # Nothing was scored or paid for, as after a mistyped model name: the corrected sweep starts afresh.
            failures = [name for names in segments(self._folder, "results").values() for name in names]
            for name in [*failures, *shard_names(self._folder, "errors").values()]:
                self._folder.remove(name)
            return
        self._continuation = continuation
        if tables.sources["errors"].row_count:
            counts = tables.rows("SELECT suite, arm, count(*) AS trials FROM stored_latest_errors GROUP BY ALL")
            self.erred = {(row["suite"], row["arm"]): row["trials"] for row in counts}
        self._check = ReplayCheck(tables, continuation, checking, self._records, recovered.done)

    def _store_plan(self) -> None:
        manifest = self.plan.manifest
        if self._check:
            manifest.unchecked_changes = list(dict.fromkeys([*manifest.unchecked_changes, *self._check.notes]))
        with _using(self._folder):
            self._continuation.store(self._folder)

    def follow(self, search: Bisection) -> None:
        """Keep up with a plan that grows as its trials end."""

        def count() -> None:
            for arm, cell in zip(self.tally.progress.arms, self.plan.manifest.cells, strict=True):
                arm.planned = cell.planned

        def store() -> None:
            count()
            self._store_plan()

        count()
        search.store_plan = store

    def checked_first(self, trials: Source) -> Preflight:
        before = [cell.findings for cell in self.plan.manifest.cells]

        def go_on() -> None:
            if before != [cell.findings for cell in self.plan.manifest.cells]:
                self._store_plan()
            assert self.coordinator
            self.coordinator.poke()

        return Preflight(self.plan, trials, set(self.done), go_on)

    def stopping_early(self, trials: Source, schedule: Schedule | None) -> "StopEarly":
        from rollmill.runtime.stop_early import StopEarly

        self._stopping = StopEarly(self.plan, trials, schedule, self.done)
        return self._stopping

    async def _take_looks(self, stopping: "StopEarly", coordinator: Coordinator) -> None:
        try:
            while True:
                due = await stopping.until_due()
                await self.recorder.flush()  # a stored decision must not rest on rows that a crash can lose
                if self.recorder.failure:
                    return
                if stopping.look(due):
                    self._store_plan()
                coordinator.poke()
        finally:
            coordinator.stop(self.recorder.failure or INTERRUPTED)

    async def run(
        self, source: Source, address: str | None, on_progress: OnProgress | None, stop: asyncio.Event
    ) -> str | None:
        """Run the source's trials. Return why the run stopped early, if it did."""
        recorder = self.recorder
        if not self._has_to_replay:
            self._store_plan()  # only now: making the source is the last check of the plan

        def publish() -> None:
            progress = self.coordinator.progress() if self.coordinator else self.tally.update(source.remaining)
            recorder.announce(progress)
            if on_progress:
                on_progress(progress)

        def halt(reason: str) -> None:
            if self.coordinator:
                self.coordinator.stop(reason)
            elif not working.cancelling():
                working.cancel()

        working, ticks = asyncio.create_task(self._work(source, address)), 0
        try:
            while not working.done():
                if ticks % _TICKS_PER_PROGRESS == 0:
                    publish()
                    if self.coordinator:
                        await answer_requests(self._folder, self.coordinator.cancel)
                ticks += 1
                await recorder.flush()
                if stop.is_set() or recorder.failure:
                    halt(recorder.failure or INTERRUPTED)
                await asyncio.wait([working], timeout=_FLUSH_S)
        finally:
            halt(INTERRUPTED)
            await asyncio.wait([working])
            self.tally.progress.state = "finished"
            publish()
        return self.stopped(INTERRUPTED if working.cancelled() else working.result())

    def stopped(self, reason: str | None) -> str | None:
        """Store the reason, for `status` and the viewer."""
        self.tally.progress.stop_reason = reason and hide_in_error(reason)
        self.recorder.announce(self.tally.progress)
        return reason

    @property
    def _has_to_replay(self) -> bool:
        return self._check is not None and self._check.remaining > 0

    async def _work(self, source: Source, address: str | None) -> str | None:
        if not (source.remaining or source.open_ended or self._has_to_replay):
            return None
        job, folder = self.plan.job, self._folder
        scratch = folder.root / RECENT_FOLDER if isinstance(folder, LocalFolder) else None
        async with open_fleet(self.plan, address, scratch) as fleet:
            if self._check and self._has_to_replay:
                await self._check.run(fleet)
                self._store_plan()
            self.coordinator = Coordinator(
                job,
                source,
                self._records,
                self.recorder,
                self.tally,
                fleet,
                pack_rows=self.pack_rows,
                spares=self.spares,
            )
            if self.policy:
                await self.coordinator.set_policy(self.policy)
            looks = self._stopping and asyncio.create_task(self._take_looks(self._stopping, self.coordinator))
            try:
                await self.coordinator.run()
            finally:
                if looks and not looks.cancel():
                    looks.result()
            await self.recorder.flush()  # before the cluster's shutdown, which takes a while
            return self.coordinator.stop_reason


@asynccontextmanager
async def open_session(plan: Plan, out: str, checking: Checking) -> AsyncIterator[Session]:
    """Lock `out`, check the plan against what it holds, and at the end commit what was recorded."""
    folder = open_folder(out)
    with ExitStack() as stack:
        session = Session(folder, await asyncio.to_thread(stack.enter_context, claim(folder)), plan, checking, stack)
        try:
            yield session
        finally:
            await session.recorder.close()


async def execute(
    plan: Plan,
    out: str,
    *,
    address: str | None = None,
    on_progress: OnProgress | None = None,
    stop: asyncio.Event | None = None,
    make_source: Callable[[Plan, Mapping[int, Done]], Source] = Schedule,
    checking: Checking | None = None,
    policy: Policy | None = None,
) -> Outcome:
    """Run whatever of the plan is missing from `out`. Setting `stop`, or cancelling, saves what there is."""
    async with open_session(plan, out, checking or Checking()) as session:
        session.policy = policy
        source = make_source(session.plan, session.done)
        session.pack_rows = isinstance(source, Schedule | Bisection)  # the others amend rows
        schedule = _schedule_in(source)
        session.spares = source if isinstance(source, Schedule) else None
        if plan.stops_early:
            source = stopping = session.stopping_early(source, schedule)
            session.spares = session.spares and stopping
        if schedule and source.remaining:
            for cell, breaker in zip(session.plan.manifest.cells, schedule.breakers, strict=True):
                breaker.retries = session.erred.get((cell.suite, cell.stored_arm), 0)
            source = session.checked_first(source)
        if isinstance(source, Bisection):
            session.follow(source)
        session.done.clear()
        reason = await session.run(source, address, on_progress, stop or asyncio.Event())
        if not reason and schedule and schedule.stopped:
            cells = [session.plan.manifest.cells[position] for position in schedule.stopped]
            names = ", ".join(f"{cell.arm} on {cell.suite}" for cell in cells)
            reason = session.stopped(f"nearly every trial of {names} ended in an error, so the rest were not tried")
    if isinstance(source, Preflight) and source.refusal:
        raise InputError(source.refusal)
    progress, errors = session.tally.progress, session.tally.errors
    if session.recorder.failure:
        with suppress(OSError, InputError):
            session.tally.keep_only(StoredRun(out))
    left = sum(arm.planned - arm.scored for arm in progress.arms)
    untried = not (reason or session.recorder.failure) and left > errors
    if not left:
        reason = None
    elif not reason:
        reason = (
            f"{errors:,} ended in an error"
            if errors
            else "the others have no stored episode, so a resume will call the models for them"
        )
    return Outcome(session.recorder.failure or reason, progress, untried)


def _schedule_in(source: Source) -> Schedule | None:
    """The part of it that starts new trials. Only those are checked first, held back, or given up on."""
    fresh = source.schedule if isinstance(source, Reuse) else source
    return fresh if isinstance(fresh, Schedule) else None


@contextmanager
def _using(folder: Folder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot use {folder.location}: {error}") from error


def _warn(message: str) -> None:
    structlog.get_logger().warning(message)

"""From a plan to a finished or resumable run directory."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace

import msgspec
import structlog

from rollmill.cluster.connect import open_fleet
from rollmill.progress import Progress
from rollmill.runtime.coordinator import Coordinator
from rollmill.runtime.growth import ChangedSweep, grow, store_plan
from rollmill.runtime.schedule import Schedule, Source
from rollmill.runtime.tally import Tally
from rollmill.store.folder import Folder, open_folder
from rollmill.store.lock import Lock
from rollmill.store.log import segments
from rollmill.store.manifest import read_manifest
from rollmill.store.reader import StoredRun
from rollmill.store.recorder import Recorder
from rollmill.store.recovery import Done, Recovered, recover
from rollmill.store.requests import answer_requests
from rollmill.store.results import shard_names
from rollmill.store.writer import claim
from rollmill.sweep.plan import Plan
from rollmill_envs.errors import InputError

_FLUSH_S = 0.25
_TICKS_PER_PROGRESS = 2
_INTERRUPTED = "interrupted"

OnProgress = Callable[[Progress], None]


@dataclass(frozen=True)
class Outcome:
    reason: str | None
    """Why work is left; None when every planned trial is scored."""
    progress: Progress

    @property
    def complete(self) -> bool:
        return self.reason is None


class Session:
    """One process's turn at a run directory."""

    def __init__(self, folder: Folder, lock: Lock, plan: Plan) -> None:
        self._folder = folder
        with _using(folder):
            self.plan, self.recovered = _prepare(folder, plan)
            self.recorder = Recorder(folder, lock, self.recovered.replies, _warn)
        self.tally = Tally(self.plan.manifest, self.recovered.done)
        self.coordinator: Coordinator | None = None
        """There is one from when the cluster is up."""

    async def run(
        self, source: Source, address: str | None, on_progress: OnProgress | None, stop: asyncio.Event
    ) -> str | None:
        """Run the source's trials. Return why the run stopped early, if it did."""
        recorder = self.recorder
        with _using(self._folder):  # only now: making the source is the last check of the plan
            store_plan(self._folder, self.plan)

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
                    halt(recorder.failure or _INTERRUPTED)
                await asyncio.wait([working], timeout=_FLUSH_S)
        finally:
            halt(_INTERRUPTED)
            await asyncio.wait([working])
            self.tally.progress.state = "finished"
            publish()
        return _INTERRUPTED if working.cancelled() else working.result()

    async def _work(self, source: Source, address: str | None) -> str | None:
        if not (source.remaining or source.open_ended):
            return None
        job = self.plan.job
        async with open_fleet(self.plan, address) as fleet:
            self.coordinator = Coordinator(job, source, self.recovered.replies, self.recorder, self.tally, fleet)
            await self.coordinator.run()
            await self.recorder.flush()  # before the cluster's shutdown, which takes a while
            return self.coordinator.stop_reason


@asynccontextmanager
async def open_session(plan: Plan, out: str) -> AsyncIterator[Session]:
    """Lock `out`, check the plan against what it holds, and at the end commit what was recorded."""
    folder = open_folder(out)
    with ExitStack() as stack:
        session = Session(folder, await asyncio.to_thread(stack.enter_context, claim(folder)), plan)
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
    make_source: Callable[[Plan, Mapping[tuple[str, str], Done]], Source] = Schedule,
) -> Outcome:
    """Run whatever of the plan is missing from `out`. Setting `stop`, or cancelling, saves what there is."""
    async with open_session(plan, out) as session:
        source = make_source(session.plan, session.recovered.done)
        session.recovered.done.clear()
        reason = await session.run(source, address, on_progress, stop or asyncio.Event())
    progress, errors = session.tally.progress, session.tally.errors
    if session.recorder.failure:
        with suppress(OSError, InputError):
            session.tally.keep_only(StoredRun(out))
    if all(arm.scored == arm.planned for arm in progress.arms):
        reason = None
    elif not reason:
        reason = f"{errors:,} ended in an error" if errors else "the others have no stored attempt"
    return Outcome(session.recorder.failure or reason, progress)


def _prepare(folder: Folder, plan: Plan) -> tuple[Plan, Recovered]:
    stored = read_manifest(folder)
    recovered = recover(folder, plan.size, _warn)
    if stored:
        try:
            plan = grow(folder, stored, plan)
        except ChangedSweep:
            if recovered.done or recovered.replies:
                raise
            # Nothing was scored or paid for, as after a mistyped model name: the corrected sweep starts afresh.
            failures = [name for names in segments(folder, "results").values() for name in names]
            for name in [*failures, *shard_names(folder, "errors").values()]:
                folder.remove(name)
            stored = None
    manifest = msgspec.structs.replace(plan.manifest, id=stored.id if stored else uuid.uuid4().hex)
    return replace(plan, manifest=manifest), recovered


@contextmanager
def _using(folder: Folder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot use {folder.location}: {error}") from error


def _warn(message: str) -> None:
    structlog.get_logger().warning(message)

"""From a plan to a finished or resumable run directory."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import structlog

from rollmill.progress import Progress
from rollmill.runtime.cluster import open_fleet
from rollmill.runtime.coordinator import Coordinator
from rollmill.runtime.schedule import Schedule
from rollmill.runtime.tally import Tally
from rollmill.store.folder import Folder, open_folder
from rollmill.store.growth import ChangedSweep, grow, store_plan
from rollmill.store.log import segments
from rollmill.store.manifest import read_manifest
from rollmill.store.recorder import Recorder
from rollmill.store.recovery import Recovered, recover
from rollmill.store.results import shard_names
from rollmill.store.writer import claim
from rollmill.sweep.plan import Plan
from rollmill_envs.errors import InputError

_FLUSH_S = 0.25
_TICKS_PER_PROGRESS = 2
_INTERRUPTED = "interrupted"


@dataclass(frozen=True)
class Outcome:
    reason: str | None
    """Why work is left; None when every planned trial is scored."""
    progress: Progress

    @property
    def complete(self) -> bool:
        return self.reason is None


async def execute(
    plan: Plan,
    out: str,
    *,
    address: str | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    stop: asyncio.Event | None = None,
) -> Outcome:
    """Run whatever of the plan is missing from `out`. Setting `stop`, or cancelling, saves what there is."""
    folder, stop = open_folder(out), stop or asyncio.Event()
    with ExitStack() as stack:
        lock = await asyncio.to_thread(stack.enter_context, claim(folder))
        try:
            plan, recovered = _prepare(folder, plan)
            recorder = Recorder(folder, lock, recovered.replies, _warn)
        except OSError as error:
            raise InputError(f"cannot use {folder.location}: {error}") from error
        schedule, tally = Schedule(plan, recovered.done), Tally(plan.manifest, recovered.done)
        recovered.done.clear()
        coordinator: Coordinator | None = None

        async def work() -> None:
            nonlocal coordinator
            if schedule.remaining:
                async with open_fleet(plan.job.run, address) as fleet:
                    coordinator = Coordinator(plan.job, schedule, recovered.replies, recorder, tally, fleet)
                    await coordinator.run()

        def publish() -> None:
            progress = coordinator.progress() if coordinator else tally.update(schedule.remaining)
            recorder.announce(progress)
            if on_progress:
                on_progress(progress)

        def halt(reason: str) -> None:
            if coordinator:
                coordinator.stop(reason)
            elif not working.cancelling():
                working.cancel()

        working, ticks = asyncio.create_task(work()), 0
        try:
            while not working.done():
                if ticks % _TICKS_PER_PROGRESS == 0:
                    publish()
                ticks += 1
                await asyncio.shield(recorder.flush())
                if stop.is_set() or recorder.failure:
                    halt(recorder.failure or _INTERRUPTED)
                await asyncio.wait([working], timeout=_FLUSH_S)
        finally:
            halt(_INTERRUPTED)
            await asyncio.wait([working])
            tally.progress.state = "finished"
            publish()
            await recorder.close()
        if not working.cancelled():
            working.result()

    progress = tally.progress
    if all(arm.scored == arm.planned for arm in progress.arms):
        return Outcome(recorder.failure, progress)
    reason = recorder.failure or (coordinator.stop_reason if coordinator else _INTERRUPTED)
    return Outcome(reason or f"{tally.errors} trials ended in an error; the last: {progress.last_error}", progress)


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
    store_plan(folder, plan)
    return plan, recovered


def _warn(message: str) -> None:
    structlog.get_logger().warning(message)

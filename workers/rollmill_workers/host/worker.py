"""A worker: it hosts trial actors, and trades their results for new leases. It knows nothing of Ray."""

import asyncio
import os
import sys
import time
from contextvars import copy_context
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from rollmill_envs.disk.scratch import remove_leftovers
from rollmill_envs.images import Image
from rollmill_envs.running.workspace import yet_to_close
from rollmill_envs.sandbox.trial import tidy_sandboxes
from rollmill_envs.secret_filter import add_secret, hide_in_error
from rollmill_workers.crash_markers import CrashMarkers
from rollmill_workers.host.capacity import Capacity
from rollmill_workers.host.outbox import BATCH, Outbox
from rollmill_workers.host.pacing import Pacing
from rollmill_workers.host.setups import Setups
from rollmill_workers.host.spares import Spares
from rollmill_workers.job import Job
from rollmill_workers.logs import LogBuffer, current_trial
from rollmill_workers.messages import Lease, Load, Orders, Report, Waiting
from rollmill_workers.models.turn import Remedy
from rollmill_workers.pool import ModelPool
from rollmill_workers.quota.client import QuotaClient
from rollmill_workers.redaction import pack_without_secrets, restored
from rollmill_workers.rows import ErrorRow, Row
from rollmill_workers.trial.actor import TrialActor
from rollmill_workers.trial.journal import Journal
from rollmill_workers.trial.setup import Admission
from rollmill_workers.trial.watch import LOOKS

POLL_S = 0.5
"""How long an exchange waits when no trial ends, and so how long a reply may stay on the worker."""
_REFILLED_S = 0.25
"""How long results wait while spare leases keep every slot filled."""
_OLDEST = 10
_IMAGE_BYTES = 16 << 20
"""So many do not wait for a report to be due."""
_CLOSE_S = 2.0

_decode = msgspec.msgpack.Decoder(Orders).decode


class Worker:
    def __init__(
        self,
        job: Job,
        scratch: Path | None = None,
        neighbours: int = 1,
        markers: CrashMarkers | None = None,
        compress: bool = False,
    ) -> None:
        """`scratch` is a folder for what must outlive a crash of this process. `compress` is for what it hands in."""
        self._job, self._compress = job, compress
        self._loop = asyncio.get_running_loop()
        self._due = asyncio.Event()
        self._quota = QuotaClient(job, self.wake)
        self._secrets = {name: os.environ.get(name, "") for name in job.secret_variables}
        for model in (model for cell in job.cells for model in cell.models):
            if name := model.endpoint.api_key_env:
                self._secrets[name] = job.keys.get(model.endpoint_name) or self._secrets.get(name, "")
        for name, value in self._secrets.items():
            add_secret(name, value)
        self._models = ModelPool(job, self._quota)
        self._capacity = Capacity(self._models.connections, neighbours, self._is_at_work)
        self._journal = Journal(scratch)
        journal = self._journal if job.journaled else None
        self._outbox, self._pack_rows = Outbox(compress=compress), False
        pacing = Pacing(lambda: self._outbox.backed_up or self._journal.image_bytes >= 2 * _IMAGE_BYTES)
        admission = Admission(self._capacity.admission.enter, self._capacity.growth.step, pacing.go_on)
        self._setups = Setups(
            job,
            self._models,
            markers or CrashMarkers(),
            journal,
            admission,
            self._secrets,
            self._quota.tools.turn,
            self._keep_image,
        )
        self.log = LogBuffer()
        self._context = copy_context()
        """Trials start from this, and not from what the trial before them has set."""
        self._closing = False
        self._gather_s = 0.0
        self._trials: dict[str, TrialActor] = {}
        self._stop_reason: str | None = None
        self._spares = Spares(job.model_groups)
        self._spare_actors: dict[str, TrialActor] = {}
        """Made when they are leased, so that a refusal reaches the coordinator."""
        self._gathering: asyncio.TimerHandle | None = None
        self._gathering_s = 0.0
        self._on_done = self._collect  # one bound method for all trials
        self._look_for_stalls()
        remove_leftovers()

    def wake(self) -> None:
        """End the wait of the exchange under way, or of the next."""
        self._due.set()

    async def exchange(self, message: bytes) -> bytes:
        """Take `Orders`, and give a `Report` once there is enough to tell."""
        orders = _decode(message)
        if orders.quota is not None:
            self._quota.apply(orders.quota)
        if orders.policy:
            self._setups.steering.follow(orders.policy)
        if orders.stop:
            if not self._closing:
                await self.close()
            elif under_way := self._tearing_down():
                await asyncio.wait(under_way)
            tidy_sandboxes()
            return await self._report()
        for lease in orders.leases:
            self._start(self._actor(lease))
        self._spare_actors = {lease.trial_id: self._actor(lease) for lease in orders.spares}
        for lease in self._spares.add(orders.spares):
            self._start(self._spare_actors.pop(lease.trial_id))
        self._capacity.hold(len(self._trials))
        for trial_id in self._trials.keys() & orders.cancel:
            # Not at once: a task that is cancelled before its first step never runs, and so never reports.
            self._loop.call_soon(self._trials[trial_id].interrupt, "cancelled", "cancelled with `rollmill cancel`")
        self._gather_s, self._pack_rows, self._outbox.staging = orders.gather_s, orders.pack_rows, orders.staging
        if orders.spares and self._gathering:
            self._report_in_time(again=True)
        timer = self._loop.call_later(0 if orders.hurry else max(POLL_S, orders.gather_s), self.wake)
        await self._due.wait()
        timer.cancel()
        before = time.monotonic()
        await asyncio.sleep(0)  # one turn of the loop, in which more trials may finish
        return await self._report(self._load(time.monotonic() - before))

    async def close(self) -> None:
        self._closing = True
        self._looking.cancel()
        tasks = [trial.task for trial in self._trials.values()]
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=_CLOSE_S)
        await self._setups.close()
        await self._models.close()
        self._journal.close()
        remove_leftovers()  # Again, since a killed run's workers take a moment to end.

    def _tearing_down(self) -> set[asyncio.Task[Any]]:
        return yet_to_close(trial.task for trial in self._trials.values())

    def _is_at_work(self, trial_id: str) -> bool:
        return trial_id in self._trials and self._trials[trial_id].episode.watch.is_at_work

    def _keep_image(self, image: Image) -> None:
        self._journal.add_image(image)
        if self._journal.image_bytes >= _IMAGE_BYTES:
            self.wake()

    def _look_for_stalls(self) -> None:
        for trial in self._trials.values():
            trial.look()
        self._looking = self._loop.call_later(self._job.run.tool_timeout / LOOKS, self._look_for_stalls)

    def _actor(self, lease: Lease) -> TrialActor:
        lease.task_id, lease.task_hash = sys.intern(lease.task_id), sys.intern(lease.task_hash)  # repeats share them
        if lease.stored:
            lease.stored.entries = [restored(entry, self._secrets) for entry in lease.stored.entries]
        return TrialActor(self._job.cells[lease.cell], self._setups.for_lease(lease), lease)

    def _start(self, trial: TrialActor) -> None:
        trial_id, context = trial.lease.trial_id, self._context.copy()
        self._trials[trial_id], trial.started_at = trial, time.time()
        context.run(current_trial.set, (self.log, trial_id))
        trial.task = self._loop.create_task(trial.run(), name=trial_id, context=context)
        trial.task.add_done_callback(self._on_done, context=context)

    def _collect(self, task: asyncio.Task[Row | ErrorRow]) -> None:
        trial = self._trials[current_trial.get()[1]]
        try:
            result = task.result()
            self._outbox.add(result, packed=self._pack_rows and not trial.lease.script)
        except BaseException as error:
            if self._closing:
                return
            cell, cause = self._job.cells[trial.lease.cell], hide_in_error(ascii(error))[:1000]
            result = trial.lease.failed(cell, "environment", f"the trial gave no result that can be stored: {cause}")
            self._outbox.errors.append(result)
        del self._trials[result.trial_id]
        self._capacity.leave(result.trial_id)
        if isinstance(result, Row):
            self._journal.forget(result.trial_id)
            if not (self._closing or self._stop_reason) and (successor := self._spares.after(trial.lease)):
                self._start(self._spare_actors.pop(successor.trial_id))
                self._capacity.hold(len(self._trials))
        elif (failed := trial.episode.failed_call) and failed[1].remedy is Remedy.STOP_RUN:
            self._stop_reason = result.error
        self._report_in_time()

    def _report_in_time(self, *, again: bool = False) -> None:
        """A slot that no spare lease has filled is idle until the coordinator hears of it."""
        ended = len(self._outbox)
        idle = ended - len(self._spares.started)
        seconds = self._gather_s if idle else max(self._gather_s, _REFILLED_S)
        if idle * 2 >= len(self._trials) or ended >= BATCH or self._stop_reason:
            self.wake()
        elif again or not self._gathering or seconds < self._gathering_s:
            if self._gathering:
                self._gathering.cancel()
            self._gathering, self._gathering_s = self._loop.call_later(seconds, self.wake), seconds

    def _load(self, loop_lag_s: float) -> Load | None:
        capacity = self._capacity
        if not capacity.measure(len(self._trials)):
            return None
        oldest = [
            Waiting(trial_id, time.time() - trial.started_at, trial.episode.watch.waiting_for())
            for trial_id, trial in islice(self._trials.items(), _OLDEST)
        ]
        return Load(capacity.trials, capacity.shortage, capacity.busy, loop_lag_s, oldest)

    async def _report(self, load: Load | None = None) -> bytes:
        rows, errors = self._outbox.take_whole(last=self._closing)
        entries, images = self._journal.take(compress=self._compress), self._journal.take_images()
        report = Report(self._quota.report(), rows, errors, stop_reason=self._stop_reason, load=load)
        report.started = self._spares.report()
        report.log, report.tearing_down = self.log.take(), self._closing and bool(self._tearing_down())
        if not self._outbox.rows:
            self._due.clear()
        if self._gathering:
            self._gathering.cancel()
            self._gathering = None
        packed_rows, report.scores = await self._outbox.take_packed()  # what ends meanwhile is for the next report
        return pack_without_secrets(report, packed_rows=packed_rows, entries=entries, images=images)

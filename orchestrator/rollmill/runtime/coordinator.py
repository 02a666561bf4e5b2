"""The coordinator leases trials to workers, and is the only one to record what they hand in.

A trial is on one worker at a time. Once a worker is given up, nothing more is read from it, so a worker that is
wrongly presumed dead cannot add a second row.
"""

import asyncio
import json
import math
import uuid
from itertools import chain

import msgspec
import structlog

from rollmill.cluster.link import Fleet, Link, WorkerLost
from rollmill.progress import Progress
from rollmill.quota.service import QuotaService
from rollmill.runtime.backlog import Backlog, crash_error
from rollmill.runtime.schedule import Source, SpareSource
from rollmill.runtime.stored import blame_grading, unreported_usd
from rollmill.runtime.tally import Tally
from rollmill.runtime.worker_state import WorkerState, cancel_trial, slowest_trials
from rollmill.store.no_recorder import NoRecorder
from rollmill.store.recorder import Recorder
from rollmill_envs.errors import InfrastructureError
from rollmill_workers.frames import STAGED_BYTES
from rollmill_workers.job import Job
from rollmill_workers.messages import JournalEntry, Lease, Orders, Policy, Report, Stored
from rollmill_workers.quota.messages import QuotaGrant, QuotaReport
from rollmill_workers.rows import ErrorRow, Row
from rollmill_workers.trial.journal import split_images

_LEASE_BATCH = 2000
_STOP_S = 4.0
"""How long workers get to hand in their last replies."""
_TEARDOWN_S = 10.0
"""How much longer they get to close their trials' resources."""
_QUARANTINES = 4
"""Suspects that run at once, each in a process of its own."""
_FRUITLESS_DEATHS = 8
_SURVEY_S = 2.0
_TARGET_LOAD = 0.6
"""Ask for cores until workers are this busy. A run that waits for quota is hardly busy, and so asks for few."""
_REPORTS_PER_S = 500
"""With many workers, results gather for longer, so that all workers together report about this often."""
_LONGEST_GATHER_S = 0.8
"""Any longer, and a reply could go unjournaled for over a second."""

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Report).decode


class Coordinator:
    def __init__(
        self,
        job: Job,
        source: Source,
        records: dict[str, Stored],
        recorder: Recorder | NoRecorder,
        tally: Tally,
        fleet: Fleet,
        gather_s: float = 0.1,
        pack_rows: bool = False,
        spares: SpareSource | None = None,
    ) -> None:
        """`records` are those of unfinished trials, and `gather_s` how long a result may wait for others.

        `pack_rows` is for a source that needs only a row's verdict, and has every row recorded as it is.
        """
        self._gather_s, self._pack_rows = gather_s, pack_rows
        self._spares = spares if job.run.budget_usd is None else None  # a budget admits each trial as it starts
        self._job, self._source, self._recorder, self._tally, self._fleet = job, source, recorder, tally, fleet
        self._quota = QuotaService(job, recorder.ledger, fleet.shared, self._wake)
        self._workers: dict[WorkerState, asyncio.Task[None]] = {}
        self._stopped: list[Link] = []
        """Workers that have handed in everything, and stay for the last shards."""
        self._backlog = Backlog(source, records, self._quota.admit)
        self._live = 0
        self._concurrency = job.run.concurrency
        self._warnings: set[str] = set()
        self._fruitless_deaths = 0
        self._changed = asyncio.Event()
        self._policy: Policy | None = None
        self._heard = asyncio.Condition()
        self._ending = False
        self.stop_reason: str | None = None

    def stop(self, reason: str | None) -> None:
        """End the run; without a reason, because nothing is left."""
        if not self._ending:
            self._ending, self.stop_reason = True, reason
            self._changed.set()

    def poke(self) -> None:
        """Say that the source has new trials."""
        self._changed.set()
        for worker in self._workers:
            if worker.ready and not worker.poked:
                worker.poked = True
                worker.link.wake()

    def _wake(self, worker_id: str) -> None:
        for worker in self._workers:
            if worker.id == worker_id and worker.ready:
                worker.link.wake()

    def cancel(self, prefix: str) -> list[str]:
        return cancel_trial(self._workers, prefix)

    async def set_policy(self, policy: Policy) -> None:
        """Return once every worker that has trials follows the policy."""
        self._policy = policy
        self.poke()
        async with self._heard:
            await self._heard.wait_for(
                lambda: all(worker.policy is self._policy for worker in self._workers if worker.ready)
            )

    def progress(self) -> Progress:
        progress = self._tally.update(self._live + self._backlog.size)
        progress.live, progress.workers = self._live, sum(worker.ready for worker in self._workers)
        progress.loop_lag_s = max((worker.load.loop_lag_s for worker in self._workers), default=0.0)
        progress.slowest = list(slowest_trials(self._workers, self._job.cells))
        self._quota.fill(progress)
        return progress

    async def run(self) -> None:
        surveying = asyncio.create_task(self._survey())
        try:
            while not self._ending:
                self._changed.clear()
                self._start_workers()
                self._check_end()
                await self._changed.wait()
                for worker, task in list(self._workers.items()):
                    if task.done():
                        del self._workers[worker]
                        task.result()
                if surveying.done():
                    surveying.result()
        except InfrastructureError as error:
            self.stop(str(error))
        finally:
            surveying.cancel()
            self._ending, self._tally.progress.state = True, "stopping"
            try:
                await self._stop_workers()
                await self._quota.close()
                if self._stopped:
                    await self._recorder.finish_with_workers()
            finally:
                await asyncio.gather(*map(self._close, self._stopped))

    async def _survey(self) -> None:
        wanted = 1.0
        try:
            while True:
                loads = [worker.load for worker in self._workers]
                short = any(load.shortage for load in loads) and not self._tally.progress.waiting_for_quota
                cores = max(sum(load.busy for load in loads) / _TARGET_LOAD, (len(loads) + 1) * short)
                wanted += (cores - wanted) / 5  # a burst should not buy a machine
                await self._fleet.refresh(self._tally.progress, max(1, math.ceil(wanted)))
                if not self._fleet.workers:
                    self._warn_once("the cluster has no node with a CPU; waiting for one to join")
                self._changed.set()
                await asyncio.sleep(_SURVEY_S)
        finally:
            self._changed.set()

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            structlog.get_logger().warning(message)

    def _pass_on_warnings(self, lines: list[str]) -> None:
        """Those about a whole worker. A trial's own lines are only stored."""
        for line in map(json.loads, lines):
            if line["level"] != "info" and "trial_id" not in line:
                self._warn_once(str(line.get("event")))

    def _check_end(self) -> None:
        if not (self._live or self._backlog.size or self._source.open_ended):
            self.stop(None)

    def _start_workers(self) -> None:
        fleet, backlog, isolated = self._fleet, self._backlog, self._job.run.isolation == "process"
        alone = sum(worker.alone for worker in self._workers)
        room = fleet.processes if isolated else min(fleet.processes, _QUARANTINES)
        while alone < room and self._live < self._concurrency:
            lease = backlog.take_suspect() or (backlog.take() if isolated else None)
            if not lease:
                if isolated or backlog.suspects:
                    self._check_budget()
                break
            self._assign(self._add_worker(alone=True), lease)
            alone += 1
        if isolated and 0 < room <= alone < self._concurrency and backlog.size:
            self._warn_once(f"memory allows {room} isolated trials at once, fewer than run.concurrency")
        if not isolated and backlog.size > len(backlog.suspects):
            for _ in range(self._wanted_workers() - (len(self._workers) - alone)):
                self._add_worker(alone=False)

    def _wanted_workers(self) -> int:
        return min(self._fleet.workers, self._concurrency, self._live + self._backlog.size)

    def _add_worker(self, *, alone: bool) -> WorkerState:
        worker_id = uuid.uuid4().hex
        worker = WorkerState(worker_id, self._fleet.link(worker_id, self._job), alone)
        self._workers[worker] = task = asyncio.create_task(self._serve(worker))
        task.add_done_callback(lambda _: self._changed.set())
        return worker

    async def _stop_workers(self) -> None:
        for worker, task in self._workers.items():
            if worker.ready:
                worker.link.wake()
            else:
                task.cancel()
        if self._workers:
            _, late = await asyncio.wait(self._workers.values(), timeout=_STOP_S)
            if busy := [task for worker, task in self._workers.items() if worker.tearing_down]:
                await asyncio.wait(busy, timeout=_TEARDOWN_S)
            for task in late:
                task.cancel()
            await asyncio.gather(*self._workers.values(), return_exceptions=True)

    async def _serve(self, worker: WorkerState) -> None:
        lost: WorkerLost | None = None
        stays = False
        try:
            await worker.link.start()
            worker.ready = True
            if self._recorder.workers and not worker.alone:
                self._recorder.workers.add(worker.link.call)
            if not self._ending:
                self._tally.progress.state = "running"
            leases = [self._backlog.with_replay(lease) for lease in worker.live.values()]
            orders = Orders(leases, await self._absorb(worker, Report(QuotaReport())))
            while not orders.stop:
                orders.stop = self._ending or (worker.alone and not worker.live)
                if not (orders.stop or worker.alone):
                    orders.leases, orders.spares = self._lease(worker)
                    orders.hurry = len(orders.leases) == _LEASE_BATCH
                orders.cancel, worker.cancel, worker.poked = worker.cancel, [], False
                orders.gather_s = min(max(self._gather_s, len(self._workers) / _REPORTS_PER_S), _LONGEST_GATHER_S)
                orders.pack_rows = self._pack_rows
                if self._recorder.workers and worker.large_rows:
                    orders.staging = self._recorder.workers.staging(worker.link.call)
                if worker.policy is not self._policy:
                    orders.policy, orders.hurry = self._policy, True
                report = _decode(await worker.link.exchange(_encode(orders)))
                if orders.policy:
                    worker.policy = orders.policy
                    await self._notify()
                orders = Orders(quota=await self._absorb(worker, report), stop=orders.stop)
                worker.tearing_down = report.tearing_down
            if worker.tearing_down:
                await worker.link.exchange(_encode(Orders(stop=True)))
            stays = not (worker.alone or self.stop_reason)  # a run that was cut short waits for no worker
        except WorkerLost as error:
            lost = error
        finally:
            worker.ready = False
            if stays:
                self._stopped.append(worker.link)
            else:
                await self._close(worker.link)
            await self._notify()
            await self._quota.forget(worker.id)
        if lost and not self._ending:
            await self._rescue(worker, lost)

    async def _close(self, link: Link) -> None:
        if self._recorder.workers:
            self._recorder.workers.remove(link.call)
        await link.close()

    async def _notify(self) -> None:
        async with self._heard:
            self._heard.notify_all()

    def _lease(self, worker: WorkerState) -> tuple[list[Lease], list[Lease]]:
        """Fill the worker up to its share of the live trials, and give it spare leases if it may keep that many."""
        concurrency, backlog = self._concurrency, self._backlog
        share = math.ceil(min(concurrency, self._live + backlog.size) / max(1, self._wanted_workers()))
        free = concurrency - self._live - min(len(backlog.suspects), _QUARANTINES)
        room = min(min(share, worker.load.capacity) - len(worker.live), free)
        if worker.load.shortage:
            self._warn_once(f"a worker is short of {worker.load.shortage}, so fewer than run.concurrency run")
        leases = []
        for _ in range(min(room, _LEASE_BATCH)):
            if not (lease := backlog.take()):
                if not backlog.suspects:
                    self._check_budget()
                break
            self._assign(worker, lease)
            leases.append(backlog.with_replay(lease))
        # Near the end, other workers may be idle.
        if self._spares and room >= 0 and backlog.size > concurrency and not backlog.has_requeued:
            worker.take_spares(self._spares)
        return leases, list(map(backlog.with_replay, worker.spares.values()))

    def _check_budget(self) -> None:
        if not self._live and self._backlog.size:
            self.stop("the budget (run.budget_usd) does not cover another trial")

    def _assign(self, worker: WorkerState, lease: Lease) -> None:
        worker.live[lease.trial_id] = lease
        self._live += 1

    async def _absorb(self, worker: WorkerState, report: Report) -> QuotaGrant:
        quota, recorder = self._quota, self._recorder
        worker.load = report.load or worker.load
        self._live += worker.settle_spares(self._spares, report.started)
        if report.entries:  # the recorder keeps these ids, and the leases' own take no more memory
            report.entries.trial_ids = [
                worker.live[id].trial_id if id in worker.live else id for id in report.entries.trial_ids
            ]
        rows = [row for row in report.rows if self._end(worker, row)]
        errors = [error for error in report.errors if self._end(worker, error)]
        worker.large_rows |= any(frame.size >= STAGED_BYTES for frame in report.packed_rows)
        packed = chain.from_iterable(frame.trial_ids for frame in report.packed_rows)
        for trial_id, score in zip(packed, report.scores, strict=True):
            lease = worker.live[trial_id]
            worker.scored[self._job.model_groups[lease.cell]] += 1
            self._end(worker, lease.scored(self._job.cells[lease.cell], score))
        if report.rows or report.scores or report.errors or report.entries or report.images:
            self._fruitless_deaths = 0
            recorder.add_packed(report.packed_rows, report.entries)
            await recorder.add(rows, errors, [], report.images)
        if report.log:
            recorder.log(report.log)
            self._pass_on_warnings(report.log)
        grant = await quota.exchange(worker.id, report.quota)
        if reason := report.stop_reason or quota.stop_reason or recorder.failure:
            self.stop(reason)
        self._check_end()
        if self._backlog.suspects:
            self._changed.set()
        return grant

    def _end(self, worker: WorkerState, result: Row | ErrorRow) -> bool:
        lease = worker.live.pop(result.trial_id)
        self._live -= 1
        self._backlog.forget(lease.trial_id)
        if lease.script:
            self._quota.trial_ended(lease.cell, None, False)
        else:
            self._quota.trial_ended(lease.cell, result.total_cost_usd, isinstance(result, Row))
            self._tally.count(lease.cell, result)
        return self._source.ended(lease, result)

    async def _rescue(self, worker: WorkerState, lost: WorkerLost) -> None:
        """Requeue a lost worker's trials. Only a trial that takes down a process of its own becomes an error."""
        blameless = lost.how == "node_lost"
        suspects = set() if blameless else set(worker.live) if worker.alone else await worker.link.suspects()
        if lost.how == "out_of_memory":
            self._concurrency = max(1, min(self._concurrency, self._live - len(worker.live) // 2 - worker.alone))
            self._warn_once("a worker ran out of memory, so fewer trials than run.concurrency now run at once")
        self._live += worker.settle_spares(self._spares, list(worker.spares))  # any of them may have started
        recent, images = split_images(worker.link.recent())
        recent = [entry for entry in recent if entry.trial_id in worker.live]
        await self._count_unreported(worker, recent)
        await self._recorder.add([], [], recent, images)
        records = await self._recorder.replies_of(worker.live)
        await self._recorder.add([], [], blame_grading(records, suspects))
        self._backlog.add_records(records)
        requeued = 0
        for lease in list(worker.live.values()):
            lease.restarts += not self._job.journaled
            if self._backlog.put_back(lease, lost, suspects, alone=worker.alone):
                requeued += 1
                del worker.live[lease.trial_id]
                self._live -= 1
                self._quota.trial_ended(lease.cell, None, False)
            elif self._end(worker, error := crash_error(self._job.cells[lease.cell], lease, lost)):
                await self._recorder.add([], [error], [])
        going_on = ", and its trials go on elsewhere" * bool(requeued)
        structlog.get_logger().warning(f"a worker was lost{going_on}", reason=str(lost), trials=requeued)
        if not (suspects or blameless):
            self._fruitless_deaths += 1
            if self._fruitless_deaths >= _FRUITLESS_DEATHS + self._fleet.workers:
                self.stop(f"workers keep dying before they get anything done; the last because {lost}")

    async def _count_unreported(self, worker: WorkerState, recent: list[JournalEntry]) -> None:
        """Before the journal gets `recent`: the replies that it lacks are those whose cost no report carried."""
        by_trial: dict[str, list[bytes]] = {}
        for entry in recent:
            by_trial.setdefault(entry.trial_id, []).append(entry.entry)
        journaled = await self._recorder.replies_of(by_trial)
        for trial_id, entries in by_trial.items():
            lease = self._backlog.with_replay(worker.live[trial_id])
            cell = self._job.cells[lease.cell]
            self._quota.add_unreported(unreported_usd(cell, lease.stored, journaled.get(trial_id, []), entries))

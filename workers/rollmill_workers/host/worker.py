"""A worker: it hosts trial actors, and trades their results for new leases. It knows nothing of Ray."""

import asyncio
import sys
import time
from collections.abc import Callable
from itertools import chain, islice
from pathlib import Path

import msgspec

from rollmill_workers.crash_markers import CrashMarkers
from rollmill_workers.host.capacity import Capacity, Memory, machine_memory
from rollmill_workers.job import Job
from rollmill_workers.messages import Lease, Load, Orders, Report, Waiting
from rollmill_workers.models.turn import Remedy
from rollmill_workers.pool import ModelPool
from rollmill_workers.quota.client import QuotaClient
from rollmill_workers.rows import ErrorRow, Row
from rollmill_workers.stalls import StallWatch
from rollmill_workers.trial.actor import TrialActor
from rollmill_workers.trial.stage import House, Stage
from rollmill_workers.waiting import waiting_for

POLL_S = 0.5
"""How long an exchange waits when no trial ends, and so how long a reply may stay on the worker."""
_OLDEST = 10
_BATCH = 2000
_CLOSE_S = 2.0
_SECRET_CHARS = 16
"""A shorter key is a stand-in such as EMPTY, and may well be an ordinary word of a transcript."""

_decode = msgspec.msgpack.Decoder(Orders).decode
_encode = msgspec.msgpack.Encoder().encode
_DECODERS = {kind: msgspec.msgpack.Decoder(kind).decode for kind in (Row, ErrorRow)}


class Worker:
    def __init__(
        self,
        job: Job,
        markers: Path | None = None,
        read_memory: Callable[[], Memory] = machine_memory,
        neighbours: int = 1,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._due = asyncio.Event()
        self._quota = QuotaClient(job, self.wake)
        self._house = House(job, ModelPool(job, self._quota), CrashMarkers(markers))
        self._capacity = Capacity(self._house.models.connections, read_memory, neighbours)
        self._house.admission = self._capacity.admission
        self._stalls = StallWatch(self._house)
        self._secrets = [key.encode() for key in map(str.strip, job.keys.values()) if len(key) >= _SECRET_CHARS]
        self._closing = False
        self._gather_s = 0.0
        self._stages: dict[int, Stage] = {}
        self._trials: dict[str, TrialActor] = {}
        self._rows: list[Row] = []
        self._errors: list[ErrorRow] = []
        self._stop_reason: str | None = None
        self._gathering: asyncio.TimerHandle | None = None

    def wake(self) -> None:
        """End the wait of the exchange under way, or of the next."""
        self._due.set()

    async def exchange(self, message: bytes) -> bytes:
        """Take `Orders`, and give a `Report` once there is enough to tell."""
        orders = _decode(message)
        if orders.quota is not None:
            self._quota.apply(orders.quota)
        if orders.policy:
            self._house.set_policy(orders.policy)
        if orders.stop:
            await self.close()
            return self._report()
        for lease in orders.leases:
            self._start(lease)
        self._capacity.hold(len(self._trials))
        for trial_id in self._trials.keys() & orders.cancel:
            # Not at once: a task that is cancelled before its first step never runs, and so never reports.
            self._loop.call_soon(self._trials[trial_id].interrupt, "cancelled", "cancelled with `rollmill cancel`")
        self._stalls.expire(self._trials)
        self._gather_s = orders.gather_s
        timer = self._loop.call_later(0 if orders.hurry else max(POLL_S, orders.gather_s), self.wake)
        await self._due.wait()
        timer.cancel()
        before = time.monotonic()
        await asyncio.sleep(0)  # one turn of the loop, in which more trials may finish
        return self._report(self._load(time.monotonic() - before))

    async def close(self) -> None:
        self._closing = True
        tasks = [trial.task for trial in self._trials.values()]
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=_CLOSE_S)
        await self._house.models.close()

    def _start(self, lease: Lease) -> None:
        if lease.cell not in self._stages:
            self._stages[lease.cell] = Stage(self._house, self._house.job.cells[lease.cell])
        lease.task_id, lease.task_hash = sys.intern(lease.task_id), sys.intern(lease.task_hash)  # repeats share them
        trial = self._trials[lease.trial_id] = TrialActor(self._stages[lease.cell], lease)
        trial.task = self._loop.create_task(self._host(trial), name=lease.trial_id)

    async def _host(self, trial: TrialActor) -> None:
        try:
            result = await trial.run()
            _DECODERS[type(result)](_encode(result))  # a value that fits no column must not cost a whole report
        except BaseException as error:
            if self._closing or isinstance(error, GeneratorExit):
                raise
            cell, cause = self._house.job.cells[trial.lease.cell], self._house.scrub(ascii(error))[:1000]
            result = trial.lease.failed(cell, "environment", f"the trial gave no result that can be stored: {cause}")
        del self._trials[result.trial_id]
        self._house.admission.leave(result.trial_id)
        if isinstance(result, Row):
            self._house.replies.pop(result.trial_id, None)  # its row makes them needless
            self._rows.append(result)
        else:
            self._errors.append(result)
            failed = trial.failed_call
            if failed and failed[1].remedy is Remedy.STOP_RUN:
                self._stop_reason = result.error
        # Each finished trial is an idle slot until the coordinator hears of it.
        ended = len(self._rows) + len(self._errors)
        if ended * 2 >= len(self._trials) or ended >= _BATCH or self._stop_reason:
            self.wake()
        elif not self._gathering:
            self._gathering = self._loop.call_later(self._gather_s, self.wake)

    def _load(self, loop_lag_s: float) -> Load | None:
        capacity = self._capacity
        if not capacity.measure(len(self._trials)):
            return None
        oldest = [
            Waiting(trial_id, time.time() - trial.started_at, waiting_for(trial.task))
            for trial_id, trial in islice(self._trials.items(), _OLDEST)
        ]
        return Load(capacity.trials, capacity.shortage, capacity.busy, loop_lag_s, oldest)

    def _report(self, load: Load | None = None) -> bytes:
        replies = list(chain.from_iterable(self._house.replies.values()))
        report = Report(self._quota.report(), self._rows, self._errors, replies, self._stop_reason, load)
        self._house.replies.clear()
        self._rows, self._errors = [], []
        self._due.clear()
        if self._gathering:
            self._gathering.cancel()
            self._gathering = None
        data = _encode(report)
        for secret in self._secrets:  # a tool or a model may repeat one; stars of its length keep the encoding whole
            data = data.replace(secret, b"*" * len(secret))
        return data

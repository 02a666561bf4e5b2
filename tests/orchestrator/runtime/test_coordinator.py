"""The real coordinator and store, with workers that answer at once and die on cue."""

import asyncio
import tracemalloc
from collections import Counter
from contextlib import nullcontext

import msgspec
import pytest

import rollmill
from rollmill.cluster.link import WorkerLost
from rollmill.runtime import launch
from rollmill.store import recorder
from rollmill.sweep.load import load_sweep
from rollmill.sweep.planner import make_plan
from rollmill_workers.frames import Packed
from rollmill_workers.messages import JournalEntry, Orders, Report
from rollmill_workers.quota.messages import QuotaReport
from rollmill_workers.rows import Row
from rollmill_workers.trial.events import Opening, pack
from tests.support.counter import outcomes, write_sweep


class Fleet:
    shared, workers, processes = False, 1, 4

    def __init__(self, job, deadly=None, messages=b"[]"):
        self.job, self.deadly, self.messages, self.leased = job, deadly, messages, Counter()

    def link(self, worker_id, job):
        return Link(self)

    async def refresh(self, progress, cores):
        pass


class Link:
    """The deadly task gets one reply, and then kills its worker without leaving a trace."""

    def __init__(self, fleet):
        self.fleet, self.doomed = fleet, False

    async def exchange(self, message):
        await asyncio.sleep(0)
        if self.doomed:
            raise WorkerLost("it died")
        fleet, report = self.fleet, Report(QuotaReport())
        for lease in msgspec.msgpack.decode(message, type=Orders).leases:
            fleet.leased[lease.task_id] += not lease.script
            if lease.task_id == fleet.deadly and not lease.script:
                self.doomed = True
                entries = msgspec.msgpack.encode([JournalEntry(lease.trial_id, 0, pack(Opening(0, [])))])
                report.entries = Packed.of([lease.trial_id], entries, compress=True)
            else:
                cell = fleet.job.cells[lease.cell]
                trial = {"trial_id": lease.trial_id, "task_id": lease.task_id, "repeat": lease.repeat}
                result = {"reward": 1, "passed": True, "stop_reason": "", "messages": fleet.messages}
                report.rows.append(Row(suite=cell.suite, arm=cell.arm, factors={}, **trial, **result))
        return msgspec.msgpack.encode(report)

    async def call(self, function, *arguments):
        return await asyncio.to_thread(function, *arguments)

    async def suspects(self):
        return set()

    def recent(self):
        return ()

    async def start(self):
        pass

    async def close(self):
        pass

    def wake(self):
        pass


async def execute(monkeypatch, sweep, out, **behaviour):
    plan = make_plan(load_sweep(sweep))
    fleet = Fleet(plan.job, **behaviour)
    tracemalloc.reset_peak()
    monkeypatch.setattr(launch, "open_fleet", lambda *_: nullcontext(fleet))
    return fleet, await asyncio.wait_for(launch.execute(plan, str(out)), 120)


@pytest.mark.parametrize("budget", [None, 100])
async def test_a_trial_that_kills_without_a_trace_is_requeued_a_bounded_number_of_times(
    tmp_path, model, monkeypatch, budget
):
    models = {"m": {"price": {"input": 1, "output": 1}}}
    sweep = write_sweep(tmp_path, model, models=models, run={"budget_usd": budget, "concurrency": 2})
    fleet, outcome = await execute(monkeypatch, sweep, tmp_path / "run", deadly="t1")
    errors = rollmill.open(tmp_path / "run").errors.to_table(columns=["task_id", "kind"]).to_pylist()
    assert (errors, fleet.leased["t1"]) == ([{"task_id": "t1", "kind": "crash"}], 7)
    assert (outcome.reason, len(outcomes(tmp_path / "run"))) == ("1 ended in an error", 5)


async def test_the_drivers_memory_does_not_grow_with_the_run(tmp_path, model, monkeypatch):
    monkeypatch.setattr(recorder, "SHARD_BYTES", 1 << 20)
    monkeypatch.setattr(recorder, "_BACKLOG_BYTES", 1 << 20)
    sweep = write_sweep(tmp_path, model, tasks=10, repeats=200, run={"concurrency": 10})
    await execute(monkeypatch, write_sweep(tmp_path / "warm", model), tmp_path / "imports")
    tracemalloc.start()
    try:
        _, outcome = await execute(monkeypatch, sweep, tmp_path / "run", messages=b"1" * 50_000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert outcome.complete and peak < 2000 * 50_000 / 5

"""The real coordinator and store, with workers that answer at once and die on cue."""

import asyncio
import tracemalloc
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import msgspec
import pytest
from structlog.testing import capture_logs

import rollmill
from rollmill.cluster.link import WorkerLost
from rollmill.runtime import launch
from rollmill.runtime.stored import unreported_usd
from rollmill.store import recorder
from rollmill.sweep.load import load_sweep
from rollmill.sweep.planner import make_plan
from rollmill_workers.frames import Packed
from rollmill_workers.messages import JournalEntry, Orders, Report, Stored
from rollmill_workers.models.turn import Turn, Usage
from rollmill_workers.quota.messages import QuotaReport
from rollmill_workers.rows import Row
from rollmill_workers.trial.events import AGENT, ModelCall, Opening, pack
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


def reply(number):
    return pack(ModelCall(AGENT, number, Turn("", [], "stop", Usage(), cost_usd=1.0, latency_s=number / 7)))


class Spender(Link):
    """It reports one reply of $1, and dies with two more written ahead, one of them twice."""

    async def exchange(self, message):
        leases = msgspec.msgpack.decode(message, type=Orders).leases
        if self.doomed or not leases or leases[0].script or leases[0].stored:
            return await super().exchange(message)
        self.doomed, trial_id = True, leases[0].trial_id
        events = [pack(Opening(0, [])), *map(reply, (1, 2, 3))]
        self.written = [JournalEntry(trial_id, at, events[at]) for at in (0, 1, 2, 2, 3)]
        entries = Packed.of([trial_id], msgspec.msgpack.encode(self.written[:2]), compress=False)
        return msgspec.msgpack.encode(Report(QuotaReport(spent_usd=1.0), entries=entries))

    def recent(self):
        return self.written


async def test_a_lost_worker_is_logged_and_its_replies_are_counted_once(tmp_path, model, monkeypatch):
    monkeypatch.setattr(Fleet, "link", lambda fleet, *_: Spender(fleet))
    with capture_logs() as lines:
        _, outcome = await execute(monkeypatch, write_sweep(tmp_path, model, tasks=1), tmp_path / "run")
    assert outcome.complete and float((tmp_path / "run" / "spend.json").read_text()) == 3
    lost = [(line["event"], line["reason"], line["trials"]) for line in lines if "lost" in line["event"]]
    assert lost == [("a worker was lost, and its trials go on elsewhere", "it died", 1)]


def test_a_lost_workers_reused_replies_cost_nothing():
    assert unreported_usd(SimpleNamespace(fork=None), Stored("reuse", [reply(1)]), [], [reply(1), reply(2)]) == 1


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

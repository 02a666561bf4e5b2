"""Leases that workers hold in reserve: each trial still runs once, within the same limits."""

import asyncio
import random
from collections import Counter

import msgspec
import pytest

import rollmill
from rollmill.cluster.link import WorkerLost
from rollmill.reducer.stopping import StoppingRule
from rollmill.runtime.breaker import WINDOW
from rollmill.runtime.schedule import Schedule, lease_for
from rollmill.runtime.worker_state import WorkerState
from rollmill.sweep.load import load_sweep
from rollmill.sweep.planner import make_plan
from rollmill_envs.errors import InputError
from rollmill_workers.host.outbox import Outbox
from rollmill_workers.host.spares import Spares
from rollmill_workers.host.worker import Worker
from rollmill_workers.messages import Orders, Report
from rollmill_workers.quota.messages import QuotaReport
from rollmill_workers.rows import Row
from tests.orchestrator.runtime.test_coordinator import Fleet, Link, execute
from tests.support.counter import outcomes, write_sweep

CONCURRENCY = 12


class Chancy(Link):
    """Its trials end at random, and so may it. Those of a model named `slow` end only when no other is left."""

    def __init__(self, fleet):
        super().__init__(fleet)
        self.spares, self.live = Spares(fleet.job.model_groups), []

    def start_trial(self, lease):
        self.live.append(lease)
        self.fleet.live.add(lease.trial_id)
        assert len(self.fleet.live) <= CONCURRENCY

    def is_slow(self, lease):
        return self.fleet.job.cells[lease.cell].agent.alias == "slow" and not lease.script

    async def exchange(self, message):
        await asyncio.sleep(0)
        fleet, orders = self.fleet, msgspec.msgpack.decode(message, type=Orders)
        outbox, rng = Outbox(compress=False), fleet.rng
        for lease in (*orders.leases, *self.spares.add(orders.spares)):
            self.start_trial(lease)
        for _ in range(rng.randrange(20)):
            if may_end := [lease for lease in self.live if not (self.is_slow(lease) and fleet.quick_left)]:
                self.live.remove(lease := rng.choice(may_end))
                fleet.live.remove(lease.trial_id)
                fleet.quick_left -= bool(fleet.quick_left and not lease.script)
                row = Row(**lease.columns(fleet.job.cells[lease.cell]), reward=1.0, passed=True, stop_reason="")
                fleet.scored += [row.trial_id] * (not lease.script)
                outbox.add(row, packed=not lease.script)
                if successor := self.spares.after(lease):
                    self.start_trial(successor)
                    fleet.spares_used += 1
        if fleet.deaths and self.spares.started:
            fleet.deaths -= 1
            fleet.live -= {lease.trial_id for lease in self.live}
            raise WorkerLost("its node is out of reach", "node_lost")
        report = Report(QuotaReport(), outbox.rows, started=self.spares.report())
        report.packed_rows, report.scores = await outbox.take_packed()
        return msgspec.msgpack.encode(report)


@pytest.fixture
def chancy(monkeypatch):
    def use(seed, **settings):
        defaults = {"rng": random.Random(seed), "live": set(), "spares_used": 0, "deaths": 0, "quick_left": 0}
        defaults["scored"] = []
        for name, value in (defaults | settings | {"link": lambda fleet, *_: Chancy(fleet)}).items():
            monkeypatch.setattr(Fleet, name, value, raising=False)

    return use


@pytest.mark.parametrize("seed", range(4))
async def test_each_trial_gets_one_row_whichever_spares_are_used_or_lost(tmp_path, model, monkeypatch, chancy, seed):
    chancy(seed, workers=1 + seed, deaths=5)
    sweep = write_sweep(tmp_path, model, repeats=100, run={"concurrency": CONCURRENCY})
    fleet, outcome = await execute(monkeypatch, sweep, tmp_path / "run")
    rows = Counter((row["task_id"], row["repeat"]) for row in outcomes(tmp_path / "run"))
    assert outcome.complete and (len(rows), max(rows.values())) == (600, 1)
    assert fleet.spares_used and not fleet.deaths and not fleet.live


@pytest.fixture
def starts(monkeypatch):
    """For each trial that starts: its cell, the live trials of the slow model, and the quick ones that are left."""
    seen, links, start_trial = [], set(), Chancy.start_trial

    def note(link, lease):
        start_trial(link, lease)
        links.add(link)
        if not lease.script:
            slow = sum(one.is_slow(live) for one in links for live in one.live)
            seen.append((lease.cell, slow, link.fleet.quick_left))

    monkeypatch.setattr(Chancy, "start_trial", note)
    return seen


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("quick", [["a"], ["a", "b"]])
async def test_stuck_models_never_get_the_slots_of_quick_ones(
    tmp_path, model, monkeypatch, chancy, starts, workers, quick
):
    chancy(workers, quick_left=250 * len(quick), workers=workers)
    matrix = {"agent.model": [*quick, "slow"]}
    sweep = write_sweep(tmp_path, model, repeats=100, matrix=matrix, run={"concurrency": CONCURRENCY})
    fleet, outcome = await execute(monkeypatch, sweep, tmp_path / "run")
    most_slow = max(slow for _, slow, quick_left in starts if quick_left)
    assert outcome.complete and fleet.spares_used and most_slow <= CONCURRENCY // (len(quick) + 1)


async def test_models_that_outnumber_the_slots_take_turns(tmp_path, model, monkeypatch, chancy, starts):
    chancy(0)
    sweep = write_sweep(tmp_path, model, repeats=20, matrix={"agent.model": list("abcd")}, run={"concurrency": 2})
    await execute(monkeypatch, sweep, tmp_path / "run")
    assert {cell for cell, _, _ in starts[:8]} == {cell for cell, _, _ in starts[100:200]} == {0, 1, 2, 3}


async def test_stop_early_looks_only_at_whole_repeats(tmp_path, model, monkeypatch, chancy):
    chancy(0, workers=3)
    look, whole = StoppingRule.look, []
    monkeypatch.setattr(StoppingRule, "look", lambda rule: (whole.append(len(Fleet.scored) / rule.repeats), look(rule)))
    matrix, run = {"agent.model": ["a", "b"]}, {"concurrency": CONCURRENCY}
    sweep = write_sweep(tmp_path, model, tasks=60, repeats=4, matrix=matrix, run=run, stop_early=True)
    fleet, outcome = await execute(monkeypatch, sweep, tmp_path / "run")
    assert outcome.complete and fleet.spares_used and set(whole) == {120}


def test_unused_spares_wait_again_in_order_and_leave_the_breakers_test(tmp_path, model):
    plan = make_plan(load_sweep(write_sweep(tmp_path, model, repeats=100)))
    schedule, plain = Schedule(plan, {}), Schedule(plan, {})
    in_order = list(iter(lambda: plain.take(lambda _: True), None))
    for _ in range(WINDOW):
        lease = schedule.take(lambda _: True)
        schedule.ended(lease, lease.failed(plan.job.cells[0], "agent", "it broke"))
    live, spares = schedule.take(lambda _: True), schedule.take_spares(0, 500)
    assert (len(spares), schedule.remaining) == (WINDOW - 1, 0)
    schedule.settle_spares(spares[:9], spares[9:])
    assert schedule.remaining == 600 - WINDOW - 10
    assert [live, *spares[:9], *iter(lambda: schedule.take(lambda _: True), None)] == in_order[WINDOW : 2 * WINDOW]


def test_a_worker_without_trials_holds_no_spares_that_would_be_lost_when_the_others_finish(tmp_path, model):
    schedule = Schedule(make_plan(load_sweep(write_sweep(tmp_path, model))), {})
    lease = schedule.take(lambda _: True)
    empty = WorkerState("empty", None, False, scored=Counter([0]))
    busy = WorkerState("busy", None, False, {lease.trial_id: lease}, scored=Counter([0]))
    for worker in (empty, busy):
        worker.take_spares(schedule)
    assert busy.spares and not empty.spares


async def test_a_budget_admits_each_trial_as_it_starts(tmp_path, model, monkeypatch, chancy):
    chancy(0)
    run = {"budget_usd": 1000, "concurrency": CONCURRENCY}
    sweep = write_sweep(tmp_path, model, repeats=20, models={"m": {"price": {"input": 1, "output": 1}}}, run=run)
    fleet, outcome = await execute(monkeypatch, sweep, tmp_path / "run")
    assert outcome.complete and not fleet.spares_used


def test_a_real_worker_stays_within_its_concurrency_and_passes_on_no_context(tmp_path, model, monkeypatch):
    used, report = [], Spares.report
    monkeypatch.setattr(Spares, "report", lambda spares: used.extend(spares.started) or report(spares))
    start, live = Worker._start, []
    monkeypatch.setattr(Worker, "_start", lambda one, trial: (start(one, trial), live.append(len(one._trials))))
    (agent := tmp_path / "agent.py").write_text(
        "from contextvars import ContextVar\n"
        "seen = ContextVar('seen', default=False)\n"
        "async def agent(trial):\n"
        "    assert not seen.get()\n"
        "    seen.set(True)\n"
    )
    sweep = write_sweep(
        tmp_path, model, repeats=50, agent={"model": "m", "strategy": str(agent)}, run={"concurrency": 4}
    )
    rows = rollmill.run(sweep, out=tmp_path / "run", quiet=True).trials.to_table().to_pylist()
    assert len({row["trial_id"] for row in rows}) == len(rows) == 300
    assert {row["stop_reason"] for row in rows} == {"finished"} and used and max(live) == 4


async def test_a_spare_whose_task_differs_on_the_worker_is_refused_at_once(tmp_path, model):
    plan = make_plan(load_sweep(write_sweep(tmp_path, model, run={"workers": 1})))
    worker, spare = Worker(plan.job), lease_for(plan, 0, "t0", 0)
    spare.task_hash = "another"
    with pytest.raises(InputError, match="differs on a worker"):
        await worker.exchange(msgspec.msgpack.encode(Orders(spares=[spare])))
    await worker.close()

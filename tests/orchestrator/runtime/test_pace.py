"""How arms share a tight budget, and what a run says of the time that it needs."""

from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

import rollmill
from rollmill.quota.budget import Budget
from rollmill.runtime import tally
from rollmill.runtime.estimate import estimate
from rollmill.runtime.schedule import lease_for
from rollmill.spend import Ledger
from rollmill.sweep.load import load_sweep
from rollmill.sweep.planner import make_plan
from rollmill_workers.messages import Score
from tests.support.counter import write_sweep

PRICED = {name: {"price": {"input": 2, "output": 10}} for name in ("first", "second")}
BOTH = {"agent.model": list(PRICED)}


def test_a_guess_that_exceeds_the_budget_keeps_no_arm_out(tmp_path, model):
    job = make_plan(load_sweep(write_sweep(tmp_path, model, models=PRICED, matrix=BOTH, agent={}))).job
    budget = Budget(job, 0.1, Ledger())
    assert [budget.admit(0), budget.admit(0), budget.admit(1)] == [True, False, False]
    budget.trial_ended(0, 0.001, True)
    assert [budget.admit(0), budget.admit(1), budget.admit(1)] == [True, True, False]
    budget.trial_ended(1, 0.001, True)
    assert budget.admit(0) and budget.admit(1)


@pytest.mark.parametrize("max_tokens, is_slowed", [(None, True), (16, False)])
async def test_a_budget_that_allows_few_calls_at_once_is_named(tmp_path, model, max_tokens, is_slowed):
    agent = {"model": "first", "max_steps": 4} | ({"max_tokens": max_tokens} if max_tokens else {})
    sweep = write_sweep(tmp_path, model, repeats=4, models=PRICED, agent=agent, run={"budget_usd": 3})
    assert (await estimate(make_plan(load_sweep(sweep)))).bottleneck.startswith("run.budget_usd") == is_slowed
    with capture_logs() as lines:
        assert (await rollmill.run_async(sweep, out=tmp_path / "run", quiet=True)).complete
    assert sum("lets only about 2 calls run at once" in line["event"] for line in lines) == is_slowed


def test_the_time_left_is_that_of_the_slowest_model(tmp_path, model, monkeypatch):
    plan, now = make_plan(load_sweep(write_sweep(tmp_path, model, tasks=100, matrix=BOTH, agent={}))), [0.0]
    monkeypatch.setattr(tally, "time", SimpleNamespace(monotonic=lambda: now[0], time=lambda: now[0]))
    totals = tally.Tally(plan, {})
    totals.progress.state = "running"
    assert totals.update(200).seconds_left is None
    for cell in [0] * 100 + [1] * 10:
        totals.count(cell, lease_for(plan, cell, "t0", 0).scored(plan.job.cells[cell], Score(1.0, True, None)))
    now[0] = 10.0
    progress = totals.update(90)
    assert (progress.trials_per_s, progress.seconds_left) == (11, 90)

"""The budget, through the real quota client and service on a fake clock."""

import asyncio
import random
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollmill.quota.budget import require_prices
from rollmill.quota.service import QuotaService
from rollmill.spend import Ledger
from rollmill_envs.errors import InputError
from rollmill_workers.models.turn import CallError, Remedy
from tests.support.budget_simulation import BAD_USAGE, PRICE, BudgetedRun, billed_share
from tests.support.quota_simulation import Server, Worker, cluster, job_of, simulate, simulated, spec_of

TRIAL_USD = 0.0018
"""About the mean for `BudgetedRun`."""


@pytest.mark.parametrize("max_tokens", [100, None])
@simulated
async def test_a_third_of_the_cost_buys_finished_trials(max_tokens):
    # The last trials may be cut off, whatever the budget, and one long trial costs as much as four of the mean.
    run = BudgetedRun(Server(), budget := 200 * TRIAL_USD, trials=600, max_tokens=max_tokens)
    progress, _ = await run.play()
    assert 0.95 * budget <= run.scored_usd and run.server.billed_usd <= budget
    assert run.stored.total_usd == pytest.approx(run.server.billed_usd) and not progress.estimate_note
    assert min(later - at for at, later in pairwise(run.written_at)) >= 1


@pytest.mark.parametrize("seed", range(6))
def test_the_bill_stays_under_the_cap_through_kills_long_replies_and_bad_usage(seed):
    assert simulate(lambda: billed_share(disturbed=True), seed) <= 1


@pytest.mark.parametrize("seed", range(2))
def test_an_undisturbed_run_with_long_replies_uses_its_budget(seed):
    assert 0.95 <= simulate(lambda: billed_share(disturbed=False), seed) <= 1


@settings(max_examples=12)
@given(
    seed=st.integers(0, 999),
    budget=st.sampled_from([0.0001, 0.002, 0.01, 0.08]),
    workers=st.integers(1, 5),
    max_tokens=st.sampled_from([None, 100, 4000]),
    failing=st.sampled_from([0, 0.2]),
    limits=st.sampled_from([{}, {"rpm": 600, "max_in_flight": 2}]),
)
def test_no_budget_is_exceeded_and_none_hangs(seed, budget, workers, max_tokens, failing, limits):
    async def main():
        server = Server()
        cut = CallError("cut", Remedy.RETRY, billable=True)
        server.fault = lambda *_: cut if random.random() < failing else None
        run = BudgetedRun(server, budget, workers=workers, max_tokens=max_tokens, limits=limits)
        await asyncio.wait_for(run.play(), 300)
        assert server.billed_usd <= budget

    simulate(main, seed)


@simulated
async def test_an_ample_budget_holds_no_trial_back():
    run = BudgetedRun(Server(latency=2), 1000, trials=200)
    await run.play()
    assert len(run.scored) == 200 and run.server.peak >= 190


@pytest.mark.parametrize("limits", [{}, {"max_in_flight": 2}])
@simulated
async def test_workers_take_turns_when_the_reserve_is_too_small_for_all(limits):
    job = job_of(spec_of(price=PRICE, limits=limits), budget_usd=1)
    workers = cluster(job, Server(latency=0.5), [5] * 6)
    await asyncio.sleep(30)
    assert all(worker.replies for worker in workers)


@simulated
async def test_earlier_resumes_count():
    run = BudgetedRun(Server(), 1.02, spent_usd=1, max_tokens=100)
    await run.play()
    assert run.scored and run.server.billed_usd <= 0.02
    await (run := BudgetedRun(Server(), 1, spent_usd=1)).play()
    assert not run.scored


@simulated
async def test_a_call_that_could_cost_more_than_the_budget_stops_the_run_with_the_reason():
    run = BudgetedRun(Server(), 0.01, max_tokens=10_000)
    _, reason = await asyncio.wait_for(run.play(), 2)
    assert "could cost $0.04" in reason and not run.server.calls


@simulated
async def test_a_reply_cut_short_to_fit_the_budget_is_never_scored():
    run = BudgetedRun(Server(output=(5000, 5000)), 0.01)
    _, reason = await run.play()
    assert len(run.server.calls) == 1 and run.server.billed_usd <= 0.01
    assert "used up" in reason and not run.scored


@pytest.mark.parametrize("usage", BAD_USAGE)
@simulated
async def test_a_reply_without_credible_usage_is_charged_its_reservation_as_an_estimate(usage):
    run = BudgetedRun(Server(output=(1000, 1000)), 0.1, max_tokens=1000)
    run.server.reported = lambda _: usage
    progress, _ = await run.play()
    assert 0.07 < run.server.billed_usd <= run.stored.total_usd <= 0.1 and not run.stored.reported_usd
    assert progress.estimated_usd == progress.spent_usd and "usage" in progress.estimate_note


@simulated
async def test_what_a_dead_worker_held_is_an_estimate_and_an_idle_one_holds_nothing():
    job, ledger = job_of(spec_of(price=PRICE, max_tokens=1000), budget_usd=10), Ledger()
    service, server = QuotaService(job, ledger, shared=False), Server()
    done, doomed = Worker("done", job, service, server), Worker("doomed", job, service, server)
    await done.trial(3)
    await done.stop()
    assert ledger.reported_usd == pytest.approx(server.billed_usd) and not ledger.estimated_usd
    doomed.keep_busy(5)
    await asyncio.sleep(1.2)
    await doomed.die()
    assert ledger.reported_usd < server.billed_usd < ledger.spent_usd < 0.3


@pytest.mark.parametrize(("budget", "trials", "most_lost"), [(2, 1000, 0.2), (1000, 5, 1)])
@simulated
async def test_a_kill_costs_at_most_a_tenth_of_the_budget_and_less_with_few_calls(budget, trials, most_lost):
    run = BudgetedRun(Server(latency=0.5), budget, trials=trials)
    await run.play(kill_at_usd=0.001)
    assert run.server.billed_usd < run.stored.total_usd <= run.server.billed_usd + most_lost


def test_a_budget_needs_a_price_for_every_model():
    require_prices(job_of(spec_of()))
    require_prices(job_of(spec_of(price=PRICE), budget_usd=1))
    with pytest.raises(InputError, match=r"models\.unknown\.price"):
        require_prices(job_of(spec_of(price=PRICE), spec_of("unknown"), budget_usd=1))

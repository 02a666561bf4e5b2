"""The budget, through the real quota client and service on a fake clock."""

import asyncio
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollmill.quota.budget import require_prices
from rollmill.quota.service import QuotaService
from rollmill.spend import Ledger
from rollmill_envs.errors import InputError
from rollmill_workers.models.turn import CallError, Remedy
from rollmill_workers.settings import Price
from tests.support.quota_simulation import Server, Worker, job_of, simulate, simulated, spec_of

PRICE = Price(input=1, output=4)
TRIAL_USD = 0.0018
"""About the mean for `sweep`."""


async def sweep(server, budget_usd, *, trials=300, workers=3, spent_usd=0.0, **spec):
    """Start every trial that the service admits, as the coordinator does. Give the service and the scored replies."""
    job = job_of(spec_of(price=PRICE, **spec), budget_usd=budget_usd)
    service = QuotaService(job, spent_usd, shared=False)
    hosts = [Worker(f"w{index}", job, service, server) for index in range(workers)]
    live, scored = set(), []
    while not service.stop_reason:
        while trials and service.admit(0):
            trials -= 1
            live.add(asyncio.create_task(random.choice(hosts).trial(random.choice([1, 2, 3, 4, 5, 15]))))
        if not live:
            break
        await asyncio.sleep(0.05)
        ended = [trial for trial in live if trial.done()]
        for host in hosts if ended else ():  # results travel with a report
            host.wake()
        await asyncio.sleep(0.01)
        assert spent_usd + server.billed_usd <= service.committed_usd + 1e-9 <= max(spent_usd, budget_usd) + 2e-9
        for trial in ended:
            live.remove(trial)
            scored.append(trial.result())
            service.trial_ended(0, sum(turn.cost_usd for turn in scored[-1]), True)
    return service, scored


def cost(scored):
    return sum(turn.cost_usd for trial in scored for turn in trial)


@pytest.mark.parametrize("max_tokens", [100, None])
@simulated
async def test_a_third_of_the_cost_buys_finished_trials(max_tokens):
    server, budget = Server(), 100 * TRIAL_USD
    _, scored = await sweep(server, budget, max_tokens=max_tokens)
    assert 0.95 * budget <= cost(scored) and server.billed_usd <= budget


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
        await asyncio.wait_for(sweep(server, budget, workers=workers, max_tokens=max_tokens, limits=limits), 300)
        assert server.billed_usd <= budget

    simulate(main, seed)


@simulated
async def test_an_ample_budget_holds_no_trial_back():
    server = Server(latency=2)
    _, scored = await sweep(server, 1000, trials=200)
    assert len(scored) == 200 and server.peak >= 190


@simulated
async def test_earlier_resumes_count():
    server = Server()
    _, scored = await sweep(server, 1.02, spent_usd=1, max_tokens=100)
    assert scored and server.billed_usd <= 0.02
    assert not (await sweep(server, 1, spent_usd=1))[1]


@simulated
async def test_a_call_that_could_cost_more_than_the_budget_stops_the_run_with_the_reason():
    server = Server()
    service, _ = await asyncio.wait_for(sweep(server, 0.01, max_tokens=10_000), 2)
    assert service.out_of_money and "could cost $0.04" in service.stop_reason and not server.calls


@simulated
async def test_a_reply_cut_short_to_fit_the_budget_is_never_scored():
    server = Server(output=(5000, 5000))
    service, scored = await sweep(server, 0.01)
    assert len(server.calls) == 1 and server.billed_usd <= 0.01
    assert service.out_of_money and not scored


@simulated
async def test_what_a_dead_worker_held_counts_as_spent_and_an_idle_one_holds_nothing():
    job = job_of(spec_of(price=PRICE, max_tokens=1000), budget_usd=10)
    service, server = QuotaService(job, Ledger(), shared=False), Server()
    done, doomed = Worker("done", job, service, server), Worker("doomed", job, service, server)
    await done.trial(3)
    await done.stop()
    assert service.committed_usd == pytest.approx(server.billed_usd)
    doomed.keep_busy(5)
    await asyncio.sleep(1.2)
    await doomed.die()
    assert server.billed_usd < service.committed_usd < 0.3


@pytest.mark.parametrize("budget", [0.05, 2])
@pytest.mark.parametrize("output", [(20, 80), (300, 300)])
@simulated
async def test_a_crash_forfeits_what_calls_could_have_cost_by_then_and_not_their_reservations(budget, output):
    job = job_of(spec_of(price=PRICE), budget_usd=budget)
    service, server = QuotaService(job, Ledger(), shared=False), Server(output=output)
    doomed = Worker("doomed", job, service, server)
    doomed.keep_busy(50)
    while doomed.replies < 3 or server.billed_usd < budget / 10:
        await asyncio.sleep(0.003)
        assert server.billed_usd <= service.committed_usd
    await asyncio.sleep(0.05)
    await doomed.die()
    assert server.billed_usd <= service.committed_usd < 0.75 * budget


@simulated
async def test_a_first_call_that_breaks_does_not_take_the_whole_budget():
    server = Server()
    server.fault = lambda *_: CallError("cut", Remedy.RETRY, billable=True) if len(server.calls) == 1 else None
    _, scored = await sweep(server, 0.06)
    assert cost(scored) >= 0.8 * 0.06 and server.billed_usd <= 0.06


def test_a_budget_needs_a_price_for_every_model():
    require_prices(job_of(spec_of()))
    require_prices(job_of(spec_of(price=PRICE), budget_usd=1))
    with pytest.raises(InputError, match=r"models\.unknown\.price"):
        require_prices(job_of(spec_of(price=PRICE), spec_of("unknown"), budget_usd=1))

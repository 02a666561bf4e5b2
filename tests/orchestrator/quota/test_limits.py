"""Declared limits, through the real quota client and service on a fake clock."""

import asyncio
import random
import time
from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollmill.progress import Progress
from rollmill.quota.authority import Authority
from rollmill.quota.service import QuotaService
from rollmill.quota.shares import Shares
from rollmill.spend import Ledger
from rollmill_workers.models.turn import CallError, Remedy
from rollmill_workers.quota.messages import Ask
from tests.support.quota_simulation import Server, Worker, cluster, job_of, simulate, simulated, spec_of
from tests.support.rate_limiters import LIMITERS, SlidingWindow

UNEVEN = [200, 40, 10, 2]


@pytest.mark.parametrize(("limiter", "per_s"), [("fixed", 100), ("sliding", 100), ("sliding", 3), ("sliding", 1)])
@simulated
async def test_uneven_workers_fill_a_request_quota_and_none_is_refused(limiter, per_s):
    server = Server(LIMITERS[limiter](per_s))
    workers = cluster(job_of(spec_of(limits={"rpm": 60 * per_s})), server, UNEVEN)
    await asyncio.sleep(20)
    assert server.rate() >= 0.97 * per_s
    assert not server.refused
    assert all(worker.replies for worker in workers)
    if per_s == 100:
        assert workers[0].replies > 3 * workers[1].replies > 6 * workers[2].replies
        times = [at for at, _ in server.accepted]
        assert min(later - at for at, later in zip(times, times[25:], strict=False)) > 0.1
        assert sum(worker.exchanges for worker in workers) < len(times) / 8


@pytest.mark.parametrize("limiter", ["fixed", "sliding"])
@simulated
async def test_uneven_workers_fill_a_token_quota(limiter):
    server = Server(LIMITERS[limiter](20_000), tokens=True)
    cluster(job_of(spec_of(limits={"tpm": 1_200_000})), server, UNEVEN, turns=3)
    await asyncio.sleep(15)
    assert server.rate() >= 0.95 * 20_000
    assert server.refused_share < 0.01


@pytest.mark.parametrize(("kind", "per_call"), [("input_tpm", 100), ("output_tpm", 50), ("tpm", 150)])
@simulated
async def test_each_token_limit_counts_its_own_tokens(kind, per_call):
    server = Server()
    cluster(job_of(spec_of(limits={kind: 60 * 20 * per_call})), server, [20, 20])
    await asyncio.sleep(15)
    assert server.rate(start=time.monotonic() - 10) == pytest.approx(19.5, rel=0.06)


@simulated
async def test_calls_of_many_seconds_worth_of_tokens_go_one_by_one():
    server = Server(tokens=True)
    workers = cluster(job_of(spec_of(limits={"tpm": 30_000})), server, [3, 3, 3], size=20_000)
    await asyncio.sleep(120)
    gaps = [later - at for (at, _), (later, _) in pairwise(server.accepted)]
    assert len(gaps) >= 10 and min(gaps) > 10 and max(gaps) < 11.5
    assert all(worker.replies for worker in workers)


@simulated
async def test_a_prompt_over_a_minutes_tokens_fails_at_once_and_holds_up_nobody():
    (worker,) = cluster(job_of(spec_of(limits={"tpm": 6000})), Server(), [0])
    with pytest.raises(CallError, match="whole minute") as caught:
        await asyncio.wait_for(worker.trial(size=100_000), 1)
    assert caught.value.remedy is Remedy.FAIL_ATTEMPT
    assert await asyncio.wait_for(worker.trial(), 1)


@pytest.mark.parametrize("slots", [1, 3, 20])
@simulated
async def test_calls_in_flight_stay_at_their_limit_and_every_worker_gets_a_turn(slots):
    server = Server(latency=0.5)
    workers = cluster(job_of(spec_of(limits={"max_in_flight": slots})), server, UNEVEN)
    await asyncio.sleep(30)
    assert server.peak == slots
    assert server.rate() >= 0.85 * slots / 0.5
    assert all(worker.replies for worker in workers)


@settings(max_examples=10)
@given(
    limits=st.fixed_dictionaries(
        {"rpm": st.sampled_from([60, 150, 600]), "max_in_flight": st.integers(1, 4)},
        optional={"tpm": st.sampled_from([20_000, 200_000])},
    ),
    model_limits=st.fixed_dictionaries({}, optional={"rpm": st.just(90), "max_in_flight": st.integers(1, 2)}),
    loads=st.lists(st.integers(1, 6), min_size=1, max_size=6),
)
def test_any_mix_of_tight_limits_holds_and_finishes(limits, model_limits, loads):
    async def main():
        server = Server(SlidingWindow(limits["rpm"] // 60), latency=0.3)
        job = job_of(spec_of(limits=limits, model_limits=model_limits), spec_of("other", limits=limits))
        workers = cluster(job, server, [0] * len(loads))
        trials = [worker.trial(2, n % 2) for worker, load in zip(workers, loads, strict=True) for n in range(load)]
        await asyncio.wait_for(asyncio.gather(*trials), 5 + 4 * len(trials))
        assert server.peak <= limits["max_in_flight"]
        assert limits["rpm"] == 150 or not server.refused  # 2.5 a second is enforced here as 2

    simulate(main)


@simulated
async def test_a_slow_model_holds_up_neither_its_endpoint_nor_another():
    limits = {"rpm": 3000}
    specs = spec_of("slow", limits, {"rpm": 300}), spec_of("fast", limits), spec_of("free", endpoint_name="other")
    server = Server(latency=0.1)
    workers = cluster(job_of(*specs), server, [500, 20])
    workers[1].keep_busy(30, model=1)
    workers[0].keep_busy(2, model=2)
    await asyncio.sleep(12)
    calls = Counter(name for at, name, *_ in server.calls if at > time.monotonic() - 10)
    rate = {name: count / 10 for name, count in calls.items()}
    assert rate == pytest.approx({"slow": 4.9, "fast": 44.3, "free": 19.3}, rel=0.08)


@simulated
async def test_trials_under_way_go_before_new_ones():
    (worker,) = cluster(job_of(spec_of(limits={"rpm": 600})), Server(), [0])
    trials = [asyncio.create_task(worker.trial(5)) for _ in range(100)]
    replies = await asyncio.wait_for(trials[0], 1)
    assert replies[0].queued_s < 0.1
    await asyncio.sleep(10)
    assert sum(trial.done() for trial in trials) >= 19


@pytest.mark.parametrize("limits", [{"rpm": 3000}, {"max_in_flight": 10}])
@simulated
async def test_a_dead_workers_share_returns(limits):
    server = Server(SlidingWindow(50 + 50 * ("rpm" not in limits)), latency=0.2)
    heavy, _ = cluster(job_of(spec_of(limits=limits)), server, [500, 30])
    await asyncio.sleep(3)
    await heavy.die()
    await asyncio.sleep(9)
    assert server.rate(start=time.monotonic() - 4) > 45
    assert not server.refused


@simulated
async def test_a_worker_that_is_cut_off_stops_and_comes_back_within_the_limit():
    server = Server(SlidingWindow(50))
    lost, other = cluster(job_of(spec_of(limits={"rpm": 3000})), server, [100, 30])
    await asyncio.sleep(3)
    lost.connected.clear()
    await asyncio.sleep(5)
    before = lost.replies, other.replies
    await asyncio.sleep(4)
    assert lost.replies == before[0] and other.replies - before[1] > 190
    lost.connected.set()
    await asyncio.sleep(4)
    assert lost.replies - before[0] > 80
    assert not server.refused


@simulated
async def test_a_new_authority_learns_what_workers_hold_before_it_grants_more():
    server = Server(SlidingWindow(50))
    workers = cluster(job_of(spec_of(limits={"rpm": 3000})), server, UNEVEN)
    await asyncio.sleep(3)
    endpoint = workers[0].service._endpoints["e"]
    endpoint._own = Authority()
    endpoint._own.declare(endpoint._sweep, endpoint._terms)
    await asyncio.sleep(5)
    assert server.rate() > 48 and not server.refused


@pytest.mark.parametrize(("other_key", "rate"), [("same", 20), ("different", 70)])
@simulated
async def test_sweeps_in_one_process_share_the_stricter_limit_of_one_key(other_key, rate):
    server = Server()
    cluster(job_of(spec_of(limits={"rpm": 3000}), keys={"e": "same"}), server, [30, 30])
    cluster(job_of(spec_of(limits={"rpm": 1200}), keys={"e": other_key}), server, [30])
    await asyncio.sleep(10)
    assert server.rate() == pytest.approx(rate, rel=0.04)


@pytest.mark.parametrize("limits", [{"rpm": 300}, {"tpm": 45_000}])
@simulated
async def test_one_trial_workers_keep_a_rate_between_them(limits):
    job, server = job_of(spec_of(limits=limits)), Server()
    service = QuotaService(job, Ledger(), shared=False)

    async def seat(name):
        for number in range(8):
            worker = Worker(f"{name} {number}", job, service, server)
            await worker.trial(2)
            await worker.stop()

    await asyncio.gather(*map(seat, range(8)))
    assert 3.5 < server.rate() < 5.3


@simulated
async def test_cancelled_calls_leave_nothing_behind():
    server = Server(latency=1)
    (worker,) = cluster(job_of(spec_of(limits={"max_in_flight": 5})), server, [0])
    for task in worker.keep_busy(50):
        asyncio.get_running_loop().call_later(random.randrange(97) / 50, task.cancel)
    await asyncio.sleep(3)
    traffic = worker.quota.report().endpoints["e"].models["m"]
    assert (traffic.in_flight, traffic.waiting) == (0, 0)
    await asyncio.wait_for(asyncio.gather(*(worker.trial() for _ in range(5))), 1.6)


@simulated
async def test_without_limits_nothing_waits_long_or_wakes_the_coordinator():
    server = Server(latency=60)
    (worker,) = cluster(job_of(spec_of()), server, [5000])
    await asyncio.sleep(0.007)
    assert server.in_flight
    await asyncio.sleep(1)
    assert (server.in_flight, worker.wakes) == (5000, 0)


@simulated
async def test_progress_shows_the_use_of_each_limit():
    job = job_of(spec_of(limits={"rpm": 600}, model_limits={"max_in_flight": 20}))
    (worker,) = cluster(job, Server(latency=1), [50])
    progress = Progress(arms=[])
    for _ in range(30):
        await asyncio.sleep(0.5)
        worker.service.fill(progress)
    assert progress.quota_use == pytest.approx({"e rpm": 0.98, "e m max_in_flight": 0.5}, abs=0.16)
    assert 35 < progress.waiting_for_quota < 45 and progress.calls > 140 and progress.tokens > 10_000


@given(st.integers(1, 40), st.lists(st.tuples(st.integers(0, 5), st.integers(0, 60), st.integers(1, 8)), max_size=60))
def test_shares_never_add_up_to_more_than_the_limit(capacity, asks):
    shares, units, may_use = Shares(capacity), {}, {}
    for now, (worker, want, call_units) in enumerate(asks):
        before = units.get(worker, 0)
        units[worker] = shares.divide(str(worker), Ask("", "tpm", before, 0, 1, want, call_units), True, now)
        may_use[worker] = max(before, units[worker])
        assert units[worker] >= 0 and sum(may_use.values()) <= capacity

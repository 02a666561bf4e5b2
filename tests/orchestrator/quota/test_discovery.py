"""Limits that nobody declared, on a fake clock."""

import asyncio
import random
import time

import pytest

from rollmill_workers.models.turn import CallError, Remedy
from tests.support.quota_simulation import Server, cluster, job_of, simulated, spec_of
from tests.support.rate_limiters import LIMITERS, Bucket, FixedWindow


@pytest.mark.parametrize("limiter", LIMITERS)
@pytest.mark.parametrize(("loads", "retry_after"), [([200, 40, 10, 2], None), ([16] * 4, 1)])
@simulated
async def test_an_undeclared_rate_is_found(limiter, loads, retry_after):
    server = Server(LIMITERS[limiter](50), retry_after=retry_after)
    cluster(job_of(spec_of()), server, loads)
    await asyncio.sleep(40)
    assert server.rate() >= 0.85 * 50
    assert server.refused_share <= 0.03


@pytest.mark.parametrize("limits", [{}, {"rpm": 3600}])
@pytest.mark.parametrize("lowered", [15, 0])
@simulated
async def test_the_rate_follows_a_lowered_limit_and_recovers(limits, lowered):
    server = Server(limiter := FixedWindow(60))
    cluster(job_of(spec_of(limits=limits)), server, [40, 40])
    await asyncio.sleep(6)
    limiter.per_s = lowered
    await asyncio.sleep(8)
    before = len(server.refused)
    await asyncio.sleep(8)
    assert len(server.refused) - before < 15
    assert server.rate(time.monotonic() - 8, time.monotonic()) >= 0.7 * lowered
    limiter.per_s = 60
    await asyncio.sleep(25)
    assert server.rate(time.monotonic() - 5, time.monotonic()) >= 0.8 * 60


@simulated
async def test_constant_refusals_with_a_long_retry_after_do_not_freeze_the_limiter():
    server = Server(slots=5, retry_after=30, latency=0.5)
    cluster(job_of(spec_of()), server, [100])
    await asyncio.sleep(40)
    assert server.rate() > 0.6 * 10 and server.refused_share < 0.1
    server.slots = 100
    await asyncio.sleep(25)
    assert server.peak > 50


@pytest.mark.parametrize("chance", [0.03, 0.2])
@simulated
async def test_refusals_that_come_at_any_rate_do_not_choke_the_run(chance):
    server = Server(latency=0.4)
    server.fault = lambda *_: CallError("429", Remedy.SLOW_DOWN) if random.random() < chance else None
    cluster(job_of(spec_of()), server, [8] * 4)
    await asyncio.sleep(40)
    unhindered = 32 / (0.4 + 0.1 * chance)  # a refusal costs its own backoff
    assert server.rate() > 0.75 * unhindered
    assert server.rate(start=time.monotonic() - 20) > 0.9 * unhindered


@pytest.mark.parametrize(("loads", "latency"), [([4], 1), ([8, 8], 1), ([8] * 4, 0.6)])
@simulated
async def test_with_a_fifth_refused_at_random_no_15_s_after_the_first_run_at_under_half_the_rate(loads, latency):
    server, began = Server(latency=latency), time.monotonic()
    server.fault = lambda *_: CallError("429", Remedy.SLOW_DOWN) if random.random() < 0.2 else None
    cluster(job_of(spec_of()), server, loads)
    await asyncio.sleep(60)
    assert min(server.rate(began + at, began + at + 15) for at in range(15, 46)) > 0.5 * sum(loads) / (latency + 0.02)


@simulated
async def test_chance_refusals_do_not_keep_pausing_a_busy_worker():
    """In about 3 runs of 100 the first calls look just as they would at a low limit, which takes longer to undo."""

    async def seconds_to_full_rate(key):
        server, began = Server(latency=0.3), time.monotonic()
        server.fault = lambda *_: CallError("429", Remedy.SLOW_DOWN) if random.random() < 0.2 else None
        (worker,) = cluster(job_of(spec_of(), keys={"e": key}), server, [128])
        await asyncio.sleep(15)
        while server.rate(start=time.monotonic() - 4) <= 0.85 * 128 / 0.32:
            assert time.monotonic() - began < 60
            await asyncio.sleep(1)
        await worker.stop()
        return time.monotonic() - began

    for key in "abc":
        if await seconds_to_full_rate(key) < 16:
            return
    raise AssertionError("three runs in a row were held back for over 15 s")


@simulated
async def test_a_limit_in_the_headers_is_kept_before_any_refusal():
    class Telling(Server):
        def admit(self, limiter, amount, now):
            passed = super().admit(limiter, amount, now)
            self.headers = {
                "x-ratelimit-limit-tokens": "180000",
                "x-ratelimit-remaining-tokens": f"{limiter.level:.0f}",
                "x-ratelimit-reset-tokens": f"{60 - limiter.level / 3000:.1f}s",
            }
            return passed

    server = Telling(Bucket(3000, holds_s=60), tokens=True, latency=0.5)
    cluster(job_of(spec_of()), server, [40, 40])
    await asyncio.sleep(30)
    assert not server.refused
    assert server.rate(start=time.monotonic() - 10) == pytest.approx(3000, rel=0.06)


class Queueing(Server):
    """Serves eight calls at a time and queues the rest, whose clients give up after 8 s."""

    def __init__(self):
        super().__init__(latency=0.2)
        self._serving, self.timeouts = asyncio.Semaphore(8), []

    async def think(self):
        try:
            async with asyncio.timeout(8), self._serving:
                await super().think()
        except TimeoutError:
            self.timeouts.append(time.monotonic())
            raise CallError("no reply within 8 s", Remedy.RETRY) from None


@simulated
async def test_calls_in_flight_are_capped_at_a_server_that_queues():
    server = Queueing()
    workers = cluster(job_of(spec_of(timeouts={"idle": 8})), server, [400, 400])
    await asyncio.sleep(15)
    before = len(server.timeouts), sum(worker.replies for worker in workers)
    await asyncio.sleep(20)
    assert len(server.timeouts) == before[0]
    assert sum(worker.replies for worker in workers) - before[1] > 0.9 * 20 * 8 / 0.2


@simulated
async def test_replies_that_just_take_longer_are_not_capped_for_good():
    server = Server(latency=0.5)
    cluster(job_of(spec_of(timeouts={"idle": 8})), server, [50, 50])
    await asyncio.sleep(4)
    server.latency = 4
    await asyncio.sleep(30)
    assert server.rate(start=time.monotonic() - 10) > 0.85 * 100 / 4

"""The shared quota actor on a real Ray cluster."""

import asyncio
import threading

import ray

from rollmill.cluster import connect
from rollmill.quota.service import QuotaService
from rollmill.spend import Ledger
from tests.support.counter import until
from tests.support.quota_simulation import Server, Worker, job_of, spec_of

KEY = "sk-marker-0123456789"


async def test_sweeps_share_an_actor_that_outlives_its_maker_survives_a_kill_and_ends_when_idle(monkeypatch):
    monkeypatch.setattr("rollmill.quota.shared._IDLE_S", 3.0)
    job, server = job_of(spec_of(limits={"max_in_flight": 6}), keys={"e": KEY}), Server(latency=0.1)

    def actors():
        return ray.util.list_named_actors(all_namespaces=True)

    async def served(worker):
        before = worker.replies
        await until(lambda: worker.replies > before + 20)

    with connect._embed(threading.Event()):
        first, second = (Worker("w", job, QuotaService(job, Ledger(), shared=True), server) for _ in range(2))
        for worker in (first, second):
            worker.keep_busy(20)
            await served(worker)
        (actor,) = actors()
        assert KEY not in actor["name"]

        ray.kill(ray.get_actor(**actor))
        await until(actors)
        await asyncio.sleep(3)  # so that the leases from the dead one have run out
        await served(first)
        await first.stop()
        await first.service.close()
        await served(second)
        await second.stop()
        await second.service.close()
        assert server.peak == 6
        await until(lambda: not actors())

"""Paced tools, through the real quota client and service on a fake clock."""

import asyncio
import time

import pytest

from rollmill import Tool
from rollmill.quota.service import QuotaService
from rollmill.spend import Ledger
from rollmill_envs.errors import InputError
from tests.support.quota_simulation import Server, Worker, job_of, simulated, spec_of


@pytest.mark.parametrize("rpm", [30, 600, 6000])
@simulated
async def test_a_tools_rate_holds_for_all_workers_together_and_is_used(rpm):
    async def keep_calling(worker):
        while True:
            await worker.quota.tools.turn("search", rpm)
            calls.append((time.monotonic(), worker.name))

    job, workers, calls = job_of(spec_of()), {}, []
    service = QuotaService(job, Ledger(), False, lambda name: workers[name].wake())
    for name, load in {"a": 100, "b": 20, "c": 1}.items():
        worker = workers[name] = Worker(name, job, service, Server())
        worker.tasks += [asyncio.create_task(keep_calling(worker)) for _ in range(load)]
    await asyncio.sleep(10)
    await workers["a"].die()
    await asyncio.sleep(10)
    assert 0.95 * rpm / 3 <= len(calls) <= rpm / 3 + 1
    assert {name for _, name in calls} == workers.keys()


@pytest.mark.parametrize("rpm", [0, -1, float("nan"), float("inf"), "600", True])
def test_a_rate_that_is_no_positive_number_is_refused(rpm):
    with pytest.raises(InputError, match="rpm of the tool search"):
        Tool.from_function(lambda db: None, name="search", rpm=rpm)

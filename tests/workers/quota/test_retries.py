"""Retries, replicas and outages, on a fake clock."""

import asyncio
import time
from collections import Counter
from contextlib import suppress

import pytest

from rollmill_workers.models.turn import CallError, Remedy
from tests.support.quota_simulation import Server, cluster, job_of, simulated, spec_of

URLS = ("http://a/v1", "http://b/v1", "http://c/v1")
DOWN = CallError("cannot connect", Remedy.RETRY, unreachable=True)
GATEWAY = CallError("HTTP 504", Remedy.RETRY)
REJECTED = CallError("HTTP 400", Remedy.FAIL_ATTEMPT)


def world(fault, load=0, **endpoint):
    server = Server()
    server.fault = fault
    return server, *cluster(job_of(spec_of(**endpoint)), server, [load])


def first(*errors):
    pending = list(errors)
    return lambda *_: pending.pop(0) if pending else None


async def stopped_after(worker):
    began = time.monotonic()
    while not worker.service.stop_reason:
        assert time.monotonic() - began < 600
        await asyncio.sleep(0.25)
    return time.monotonic() - began


@simulated
async def test_retry_after_is_obeyed_and_counted_as_queueing():
    server, worker = world(first(CallError("429", Remedy.SLOW_DOWN, retry_after=2)))
    (turn,) = await worker.trial()
    assert 2 <= server.calls[1][0] - server.calls[0][0] < 2.5
    assert 2 <= turn.queued_s < 2.5


@simulated
async def test_refusals_and_failed_connections_use_up_no_attempts():
    _, worker = world(first(*[CallError("429", Remedy.SLOW_DOWN), DOWN] * 6, GATEWAY), max_attempts=2)
    assert await worker.trial()


@pytest.mark.parametrize("remedy", [Remedy.FAIL_ATTEMPT, Remedy.STOP_RUN])
@simulated
async def test_a_hopeless_call_is_not_repeated(remedy):
    server, worker = world(lambda *_: CallError("no", remedy))
    with pytest.raises(CallError) as caught:
        await worker.trial()
    assert caught.value.remedy is remedy and len(server.calls) == 1


@simulated
async def test_trials_that_always_fail_among_others_are_errors_and_stop_nothing():
    server, worker = world(lambda caller, _: GATEWAY if caller.task_id == "bad" else None)
    trials = [worker.trial(task_id=task) for task in ["bad"] * 50 + ["good"] * 5]
    errors = [error for error in await asyncio.gather(*trials, return_exceptions=True) if isinstance(error, CallError)]
    assert len(errors) == 50 and len(server.calls) == 50 * 8 + 5
    assert errors[0].remedy is Remedy.FAIL_ATTEMPT and "504" in str(errors[0])
    await asyncio.sleep(1)
    assert worker.service.stop_reason is None


@simulated
async def test_quick_rejections_before_the_first_slow_reply_stop_nothing():
    server, worker = world(lambda caller, _: REJECTED if caller.task_id == "bad" else None)
    server.latency = 5
    trials = [worker.trial(task_id=task) for task in ["bad", "good"] * 100]
    await asyncio.gather(*trials, return_exceptions=True)
    assert worker.replies == 100 and worker.service.stop_reason is None


@pytest.mark.parametrize(
    ("error", "within_s"), [(DOWN, 8), (GATEWAY, 15), (REJECTED, 2), (CallError("HTTP 429", Remedy.SLOW_DOWN), 330)]
)
@simulated
async def test_an_endpoint_that_never_answers_stops_the_run_with_the_cause(error, within_s):
    async def fail_again_and_again():
        while True:
            with suppress(CallError):
                await worker.trial()

    _, worker = world(lambda *_: error)
    worker.tasks += [asyncio.create_task(fail_again_and_again()) for _ in range(100)]
    assert await stopped_after(worker) < within_s
    assert str(error) in worker.service.stop_reason


@simulated
async def test_an_endpoint_that_hangs_stops_the_run_long_before_calls_run_out_of_attempts():
    async def hang():
        await asyncio.sleep(200)
        raise CallError("no reply within 200 s", Remedy.RETRY)

    server, worker = world(lambda *_: None, load=40)
    server.think = hang
    await asyncio.sleep(300)
    assert await stopped_after(worker) < 310


@simulated
async def test_a_restart_is_waited_out_but_a_shutdown_is_not():
    server, worker = world(lambda *_: None, load=3)
    await asyncio.sleep(1)
    server.fault = lambda *_: DOWN
    await asyncio.sleep(20)
    server.fault, before = lambda *_: None, worker.replies
    await asyncio.sleep(3)
    assert worker.replies > before and not worker.service.stop_reason
    server.fault = lambda *_: DOWN
    assert 29 < await stopped_after(worker) < 35


@simulated
async def test_endless_refusals_of_one_call_end_in_an_error():
    _, worker = world(lambda *_: CallError("429", Remedy.SLOW_DOWN, retry_after=120))
    with pytest.raises(CallError, match="refused") as caught:
        await asyncio.wait_for(worker.trial(), 2400)
    assert caught.value.remedy is Remedy.FAIL_ATTEMPT


@simulated
async def test_trials_spread_over_replicas_and_each_stays_on_its_own():
    server, worker = world(lambda *_: None, base_url=URLS)
    await asyncio.gather(*(worker.trial(5, task_id=str(n)) for n in range(60)))
    used = {(caller.task_id, url) for _, _, url, caller in server.calls}
    assert len(used) == 60
    assert min(Counter(url for _, url in used)[url] for url in URLS) >= 15


@pytest.mark.parametrize("error", [DOWN, GATEWAY])
@simulated
async def test_trials_leave_a_failing_replica_and_return_when_it_mends(error):
    server, worker = world(lambda _, url: error if url == URLS[0] else None, load=4, base_url=URLS, max_attempts=2)
    await asyncio.sleep(10)
    assert not any(task.done() for task in worker.tasks) and not worker.service.stop_reason
    assert sum(url == URLS[0] for _, _, url, _ in server.calls) < 0.02 * len(server.calls)
    server.fault = lambda *_: None
    await asyncio.sleep(10)
    assert sum(url == URLS[0] for _, _, url, _ in server.calls[-90:]) > 15

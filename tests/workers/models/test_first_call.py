import asyncio
from contextlib import asynccontextmanager

import pytest

from rollmill_workers.job import Cell, Job
from rollmill_workers.models import first_call
from rollmill_workers.models.turn import CallError
from rollmill_workers.pool import ModelPool
from rollmill_workers.quota.client import QuotaClient
from rollmill_workers.settings import RunSettings
from tests.support.api_streams import body_of
from tests.support.scripted_http import PROMPT, STREAM_HEAD, caller, response, serving, spec_for, stream

FINE, SILENT = stream(body_of("openai-chat")), [3600]


@asynccontextmanager
async def crowd(monkeypatch, *scripts, alone_s=3600):
    """Five calls, started together."""
    monkeypatch.setattr(first_call, "ALONE_S", alone_s)
    async with serving(*scripts) as server:
        spec = spec_for(server.url)
        job = Job((Cell("c", "s", "a", {}, None, None, spec),), RunSettings(), {})
        pool = ModelPool(job, QuotaClient(job, lambda: None))
        model = pool.model(spec)
        calls = [asyncio.create_task(model.reply(model.chat(PROMPT), caller())) for _ in range(5)]
        try:
            yield server, calls
        finally:
            for call in calls:
                call.cancel()
            await asyncio.wait(calls)
            await pool.close()


async def until_it_has(server, count):
    while len(server.requests) < count:
        await asyncio.sleep(0.005)
    await asyncio.sleep(0.03)
    assert len(server.requests) == count


async def test_the_others_go_once_the_first_is_taken_and_before_it_is_answered(monkeypatch):
    async with crowd(monkeypatch, [STREAM_HEAD, 3600], FINE) as (_, (first, *others)):
        await asyncio.gather(*others)
        assert not first.done()


async def test_a_silent_first_call_holds_the_others_for_a_time_only(monkeypatch):
    async with crowd(monkeypatch, SILENT, FINE, alone_s=0.05) as (_, calls):
        done = asyncio.as_completed(calls)
        assert [(await next(done)).text for _ in range(4)] == ["Fine."] * 4


async def test_a_cancelled_first_call_gives_its_place_to_one_other(monkeypatch):
    async with crowd(monkeypatch, SILENT) as (server, calls):
        await until_it_has(server, 1)
        calls[2].cancel()  # while it waits
        calls[0].cancel()
        await asyncio.sleep(0)
        calls[1].cancel()  # just as its turn comes
        await until_it_has(server, 2)
        server.scripts[:] = [FINE]
        calls[3].cancel()
        assert (await calls[4]).text == "Fine."


async def test_a_failed_first_call_gives_its_place_to_one_other(monkeypatch):
    async with crowd(monkeypatch, response(400, {}), SILENT) as (server, calls):
        with pytest.raises(CallError):
            await calls[0]
        await until_it_has(server, 2)


@pytest.mark.parametrize("script", [response(500, {}), response(400, {"error": {"message": "prompt is too long"}})])
async def test_all_are_answered_after_a_retry_or_an_overflow(monkeypatch, script):
    async with crowd(monkeypatch, script, FINE) as (_, calls):
        assert len(await asyncio.gather(*calls)) == 5

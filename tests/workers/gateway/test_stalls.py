"""A time limit that runs out while the event loop is blocked gives no score."""

import asyncio
import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from rollmill_workers.trial import stalls
from tests.support.counter import until
from tests.support.gateway import HELLO, post, says, sweeping

pytestmark = pytest.mark.filterwarnings("ignore::rollmill.IncompleteRunWarning")

STALL_S = 0.3


@pytest.fixture(autouse=True)
def short_stalls(monkeypatch):
    monkeypatch.setattr(stalls, "_SHORTEST_S", 0.1)


def ask(gateway, size=1):
    body = json.dumps({"messages": [{"role": "user", "content": "x" * size}]})
    client = http.client.HTTPConnection("127.0.0.1", gateway.gateway.port, timeout=STALL_S)
    with closing(client), suppress(TimeoutError):
        client.request("POST", f"{gateway.base_url}/chat/completions", body, {"x-api-key": gateway.api_key})
        client.getresponse()


@pytest.mark.parametrize(("size", "turns"), [(1, 0), (1, 4), (1, 5), (1, 100), (30 << 20, 100)])
async def test_an_agent_that_blocks_until_its_client_gives_up_gets_no_score(tmp_path, size, turns):
    async def agent(trial):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(ask, trial.gateway, size).result()
        for _ in range(turns):
            await asyncio.sleep(0)
        return "The model does not answer."

    async with sweeping(tmp_path, [60]) as (run, _):
        rows = await run(strategy=agent)
    assert rows and all("stood still" in row.get("error", "") for row in rows)


@pytest.mark.parametrize("what", ["model", "tool"])
async def test_a_limit_that_runs_out_in_a_stall_gives_no_score(tmp_path, what):
    async def agent(trial):
        ship = {"name": "ship", "arguments": {"order": "o1"}}
        asyncio.get_running_loop().call_soon(time.sleep, STALL_S)
        with suppress(TimeoutError):
            async with asyncio.timeout(STALL_S / 2):
                await (trial.model.chat(HELLO) if what == "model" else trial.call(ship))

    async with sweeping(tmp_path, [60]) as (run, _):
        rows = await run(strategy=agent)
    assert rows and all("stood still" in row.get("error", "") for row in rows)


async def test_a_stall_that_costs_no_call_costs_no_score(tmp_path):
    async def agent(trial):
        call = asyncio.ensure_future(post(trial.gateway))
        await until(lambda: requests)
        time.sleep(STALL_S)
        await call
        time.sleep(STALL_S)
        return "Done."

    async with sweeping(tmp_path, says()) as (run, requests):
        [row] = await run(strategy=agent)
    assert (row["stop_reason"], row["steps"]) == ("finished", 1)

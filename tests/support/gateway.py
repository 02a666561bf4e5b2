"""Sweeps of one task, whose agent uses the gateway."""

import json
from contextlib import asynccontextmanager

import aiohttp

import rollmill
from rollmill import Suite, Task, call
from tests.support import plain_program
from tests.support.api_streams import body_of
from tests.support.counter import until
from tests.support.scripted_http import serving, stream


def ship(db, order: str, express: bool = False) -> str:
    db["orders"][order] = "shipped"
    return f"{order} is on its way"


def shop(**task):
    task = {"prompt": "Ship o1.", "solution": [call("ship", order="o1")]} | task
    return Suite("shop", system="Be brief.", state={"orders": {"o1": "open"}}, tools=[ship], tasks=[Task("t", **task)])


SHIP = {"text": "", "calls": [("ship", '{ "order":  "o1" }')]}
PLAIN = ["{python}", "-S", plain_program.__file__]
HELLO = [{"role": "user", "content": "Hello"}]


async def post(gateway, messages=HELLO, *, key=None, data=None, retry="0"):
    async with aiohttp.request(
        "POST",
        f"{gateway.base_url}/chat/completions",
        data=data or json.dumps({"messages": messages}),
        headers={"Authorization": f"Bearer {key or gateway.api_key}", "x-stainless-retry-count": retry},
    ) as reply:
        return (await reply.json())["choices"][0]["message"] if reply.ok else reply.status


async def hang_up(gateway, call):
    """Cancel a `post`, and see the gateway notice."""
    call.cancel()
    await until(lambda: not any(one.is_awaited for one in gateway._undelivered))


def says(api="openai-chat", **said):
    return stream(body_of(api, **said))


@asynccontextmanager
async def sweeping(out, *scripts, api="openai-chat", suite=None, endpoint=(), **sweep):
    """Gives a function from the agent's settings to the rows and errors, and the endpoint's requests."""
    async with serving(*scripts or [says(api)]) as server:

        async def run(how=(), **agent):
            settings = {
                "suites": [{"use": suite or shop()}],
                "endpoints": {"e": {"base_url": f"{server.url}/v1", "api": api, **dict(endpoint)}},
                "models": {"m": {"price": {"input": 1, "output": 2}}},
                "agent": {"model": "m", **agent},
                "run": {"workers": 0},
            }
            result = await rollmill.run_async(settings | sweep, **{"out": out} | dict(how), quiet=True)
            return result.trials.to_table().to_pylist() + result.errors.to_table().to_pylist()

        yield run, server.requests


def spoken(row):
    return [(message["role"], message["content"]) for message in json.loads(row["messages"])]

"""A small suite for the simulated model to play, and a client that plays a trial against it."""

import json

from openai import AsyncOpenAI

from rollmill import Suite, Task, call
from rollmill_tasks.loader import SuiteRef


def set_stock(db, item: str, count: int) -> str:
    """Set how many of an item are in stock."""
    db["stock"][item] = count
    return "ok"


def suite(extra: int = 0):
    def solution(number):
        return [call("set_stock", item="tea 🍵", count=number + extra), call("set_stock", item="Action: cup", count=2)]

    tasks = [Task(id=f"t{n}", prompt="Count the stock.", solution=solution(n), answer="Counted.") for n in range(40)]
    return Suite(name="shop", system="You keep a shop.", state={"stock": {}}, tools=[set_stock], tasks=tasks)


SHOP = SuiteRef("tests.orchestrator.simulator.shop")
TOOLS = [{"type": "function", "function": {"name": "set_stock", "parameters": {}}}]
OPENING = [{"role": "user", "content": "Count the stock."}]


def header(task_id="t1", *, suite="shop", arm="a", repeat=0, role="agent"):
    return {"X-Rollmill-Trial": json.dumps([suite, task_id, arm, repeat, role, repeat])}


def body(messages=OPENING, **fields):
    return {"model": "m", "messages": messages, "tools": TOOLS, "stream": True, **fields}


async def complete(base_url, messages=OPENING, headers=None, **fields):
    """The completion as OpenAI's own SDK assembles it."""
    async with AsyncOpenAI(base_url=base_url, api_key="none", max_retries=0) as client:
        fields = {"model": "m", "extra_body": {"tools": TOOLS}, **fields}
        async with client.chat.completions.stream(
            messages=messages, extra_headers=headers or header(), **fields
        ) as stream:
            return await stream.get_final_completion()

"""The feed from Python, and `rollmill serve` for a trainer and for OpenEnv clients."""

import asyncio

import aiohttp

from rollmill.store.reader import StoredRun
from tests.perf.features import warehouse
from tests.perf.features.bench import Row, expect, simulating, sweep_for
from tests.perf.features.running import WAREHOUSE

GROUP_SIZE = BATCH = 8
CLIENTS = 10
TRAINER = f"""
import sys, rollmill
with rollmill.Feed(sys.argv[1], out=sys.argv[2], group_size={GROUP_SIZE}, batch_size={BATCH}, drop_flat=False) as feed:
    for taken, group in zip(range(1, int(sys.argv[3]) + 1), feed):
        assert all(sum(trial.sequences[0].loss_mask) for trial in group.trials)
        if taken % {BATCH} == 0:
            feed.set_policy(version=taken // {BATCH})
"""


def feed_sweep(bench, url):
    sweep = sweep_for(WAREHOUSE, url, endpoint={"server": "vllm"})
    sweep["run"]["concurrency"] = GROUP_SIZE * BATCH
    return bench.save("sweep.json", sweep)


def check_delivered(bench, groups):
    dropped = StoredRun(bench.out).trials.to_table(columns=["dropped"])["dropped"]
    expect("trials were delivered", dropped.null_count, groups * GROUP_SIZE)


async def feed(bench, groups):
    async with simulating(WAREHOUSE) as url:
        usage = await bench.python(TRAINER, feed_sweep(bench, url), bench.out, groups)
    check_delivered(bench, groups)
    return usage


async def served_feed(bench, groups):
    async def trainer(url):
        async with aiohttp.ClientSession(f"{url}/", raise_for_status=True) as session:

            async def post(path, **body):
                async with session.post(f"feed/{path}", json=body) as response:
                    return await response.json()

            taken = 0
            while taken < groups:
                batch = (await post("next", count=min(BATCH, groups - taken)))["groups"]
                await post("ack", group_ids=[group["group_id"] for group in batch])
                taken += len(batch)
                await post("policy", version=taken // BATCH)

    async with simulating(WAREHOUSE) as url:
        options = ["--out", bench.out, "--group-size", GROUP_SIZE, "--batch-size", BATCH, "--keep-flat"]
        usage = await bench.serve(["serve", feed_sweep(bench, url), *options], trainer)
    check_delivered(bench, groups)
    return usage


async def openenv(bench, episodes, turns=4):
    async def agent(session):
        async with session.ws_connect("ws") as connection:

            async def send(kind, **data):
                await connection.send_json({"type": kind, "data": data})
                return (await connection.receive_json())["data"]

            for _ in range(episodes // CLIENTS):
                await send("reset")
                for turn in range(turns):
                    await send("step", tool_name="move", arguments=warehouse.arguments_of(turn))
                expect("was the reward", (await send("step", content="Done."))["reward"], 1)

    async def agents(url):
        async with aiohttp.ClientSession(f"{url}/") as session:
            await asyncio.gather(*(agent(session) for _ in range(CLIENTS)))

    sweep = {"suites": [WAREHOUSE | {"turns": turns}], "agent": {"max_steps": turns + 1}}
    return await bench.serve(["serve", bench.save("sweep.json", sweep)], agents)


ROWS = {
    "feed": Row(8, "groups", feed),
    "serve-feed": Row(8, "groups", served_feed),
    "serve-openenv": Row(100, "episodes", openenv),
    "serve-long-episode": Row(30, "turns", lambda bench, turns: openenv(bench, CLIENTS, turns)),
}

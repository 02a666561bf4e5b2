"""The feed from Python, and `rollmill serve` for a trainer and for OpenEnv clients."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial

import aiohttp

from rollmill.simulator.catalogue import Source
from rollmill.simulator.server import Simulator
from rollmill.store.reader import StoredRun
from rollmill_tasks.loader import resolve_ref
from tests.perf.features import trainer, warehouse
from tests.perf.features.bench import Row, expect, sweep_for
from tests.perf.features.running import WAREHOUSE
from tests.perf.features.trainer import BATCH

CLIENTS = 10


@asynccontextmanager
async def feeding(bench, *, groups=1, group_size=8, turns=4, tasks=10, suites=1, **ways):
    """A sweep's file and the trainer's settings, while the model listens. Then it checks what was delivered."""
    suite, names = WAREHOUSE | {"turns": turns, "lists": tasks}, ["first", *(f"s{n}" for n in range(1, suites))]
    ref = resolve_ref(suite["use"], {"turns": turns, "lists": tasks})
    async with Simulator([Source(ref, name) for name in names]).listen() as url:
        run, agent = {"concurrency": group_size * min(BATCH, groups)}, {"model": "mock", "max_steps": turns + 2}
        sweep = sweep_for(suite, url, endpoint={"server": "vllm"}, run=run, agent=agent)
        sweep["suites"] = [suite | {"name": name, "weight": 1} for name in names]
        if ways.get("in_process"):
            sweep = {"suites": sweep["suites"], "run": run, "agent": {"max_steps": turns + 2}}
        yield bench.save("sweep.json", sweep), {"groups": groups, "group_size": group_size, "turns": turns, **ways}
    dropped = StoredRun(bench.out).trials.to_table(columns=["dropped"])["dropped"]
    expect("trials were delivered", dropped.null_count, groups * group_size)


async def feed(bench, **shape):
    async with feeding(bench, **shape) as (sweep, settings):
        return await bench.python(
            f"from {trainer.__name__} import train; train({str(sweep)!r}, {str(bench.out)!r}, **{settings})"
        )


async def train_over_http(url, groups, steered=False, evaluated=0, **_):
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
            if steered:
                await post("mix", weights=trainer.mix_at(taken // BATCH))
                await (await session.get("feed/state")).read()
        if evaluated:
            report = await post("evaluate", suites=["first"], repeats=evaluated // 10)
            expect("trials were evaluated", report["arms"][0]["scored"], evaluated)


async def served_feed(bench, **shape):
    async with feeding(bench, **shape) as (sweep, settings):
        options = [
            "--group-size",
            settings["group_size"],
            "--batch-size",
            min(BATCH, settings["groups"]),
            "--keep-flat",
        ]
        options += ["--score", trainer.__file__, "--sampler", "signal"] * settings.get("steered", False)
        return await bench.serve(["serve", sweep, "--out", bench.out, *options], partial(train_over_http, **settings))


def row(interface, size, unit, option, **fixed):
    return Row(size, unit, lambda bench, size: interface(bench, **{option: size}, **fixed))


def feed_rows(name, interface):
    return {
        name: row(interface, 8, "groups", "groups"),
        f"{name}-steered": row(interface, 8, "groups", "groups", steered=True, suites=3),
        f"{name}-evaluate": row(interface, 100, "trials", "evaluated"),
        f"{name}-long-episode": row(interface, 20, "turns", "turns", group_size=2),
    }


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
    **feed_rows("feed", feed),
    "feed-many-tasks": row(feed, 2000, "tasks", "tasks", groups=16, steered=True, suites=3),
    "feed-many-suites": row(feed, 10, "suites", "suites", groups=16, steered=True),
    "token-policy": row(feed, 8, "groups", "groups", in_process=True),
    "token-policy-long-episode": row(feed, 20, "turns", "turns", group_size=2, in_process=True),
    **feed_rows("serve-feed", served_feed),
    "serve-openenv": Row(100, "episodes", openenv),
    "serve-long-episode": Row(30, "turns", lambda bench, turns: openenv(bench, CLIENTS, turns)),
}

"""`rollmill run` on each suite and each API, with each setting, and with one thing at a time made large."""

import asyncio
import json
import os
import socket
from contextlib import asynccontextmanager
from functools import cache, partial
from secrets import token_hex
from unittest.mock import patch

from aiohttp import web

import rollmill
from tests.perf.features import warehouse
from tests.perf.features.bench import Row, Unavailable, expect, path_from, simulating, sweep_for
from tests.support.api_streams import EVENTS, body_of

WAREHOUSE = {"use": warehouse.__file__}


async def simulated(bench, suite, tasks, repeats=1, **behaviour):
    suite = suite | {"limit": tasks}
    async with simulating(suite, **behaviour) as url:
        return await bench.run(sweep_for(suite, url, repeats=repeats), trials=tasks * repeats)


async def office(bench, tasks):
    return await simulated(bench, {"use": "office", "split": "train"}, tasks)


async def airline(bench, trials):
    recorded = path_from("ROLLMILL_DATA", "tau-bench/airline_gpt4o_replay.jsonl.gz")
    tasks = min(trials, 50)
    return await simulated(bench, {"use": "tau-bench", "domain": "airline"}, tasks, trials // tasks, replay=recorded)


async def retail(bench, trials):
    path_from("ROLLMILL_DATA", "tau-bench/retail")
    tasks = min(trials, 500)
    return await simulated(bench, {"use": "tau-bench", "domain": "retail", "split": "train"}, tasks, trials // tasks)


async def thinkingbox(bench, trials):
    suite, tasks = {"use": "thinkingbox", "path": str(path_from("THINKINGBOX_DATA"))}, min(trials, 500)
    return await simulated(bench, suite, tasks, trials // tasks)


async def automationbench(bench, trials):
    """Its tasks have no solutions, so the agent makes seeded random calls."""
    from rollmill_tasks.automationbench import suite
    from rollmill_tasks.automationbench.location import find_package
    from tests.support.automationbench_calls import CallMaker

    path, tasks = path_from("AUTOMATIONBENCH_CHECKOUT"), min(trials, 600)
    package, recorded = find_package(path), bench.folder / "calls.jsonl"
    with recorded.open("w") as file:
        for task_id in suite(path).task_ids[:tasks]:
            messages = [
                {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": name, "arguments": text}}]}
                for name, text in CallMaker(package, task_id, 11).calls("api", 6)
            ]
            messages.append({"role": "assistant", "content": "Done."})
            print(json.dumps({"task_id": task_id, "messages": messages}), file=file)
    entry = {"use": "automationbench", "path": str(path)}
    return await simulated(bench, entry, tasks, trials // tasks, replay=recorded)


def tau2_suite(domain):
    return {"use": "tau2-bench", "domain": domain, "path": str(path_from("TAU2_BENCH_CHECKOUT"))}


async def tau2(domain, bench, trials):
    tasks = min(trials, 50)
    return await simulated(bench, tau2_suite(domain), tasks, trials // tasks)


@asynccontextmanager
async def notes_server():
    """In this process, so that the server's own work is not counted."""
    try:
        import uvicorn

        from tests.tasks.mcp_suite.notes_server import server
    except ModuleNotFoundError as error:
        raise Unavailable("needs the mcp extra") from error
    with socket.create_server(("127.0.0.1", 0)) as listener:
        http = uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="critical"))
        serving = asyncio.create_task(http.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            http.should_exit = True
            await serving


async def mcp(bench, trials):
    solution = [{"tool": "write", "arguments": {"key": key, "text": "out"}} for key in ("milk", "tea")]
    tasks = bench.save("notes.jsonl", {"id": "shopping", "prompt": "Note what is out.", "solution": solution})
    async with notes_server() as url:
        return await simulated(bench, {"use": "mcp", "task_file": str(tasks), "url": url}, 1, trials)


@asynccontextmanager
async def scripted(api="openai-chat", turns=4, writes=1, words=20):
    """A model that solves the warehouse's tasks in one API's stream, four characters to an event.

    Under the name `careless`, it sends the second half of the pallets to the wrong bay.
    """

    @cache
    def reply(turn, careless):
        arguments = warehouse.arguments_of(turn, writes) | ({"bay": "C1"} if careless and turn >= turns // 2 else {})
        calls = [("move", json.dumps(arguments))] * (turn < turns)
        return body_of(api, text="Yes " * (20 if calls else words), calls=calls)

    async def answer(request):
        body = await request.content.read()
        turn = body.count(warehouse.MARK.encode()) if b'"tools"' in body else turns
        return web.Response(body=reply(turn, b'"careless"' in body), content_type="text/event-stream")

    runner = web.ServerRunner(web.Server(answer, access_log=None))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    finally:
        await runner.cleanup()


@asynccontextmanager
async def warehouse_sweep(
    *, api="openai-chat", arms=1, words=20, tasks=10, turns=4, writes=1, suite=None, agent=None, endpoint=None, **keys
):
    """A sweep of the warehouse, while its model listens."""
    suite = WAREHOUSE | {"lists": tasks, "turns": turns, "writes": writes} | (suite or {})
    agent = {"max_steps": turns + 1, "max_tokens": max(words, 1000)} | (agent or {})
    keys.setdefault("matrix", {"agent.model": [f"checkpoint-{arm}" for arm in range(arms)]})
    async with scripted(api, turns, writes, words) as url:
        yield sweep_for(suite, url, endpoint={"api": api} | (endpoint or {}), agent=agent, **keys)


async def shaped(bench, *, tasks=10, repeats=1, arms=1, **shape):
    async with warehouse_sweep(tasks=tasks, repeats=repeats, arms=arms, **shape) as sweep:
        return await bench.run(sweep, trials=tasks * repeats * arms, passes=tasks * repeats * arms)


def many(trials, **fixed):
    return Row(trials, "trials", lambda bench, size: shaped(bench, repeats=size // 10, **fixed))


def large(option, **fixed):
    return lambda bench, size: shaped(bench, **{option: size}, **fixed)


def priced(arms):
    return {f"checkpoint-{arm}": {"price": {"input": 1, "output": 3}} for arm in range(arms)}


async def secrets(bench, turns):
    with patch.dict(os.environ, WAREHOUSE_KEY=token_hex()):
        return await shaped(bench, tasks=10, turns=turns, endpoint={"headers": {"X-Key": "${WAREHOUSE_KEY}"}})


async def from_python(bench, trials):
    code = "import sys, rollmill; print(rollmill.run(sys.argv[1], out=sys.argv[2], quiet=True).report().arms[0].passes)"
    async with warehouse_sweep(repeats=trials // 10) as sweep:
        usage = await bench.python(code, bench.save("sweep.json", sweep), bench.out)
    bench.said(str(trials))
    return usage


async def dry_run(bench, tasks=10, arms=1):
    async with warehouse_sweep(tasks=tasks, arms=arms, models=priced(arms)) as sweep:
        usage = await bench.rollmill("run", bench.save("sweep.json", sweep), "--out", bench.out, "--dry-run")
    bench.said(f"{tasks * arms:,} trials")
    return usage


async def stop_early(bench, tasks=20, arms=2):
    suite = WAREHOUSE | {"lists": tasks, "turns": 1}
    models = [f"{('large', 'small')[arm % 2]}-{arm}" for arm in range(arms)]
    async with simulating(suite, mistakes=0.5) as url:
        sweep = sweep_for(suite, url, repeats=8, stop_early=True, agent={}, matrix={"agent.model": models})
        usage = await bench.rollmill("run", bench.save("sweep.json", sweep), "--out", bench.out)
    expect("is whether the run is complete", rollmill.open(bench.out).complete, True)
    return usage


BUDGET = {"budget_usd": 10**6}
QUOTA = {"limits": {"rpm": 10**7, "tpm": 10**10, "max_in_flight": 64}}
ROWS = {
    "office": Row(50, "tasks", office),
    "tau-airline": Row(50, "trials", airline),
    "tau-retail": Row(50, "tasks", retail),
    "thinkingbox": Row(50, "tasks", thinkingbox),
    "automationbench": Row(30, "tasks", automationbench),
    "tau2-telecom": Row(25, "trials", partial(tau2, "telecom")),
    "tau2-banking": Row(25, "trials", partial(tau2, "banking_knowledge")),
    "mcp": Row(10, "trials", mcp),
    **{api: many(100, api=api) for api in EVENTS},
    "python-run": Row(100, "trials", from_python),
    "dry-run": Row(2000, "tasks", dry_run),
    "dry-run-many-arms": Row(50, "models", lambda bench, arms: dry_run(bench, arms=arms)),
    "budget": many(100, models=priced(1), run=BUDGET),
    "budget-many-arms": Row(20, "models", lambda bench, n: shaped(bench, arms=n, models=priced(n), run=BUDGET)),
    "quota": many(100, endpoint=QUOTA, suite={"rpm": 10**7}),
    "quota-many-arms": Row(20, "models", large("arms", endpoint=QUOTA)),
    "secrets": Row(20, "turns", secrets),
    "stop-early": Row(20, "tasks", stop_early),
    "stop-early-many-arms": Row(4, "models", lambda bench, arms: stop_early(bench, arms=arms)),
    "many-tasks": Row(500, "tasks", large("tasks", turns=1)),
    "many-arms": Row(50, "models", large("arms", turns=1)),
    "long-episode": Row(100, "turns", large("turns", tasks=2)),
    "long-reply": Row(10_000, "tokens", large("words", tasks=4)),
    "large-state": Row(10_000, "rows", lambda bench, rows: shaped(bench, suite={"rows": rows})),
    "large-change": Row(500, "rows", large("writes", tasks=2, turns=1, suite={"unordered": True})),
}

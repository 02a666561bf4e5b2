"""`rollmill run` on each suite and each API, and with one thing at a time made large."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager
from functools import cache, partial

from aiohttp import web

from tests.perf.features import warehouse
from tests.perf.features.bench import Row, Unavailable, path_from, simulating, sweep_for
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
    """A model that solves the warehouse's tasks in one API's stream, four characters to an event."""

    @cache
    def reply(turn):
        calls = [("move", json.dumps(warehouse.arguments_of(turn, writes)))] * (turn < turns)
        return body_of(api, text="Yes " * (20 if calls else words), calls=calls)

    async def answer(request):
        turn = (await request.content.read()).count(warehouse.MARK.encode())
        return web.Response(body=reply(turn), content_type="text/event-stream")

    runner = web.ServerRunner(web.Server(answer, access_log=None))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    finally:
        await runner.cleanup()


async def shaped(bench, *, api="openai-chat", repeats=1, arms=1, words=20, tasks=10, turns=4, writes=1, **options):
    suite = WAREHOUSE | {"lists": tasks, "turns": turns, "writes": writes} | options
    agent = {"max_steps": turns + 1, "max_tokens": max(words, 1000)}
    matrix = {"agent.model": [f"checkpoint-{arm}" for arm in range(arms)]}
    async with scripted(api, turns, writes, words) as url:
        sweep = sweep_for(suite, url, repeats=repeats, endpoint={"api": api}, agent=agent, matrix=matrix)
        return await bench.run(sweep, trials=tasks * repeats * arms, passes=tasks * repeats * arms)


async def through(api, bench, trials):
    return await shaped(bench, api=api, repeats=trials // 10)


def large(option, **fixed):
    return lambda bench, size: shaped(bench, **{option: size}, **fixed)


ROWS = {
    "office": Row(50, "tasks", office),
    "tau-airline": Row(50, "trials", airline),
    "tau-retail": Row(50, "tasks", retail),
    "thinkingbox": Row(50, "tasks", thinkingbox),
    "automationbench": Row(30, "tasks", automationbench),
    "mcp": Row(10, "trials", mcp),
    **{api: Row(100, "trials", partial(through, api)) for api in EVENTS},
    "many-tasks": Row(500, "tasks", large("tasks", turns=1)),
    "many-arms": Row(50, "models", large("arms", turns=1)),
    "long-episode": Row(100, "turns", large("turns", tasks=2)),
    "long-reply": Row(10_000, "tokens", large("words", tasks=4)),
    "large-state": Row(10_000, "rows", large("rows")),
    "large-change": Row(500, "rows", large("writes", tasks=2, turns=1, unordered=True)),
}

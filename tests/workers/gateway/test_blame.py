"""Whose doing it is when a program fails or runs out of time."""

import asyncio
import json
import os
import time

import aiohttp
import pytest

from rollmill import Suite, Task
from tests.support import plain_program
from tests.support.gateway import HELLO, PLAIN, SHIP, post, says, shop, sweeping
from tests.support.scripted_http import response

pytestmark = pytest.mark.filterwarnings("ignore::rollmill.IncompleteRunWarning")


async def test_an_agent_that_gives_up_on_a_call_that_is_held_up_gets_no_score(tmp_path):
    async def agent(trial):
        call = asyncio.ensure_future(post(trial.gateway))
        while not trial.gateway.clock.is_held_up:
            await asyncio.sleep(0.01)
        call.cancel()
        await asyncio.sleep(0.05)
        return "The model does not answer."

    async with sweeping(tmp_path, response(429, {"error": {}}, {"Retry-After": "60"})) as (run, _):
        rows = await run(strategy=agent)
    assert rows and all("gave up" in row.get("error", "") for row in rows)


async def test_a_refusal_in_the_middle_of_the_models_work_is_an_error_even_if_it_is_caught(tmp_path):
    async def agent(trial):
        await post(trial.gateway)
        await post(trial.gateway, [*HELLO, {"role": "user", "content": [{"type": "input_audio"}]}])
        return "Something went wrong."

    async with sweeping(tmp_path, says(**SHIP)) as (run, _):
        rows = await run(strategy=agent)
    assert rows and all("input_audio" in row.get("error", "") for row in rows)


async def test_a_tool_call_that_is_given_up_just_as_its_result_comes_is_an_error(tmp_path):
    async def agent(trial):
        call = {"id": 7, "method": "tools/call", "params": {"name": "ship", "arguments": {"order": "o1"}}}
        for body in (call, {"method": "notifications/cancelled", "params": {"requestId": 7}}):
            headers = {"Accept": "application/json, text/event-stream"}
            async with aiohttp.request("POST", trial.gateway.mcp_url, json={"jsonrpc": "2.0"} | body, headers=headers):
                pass

    async with sweeping(tmp_path) as (run, _):
        rows = await run(strategy=agent)
    assert rows and all("stopped waiting for ship" in row.get("error", "") for row in rows)


async def test_an_attempt_that_the_endpoint_fails_is_not_the_programs_time(tmp_path):
    failed = [1.2, *response(500, {"error": {}}, {"Retry-After": "0.01"})]
    async with sweeping(tmp_path, failed, failed, says()) as (run, _):
        [row] = await run(command=PLAIN, timeout=2.2)
    assert row["stop_reason"] == "finished"


async def test_waiting_behind_other_trials_tools_is_not_the_programs_time(tmp_path):
    def ship(db, order: str) -> str:
        time.sleep(0.7)
        return "ok"

    def reply(request):
        return says(**SHIP) if len(request.body["messages"]) < 3 else says(text="Done")

    suite = Suite("s", system="S", tools=[ship], tasks=[Task("t", "Go.", says="Done")])
    async with sweeping(tmp_path, reply, suite=suite, repeats=5) as (run, _):
        rows = await run(command=PLAIN, timeout=2.5)
    assert [row["stop_reason"] for row in rows] == ["finished"] * 5


async def test_only_what_ended_a_program_decides_between_a_0_and_an_error(tmp_path):
    def python(code):
        return ["{python}", "-S", "-c", code]

    logged = "import traceback\ntry: import absent\nexcept ImportError: traceback.print_exc()\n1 / 0"
    wrapped = "try: raise ConnectionResetError\nexcept OSError as e: raise RuntimeError('x' * 5000) from e"
    commands = {
        "logged": python(logged),
        "wrapped": python(wrapped),
        "subclass": python("class ReadTimeout(Exception): pass\nraise ReadTimeout"),
        "mcp": python("class MCPError(Exception): pass\nraise MCPError(\"Request 'initialize' timed out\")"),
        "terminated": ["sh", "-c", "kill $$"],
    }
    async with sweeping(tmp_path, suite=shop(solution=[]), matrix={"agent.command": commands}) as (run, _):
        rows = await run()
    outcomes = {dict(row["factors"])["agent.command"]: row.get("kind") or row["reward"] for row in rows}
    assert outcomes == dict.fromkeys(commands, "agent") | {"logged": 0}


async def test_reuse_charges_calls_that_overlapped_only_once(tmp_path):
    code = f"""
import runpy, threading, time
chat = runpy.run_path({plain_program.__file__!r})["chat"]
threads = [threading.Thread(target=chat, args=[[dict(role="user", content=str(n))]]) for n in range(10)]
for thread in threads: thread.start(); time.sleep(0.03)
for thread in threads: thread.join()
time.sleep(0.3)
"""
    async with sweeping(tmp_path / "old", [0.6, *says()]) as (run, requests):
        agent = {"command": ["{python}", "-S", "-c", code], "timeout": 4}
        rows = await run(**agent) + await run({"out": tmp_path / "new", "reuse": tmp_path / "old"}, **agent)
    assert ([row["stop_reason"] for row in rows], len(requests)) == (["finished"] * 2, 10)


async def test_waiting_for_a_core_is_not_the_programs_time(tmp_path):
    code = """
import os, time
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
for _ in range(4):
    if os.fork() == 0:
        while True: pass
while time.process_time() < 0.3: pass
"""
    async with sweeping(tmp_path) as (run, _):
        [row] = await run(command=["{python}", "-S", "-c", code], timeout=1)
    assert row["stop_reason"] == "finished" or not os.path.exists("/proc/self/schedstat")


async def test_a_reply_format_that_the_endpoint_refuses_is_an_error_and_is_not_dropped(tmp_path):
    async def agent(trial):
        body = {"messages": HELLO, "response_format": {"type": "json_object"}}
        json.loads((await post(trial.gateway, data=json.dumps(body)))["content"])

    refused = response(400, {"error": {"message": "Unsupported parameter", "param": "response_format"}})
    async with sweeping(tmp_path, lambda request: refused if "response_format" in request.body else says()) as (run, _):
        rows = await run(strategy=agent)
    assert rows and all("response_format" in row.get("error", "") for row in rows)

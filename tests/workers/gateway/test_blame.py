"""Whose doing it is when a program fails or runs out of time."""

import asyncio
import json
import multiprocessing
import os
import socket
from contextlib import suppress
from functools import partial

import aiohttp
import openai
import pytest

from rollmill import Suite, Task
from rollmill_workers.gateway import clock, session
from tests.support import plain_program
from tests.support.counter import until
from tests.support.gateway import HELLO, PLAIN, SHIP, hang_up, post, says, shop, spoken, sweeping
from tests.support.scripted_http import response

pytestmark = pytest.mark.filterwarnings("ignore::rollmill.IncompleteRunWarning")


class Clocks(list):
    """Those of a test's programs. They stand still unless the test moves them."""

    now = 0.0

    def monotonic(self):
        return self.now

    async def let_a_minute_pass(self):
        for _ in range(round(60 / clock.LOOK_S)):
            self.now += clock.LOOK_S
            for one in self:
                one.look()
        await asyncio.sleep(2 * clock.LOOK_S)  # so each program's own timer, which is due sooner, has a look

    def one_is_held_up(self):
        return any(one.is_held_up for one in self)


@pytest.fixture
def clocks(monkeypatch):
    def noted(watch):
        made.append(clock.Clock(watch))
        return made[-1]

    monkeypatch.setattr(clock, "time", made := Clocks())
    monkeypatch.setattr(session, "Clock", noted)
    return made


async def test_an_agent_that_gives_up_on_a_call_that_is_held_up_gets_no_score(tmp_path):
    async def agent(trial):
        call = asyncio.ensure_future(post(trial.gateway))
        await until(lambda: requests and trial.gateway.clock.is_held_up)
        await hang_up(trial.gateway, call)
        return "The model does not answer."

    async with sweeping(tmp_path, response(429, {"error": {}}, {"Retry-After": "60"})) as (run, requests):
        rows = await run(strategy=agent)
    assert rows and all("gave up" in row.get("error", "") for row in rows)


@pytest.mark.parametrize("on_a_thread", [False, True])
async def test_a_synchronous_client_works_on_a_thread_and_is_an_error_on_the_event_loop(tmp_path, on_a_thread):
    def ask(gateway):
        client = openai.OpenAI(base_url=gateway.base_url, api_key=gateway.api_key, max_retries=0)
        with client, suppress(openai.OpenAIError):
            return client.chat.completions.create(model="m", messages=HELLO).choices[0].message.content

    async def agent(trial):
        await post(trial.gateway)
        return await asyncio.to_thread(ask, trial.gateway) if on_a_thread else ask(trial.gateway)

    async with sweeping(tmp_path, says(text="Hello.")) as (run, _):
        rows = await run(strategy=agent)
    if on_a_thread:
        assert [(row["stop_reason"], row["steps"]) for row in rows] == [("finished", 2)]
    else:
        assert rows and all("synchronous client" in row.get("error", "") for row in rows)


async def test_a_forked_process_may_use_a_synchronous_client(tmp_path):
    async def agent(trial):
        address = "127.0.0.1", trial.gateway.gateway.port
        child = multiprocessing.get_context("fork").Process(target=socket.create_connection, args=[address])
        child.start()
        await asyncio.to_thread(child.join)
        return f"Status {child.exitcode}"

    async with sweeping(tmp_path) as (run, _):
        [row] = await run(strategy=agent)
    assert spoken(row)[-1] == ("assistant", "Status 0")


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


async def test_waiting_for_the_endpoint_to_take_a_call_is_not_the_programs_time(tmp_path, clocks):
    async def wait_long():
        await until(clocks.one_is_held_up)
        await clocks.let_a_minute_pass()

    refused = response(429, {"error": {"message": "Slow down"}}, {"Retry-After": "0.3"})
    async with sweeping(tmp_path, [*refused, wait_long], says()) as (run, _):
        [row] = await run(command=PLAIN, timeout=30)
    assert row["stop_reason"] == "finished" and clocks.now > 30


async def test_an_attempt_that_the_endpoint_fails_is_not_the_programs_time(tmp_path, clocks):
    failed = [clocks.let_a_minute_pass, *response(500, {"error": {}}, {"Retry-After": "0.01"})]
    async with sweeping(tmp_path, failed, failed, says()) as (run, _):
        [row] = await run(command=PLAIN, timeout=100)
    assert row["stop_reason"] == "finished"


async def test_waiting_behind_other_trials_tools_is_not_the_programs_time(tmp_path, clocks):
    async def take_long():
        await until(lambda: len(requests) == 2 and not any(one.callers for one in clocks) and clocks.one_is_held_up())
        await clocks.let_a_minute_pass()

    def ship(db, order: str) -> str:
        if not clocks.now:
            asyncio.run_coroutine_threadsafe(take_long(), loop).result()
        return "ok"

    def reply(request):
        both_have_begun = partial(until, lambda: len(clocks) == 2)
        return [both_have_begun, *says(**SHIP)] if len(request.body["messages"]) < 3 else says(text="Done")

    loop = asyncio.get_running_loop()
    suite = Suite("s", system="S", tools=[ship], tasks=[Task("t", "Go.", says="Done")])
    async with sweeping(tmp_path, reply, suite=suite, repeats=2) as (run, requests):
        rows = await run(command=PLAIN, timeout=30)
    assert sorted(row["stop_reason"] for row in rows) == ["finished", "timeout"]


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

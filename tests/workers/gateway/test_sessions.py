"""Tokens, calls that are sent again, tools over MCP and the main conversation."""

import asyncio
import io
import json

import aiohttp
import pytest
from mcp import Client

from rollmill import Suite, Task
from rollmill_workers.gateway.server import MAX_BODY_BYTES
from tests.support.counter import until
from tests.support.gateway import HELLO, SHIP, hang_up, post, says, shop, spoken, sweeping
from tests.support.scripted_http import response

pytestmark = pytest.mark.filterwarnings("ignore::rollmill.IncompleteRunWarning")


async def test_a_token_opens_its_own_live_trial_and_nothing_else(tmp_path):
    gateways, both, statuses = [], asyncio.Barrier(2), []

    async def agent(trial):
        gateways.append(own := trial.gateway)
        await both.wait()
        if own is gateways[0]:
            return (await post(own))["content"]
        other = gateways[0]
        statuses.extend([await post(own, key=key) for key in (other.api_key, "wrong", "é")])
        async with aiohttp.request("POST", own.mcp_url.replace(own.api_key, other.api_key)) as reply:
            statuses.append(reply.status)
        statuses.append(await post(own, data=io.BytesIO(b" " * (MAX_BODY_BYTES + 1))))
        statuses.extend([await post(own, data=data) for data in (b"[" * 100_000, b"[]", b"\xff", b'{"messages": []}')])
        await until(lambda: other.closed)
        statuses.append(await post(other))
        return (await post(own))["content"]

    async with sweeping(tmp_path, suite=shop(solution=None, says="Fine"), repeats=2) as (run, requests):
        rows = await run(strategy=agent)
    assert statuses == [401, 401, 401, 401, 413, 400, 400, 400, 400, 401]
    assert ([row["passed"] for row in rows], len(requests)) == ([True, True], 2)
    assert gateways[0].base_url.startswith("http://127.0.0.1:")


async def test_a_call_sent_again_while_it_waits_is_one_call_and_one_made_twice_is_two(tmp_path):
    given_up = asyncio.Event()

    async def agent(trial):
        call = asyncio.ensure_future(post(trial.gateway))
        await until(lambda: requests)
        await hang_up(trial.gateway, call)
        given_up.set()
        await post(trial.gateway)
        await asyncio.gather(post(trial.gateway), post(trial.gateway))

    refused = response(429, {"error": {"message": "Slow down"}}, {"Retry-After": "0.3"})
    async with sweeping(tmp_path, refused, [given_up.wait, 0.05, *says()]) as (run, requests):
        [row] = await run(strategy=agent)
    assert row["steps"] == 3
    assert len(requests) == 4 and len({request.body["seed"] for request in requests}) == 3


async def test_the_main_conversation_is_told_from_side_calls_and_graders_see_only_deeds(tmp_path):
    graded = []

    def grade(messages):
        graded.extend(message["content"] for message in messages)
        return True

    async def agent(trial):
        gateway, history = trial.gateway, trial.messages
        async with Client(gateway.mcp_url) as server:
            assert [tool.name for tool in (await server.list_tools()).tools] == ["ship"]
            await post(gateway, [{"role": "user", "content": "Give this a title."}])
            history.append(await post(gateway, history))
            history.append({"role": "tool", "tool_call_id": "id0", "content": "noted"})
            history.append(await post(gateway, history))
            result = await server.call_tool("ship", {"order": "o1", "express": False})
            history.append({"role": "tool", "tool_call_id": "id0", "content": result.content[0].text})
            final = await post(gateway, history)
            await post(gateway, [*history, final, {"role": "user", "content": "Sum this up."}])
        return final["content"]

    scripts = [{"text": "Title"}, {"text": "A note.", "calls": [("note", "{}")]}, SHIP | {"text": "Shipping."}]
    scripts += [{"text": "Done."}, {"text": "Summary"}]
    async with sweeping(tmp_path, *(says(**one) for one in scripts), suite=shop(grade=grade)) as (run, _):
        [row] = await run(strategy=agent)
    assert (row["passed"], row["steps"], row["tool_calls"]) == (True, 5, 1)
    assert graded[-4:] == ["Ship o1.", "Shipping.", "o1 is on its way", "Done."]
    assert [text for _, text in spoken(row)] == ["Be brief.", "Ship o1.", "A note.", "noted", *graded[-3:]]


async def test_the_user_is_a_tool_and_faults_and_the_step_limit_hold(tmp_path):
    results = []

    async def agent(trial):
        async with Client(trial.gateway.mcp_url) as server:
            for name, arguments in [("send_message_to_user", {"message": "Which?"}), ("ship", {"order": "o1"})]:
                results.append((await server.call_tool(name, arguments)).content[0].text)
            while isinstance(await post(trial.gateway), dict):
                pass

    suites = [{"use": shop(user="You want o1."), "faults": {"transient": 1}}]
    async with sweeping(tmp_path, says(text="o1, please."), suites=suites) as (run, requests):
        [row] = await run(strategy=agent, max_steps=2)
    assert results[0] == "o1, please." and "on its way" not in results[1]
    assert (row["passed"], row["stop_reason"], row["tool_faults"], len(requests)) == (False, "max_steps", 1, 3)
    assert [said for said in spoken(row) if said[0] != "system"][1:3] == [
        ("assistant", "Which?"),
        ("user", "o1, please."),
    ]


async def test_a_client_that_gives_up_on_a_tool_makes_an_error_and_no_score(tmp_path):
    begun, given_up = asyncio.Event(), asyncio.Event()

    async def slow(db):
        begun.set()
        await given_up.wait()

    async def agent(trial):
        async with Client(trial.gateway.mcp_url) as server:
            while not begun.is_set():
                with pytest.raises(Exception, match=r"(?i)timed out"):
                    await server.call_tool("slow", {}, read_timeout_seconds=0.2)
        given_up.set()
        return "It does not work."

    suite = Suite("s", tools=[slow], tasks=[Task("t", "Go.", says="Done")])
    async with sweeping(tmp_path, suite=suite) as (run, _):
        rows = await run(strategy=agent)
    assert rows and all("stopped waiting for slow" in row["error"] for row in rows)


async def test_retries_on_new_connections_find_each_its_own_call(tmp_path):
    texts = []

    async def agent(trial):
        for attempt in "01":  # as if the client had given up on each reply while it was being written
            replies = await asyncio.gather(*(post(trial.gateway, retry=attempt) for _ in range(3)))
            texts.append(sorted(reply["content"] for reply in replies))

    async with sweeping(tmp_path, *(says(text=text) for text in "abcd")) as (run, requests):
        await run(strategy=agent)
    assert (texts, len(requests)) == ([["a", "b", "c"]] * 2, 3)


async def test_a_programs_fields_neither_undo_the_arms_nor_get_lost_beside_them(tmp_path):
    async def agent(trial):
        form = {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}}
        fields = {"messages": HELLO, "tools": trial.tools, "tool_choice": "required", "response_format": form}
        await post(trial.gateway, data=json.dumps(fields))

    async with sweeping(tmp_path, api="anthropic") as (run, requests):
        await run(strategy=agent, parallel_tool_calls=False, extra_body={"output_config": {"effort": "low"}})
    assert requests[0].body["tool_choice"] == {"type": "any", "disable_parallel_tool_use": True}
    assert set(requests[0].body["output_config"]) == {"effort", "format"}


async def test_a_zero_that_switches_off_a_servers_default_is_passed_on(tmp_path):
    async def agent(trial):
        await post(trial.gateway, data=json.dumps({"messages": HELLO, "min_p": 0, "top_logprobs": 0}))

    async with sweeping(tmp_path) as (run, requests):
        await run(strategy=agent)
    assert requests[0].body["min_p"] == 0


async def test_a_stream_that_is_given_up_and_asked_for_in_one_piece_is_one_call(tmp_path):
    async def agent(trial):
        streamed = asyncio.ensure_future(post(trial.gateway, data=json.dumps({"messages": HELLO, "stream": True})))
        await until(lambda: requests)
        await hang_up(trial.gateway, streamed)
        given_up.set()
        await post(trial.gateway)

    given_up = asyncio.Event()
    async with sweeping(tmp_path, [given_up.wait, 0.05, *says()]) as (run, requests):
        [row] = await run(strategy=agent)
    assert (row["steps"], len(requests)) == (1, 1)


async def test_broken_arguments_that_a_client_reads_as_none_do_not_run_the_tool(tmp_path):
    def wipe(db, only: str = "") -> str:
        return "wiped"

    async def agent(trial):
        await post(trial.gateway)
        await trial.call({"name": "wipe", "arguments": {}})  # as a reply in Messages shows the call

    suite = Suite("s", tools=[wipe], tasks=[Task("t", "Go.", says="Done")])
    async with sweeping(tmp_path, says(text="", calls=[("wipe", '{"only": "o')]), suite=suite) as (run, _):
        [row] = await run(strategy=agent)
    assert row["tool_errors"] == 1 and "wiped" not in row["messages"]

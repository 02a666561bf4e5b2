import asyncio
import json
from collections import Counter

import aiohttp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill.simulator import Behaviour, ServerFaults
from rollmill.simulator.rate_limits import RateLimiter
from rollmill.simulator.server import Simulator
from rollmill.simulator.template import logprob
from rollmill_workers.settings import Limits
from tests.orchestrator.simulator.shop import OPENING, SHOP, body, complete, header
from tests.support.counter import until


def simulator(**behaviour):
    return Simulator([SHOP], Behaviour(mistakes=0, **behaviour))


@pytest.fixture
async def http():
    async with aiohttp.ClientSession() as session:
        yield session


async def post(http, base_url, content=None, headers=None):
    url, headers = f"{base_url}/chat/completions", header() if headers is None else headers
    async with http.post(url, json=content or body(), headers=headers) as response:
        return response, await response.text()


def chunks(text):
    return [json.loads(event.removeprefix("data: ")) for event in text.split("\n\n")[:-2]]


async def test_the_official_sdk_reads_its_stream():
    async with simulator(token_latency=0.001).listen() as base_url:
        completion = await complete(base_url)
    (choice,) = completion.choices
    function = choice.message.tool_calls[0].function
    assert (function.name, json.loads(function.arguments)) == ("set_stock", {"item": "tea 🍵", "count": 1})
    assert (choice.finish_reason, completion.model) == ("tool_calls", "m")
    assert completion.usage.prompt_tokens > completion.usage.completion_tokens > 0


async def test_each_prompt_extends_the_last_one_and_its_reply(http):
    messages, so_far = list(OPENING), []
    async with simulator().listen() as base_url:
        for _ in range(3):
            _, text = await post(http, base_url, body(messages, return_token_ids=True, logprobs=True))
            first, *middle, last = chunks(text)
            ids = [token for chunk in middle for token in chunk["choices"][0]["token_ids"]]
            logprobs = [each["logprob"] for chunk in middle for each in chunk["choices"][0]["logprobs"]["content"]]
            assert first["prompt_token_ids"][: len(so_far)] == so_far
            assert logprobs == [logprob(token) for token in ids]
            so_far = first["prompt_token_ids"] + ids
            assert (last["usage"]["completion_tokens"], last["usage"]["total_tokens"]) == (len(ids), len(so_far))
            reply = (await complete(base_url, messages)).choices[0].message.model_dump(exclude_none=True)
            messages += [reply, {"role": "tool", "content": "ok", "tool_call_id": "1"}]
    assert bytes(ids[:-1]) == b"Counted."


async def test_a_reply_stops_at_the_output_limit(http):
    async with simulator().listen() as base_url:
        *_, ending, last = chunks((await post(http, base_url, body(max_tokens=3)))[1])
    assert (ending["choices"][0]["finish_reason"], last["usage"]["completion_tokens"]) == ("length", 3)


@pytest.mark.parametrize(
    ("content", "headers", "complaint"),
    [
        (body(), {}, "needs the header X-Rollmill-Trial"),
        (body(), {"X-Rollmill-Trial": "[1]"}, "needs the header"),
        (body(), header("t99"), "no task 't99'"),
        (body(stream=False), header(), "only streams"),
        (body([]), header(), "no messages"),
        ({"model": 3}, header(), "not an OpenAI chat request"),
    ],
)
async def test_a_bad_request_gets_a_helpful_400(http, content, headers, complaint):
    async with simulator().listen() as base_url:
        response, text = await post(http, base_url, content, headers)
    assert response.status == 400
    assert complaint in json.loads(text)["error"]["message"]


async def outcome(http, base_url, repeat):
    try:
        response, text = await post(http, base_url, headers=header(repeat=repeat))
    except asyncio.CancelledError:
        return "stall"
    except aiohttp.ClientConnectionError:
        return "reset"
    if response.status != 200:
        return "rate_limit" if response.status == 429 else "server_error"
    return "stream_error" if '"error"' in text else None if text.endswith("[DONE]\n\n") else "cut"


async def test_faults_are_seeded_counted_and_drawn_again_for_a_retry(http):
    async def attempt(server, base_url):
        before, calls = (
            server.stats.faults["stall"],
            [asyncio.create_task(outcome(http, base_url, n)) for n in range(40)],
        )
        await until(lambda: sum(not call.done() for call in calls) == server.stats.faults["stall"] - before)
        for call in calls:
            call.cancel()
        return await asyncio.gather(*calls)

    async def two_attempts(server):
        async with server.listen() as base_url:
            return [await attempt(server, base_url) for _ in range(2)]

    servers = [simulator(faults=ServerFaults.evenly(0.7)) for _ in range(2)]
    (first, retry), elsewhere = await asyncio.gather(*map(two_attempts, servers))
    assert [first, retry] == elsewhere
    assert set(first + retry) == {None, *ServerFaults.model_fields}
    assert any(failed and not retried for failed, retried in zip(first, retry, strict=True))
    assert servers[0].stats.faults == Counter(filter(None, first + retry))
    assert servers[0].stats.in_flight == 0


@pytest.mark.parametrize("limit_headers", [True, False])
async def test_requests_over_a_limit_are_refused_and_counted(http, limit_headers):
    async with simulator(limits=Limits(rpm=1), limit_headers=limit_headers).listen() as base_url:
        (passed, text), (refused, _) = await post(http, base_url), await post(http, base_url)
        stats = await (await http.get(f"{base_url}/stats")).json()
    assert (passed.status, refused.status) == (200, 429)
    assert ("x-ratelimit-limit-requests" in passed.headers) == ("retry-after" in refused.headers) == limit_headers
    assert (stats["calls"], stats["refused"], sum(second["calls"] for second in stats["per_second"])) == (2, 1, 2)
    assert stats["input_tokens"] == chunks(text)[-1]["usage"]["prompt_tokens"]


async def test_requests_in_flight_are_capped(http):
    server, release = simulator(limits=Limits(max_in_flight=2)), asyncio.Event()
    server.think = lambda _: release.wait()
    async with server.listen() as base_url:
        statuses = []
        for finished in asyncio.as_completed([post(http, base_url) for _ in range(3)]):
            statuses.append((await finished)[0].status)
            release.set()
    assert (statuses, server.stats.peak_in_flight) == ([429, 200, 200], 2)


@given(per_second=st.integers(1, 3000), tokens=st.integers(1, 5000))
def test_a_greedy_client_gets_its_token_limit_and_no_more(per_second, tokens):
    limiter, now, admitted = RateLimiter(Limits(tpm=per_second * 60)), 0.0, 0
    while now < 100 and admitted < 500 * tokens:
        if refusal := limiter.admit(now, 0, tokens, 0):
            now += refusal.retry_after
            assert now >= 100 or limiter.admit(now, 0, 0, 0) is None
        else:
            admitted += tokens
    assert per_second * now <= admitted < per_second * (now + 1) + tokens


async def test_a_client_that_hangs_up_leaves_no_trace(http, caplog):
    server = simulator()

    async def hang_up(_):
        raise ConnectionResetError

    server.think = hang_up
    async with server.listen() as base_url:
        await post(http, base_url)
    assert (caplog.records, server.stats.in_flight) == ([], 0)

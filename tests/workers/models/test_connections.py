import asyncio
import socket
import subprocess
import sys

import psutil
import pytest

from rollmill_workers.models.turn import CallError, Remedy
from rollmill_workers.models.wire.connections import Connections
from tests.support.api_streams import body_of
from tests.support.counter import until
from tests.support.scripted_http import (
    END,
    HANG_UP,
    STREAM_HEAD,
    caller,
    chunk,
    response,
    serving,
    stream,
    talking,
    talking_to,
)

BODY = body_of("openai-chat")
FINE = stream(BODY)


async def test_one_connection_serves_calls_and_errors_in_turn():
    seen = []
    async with talking([STREAM_HEAD, chunk(BODY), 0.01, END], response(429, {}, {"X-Left": "0"}), FINE) as talk:
        await talk.send()
        with pytest.raises(CallError):
            await talk.client.send(talk.chat, caller(), talk.url, seen.append)
        await talk.send()
    assert (talk.server.accepted, seen[0]["x-left"]) == (1, "0")


@pytest.mark.parametrize("scripts", [(FINE, [HANG_UP], FINE), ([*FINE, HANG_UP],)])
async def test_a_stale_connection_is_not_an_outage(scripts):
    async with talking(*scripts) as talk:
        assert [(await talk.send()).text for _ in range(3)] == ["Fine."] * 3


async def test_a_dead_endpoint_is_unreachable(dead_url):
    async with talking_to(dead_url) as talk:
        with pytest.raises(CallError, match="cannot connect") as caught:
            await talk.send()
    assert (caught.value.remedy, caught.value.unreachable, caught.value.billable) == (Remedy.RETRY, True, False)


async def test_a_handshake_that_hangs_meets_the_connect_timeout():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        async with talking_to(f"https://127.0.0.1:{mute.getsockname()[1]}", timeouts={"connect": 0.1}) as talk:
            with pytest.raises(CallError, match="cannot connect within"):
                await talk.send()


@pytest.mark.parametrize("url", ["127.0.0.1:1/v1", "ftp://127.0.0.1", "http://127.0.0.1:port"])
async def test_a_bad_url_stops_the_run(url):
    async with talking_to(url) as talk:
        with pytest.raises(CallError, match="base_url") as caught:
            await talk.send()
    assert caught.value.remedy is Remedy.STOP_RUN


async def test_waiting_for_a_connection_counts_against_no_timeout():
    timeouts = {"connect": 0.4, "idle": 0.4, "attempt": 0.4}
    async with talking([0.02, *FINE], pool=1, timeouts=timeouts) as talk:
        turns = await asyncio.gather(*(talk.send() for _ in range(35)))
    assert talk.server.accepted == 1 and turns[-1].queued_s > 0.6


async def test_idle_connections_make_room_for_another_host():
    async with talking(FINE, pool=1) as talk, serving(FINE) as other:
        await talk.send()
        await talk.client.send(talk.chat, caller(), other.url)
        await talk.send()
    assert talk.server.accepted == 2


async def test_cancelling_leaks_neither_descriptors_nor_room():
    before = psutil.Process().num_fds()
    async with talking([STREAM_HEAD, chunk(BODY[:300])], pool=8) as talk:
        for passes in range(25):
            calls = [asyncio.create_task(talk.send()) for _ in range(16)]
            for call in calls:
                for _ in range(passes // 4):
                    await asyncio.sleep(0)
                call.cancel()
            await asyncio.wait(calls)
        await until(lambda: psutil.Process().num_fds() <= before + 1, 30)
        talk.server.scripts = [FINE]
        accepted = talk.server.accepted
        await asyncio.gather(*(talk.send() for _ in range(16)))
        assert talk.server.accepted == accepted + 8


def test_the_pool_stays_below_the_raised_descriptor_limit():
    code = """import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 256))
from rollmill_workers.models.wire.connections import Connections
print(Connections().limit)"""
    assert 128 < int(subprocess.check_output([sys.executable, "-c", code])) < 200


@pytest.fixture
def environ(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    return monkeypatch


async def test_proxies_come_from_the_environment_but_not_for_loopback(environ):
    async with serving(FINE) as proxy:
        environ.setenv("HTTP_PROXY", proxy.url.replace("http://", "me:pw@"))
        async with talking_to("http://model.invalid/v1") as far, talking(FINE) as near:
            await far.send()
            await near.send()
    (request,) = proxy.requests
    assert request.target == "http://model.invalid/v1/chat/completions"
    assert request.headers["proxy-authorization"] == "Basic bWU6cHc="


async def test_a_tunnels_proxy_sees_no_key(environ):
    async with serving(response(407, b"")) as proxy:
        environ.setenv("HTTPS_PROXY", proxy.url)
        async with talking_to("https://model.invalid/v1") as talk:
            with pytest.raises(CallError, match="proxy answered HTTP 407") as caught:
                await talk.send()
    assert proxy.requests[0].target == "model.invalid:443" and "authorization" not in proxy.requests[0].headers
    assert caught.value.remedy is Remedy.STOP_RUN


async def test_dials_wait_for_a_turn_of_the_loop_and_not_for_each_other():
    connections = Connections()
    calls = [asyncio.create_task(connections.take("https://model.invalid")) for _ in range(40)]
    await asyncio.sleep(0)
    assert sum(call.done() for call in calls) == 1
    assert len(set(await asyncio.gather(*calls))) == 40
    await connections.close()


async def test_a_crowd_of_calls_reuses_connections_and_survives_cancellations(monkeypatch):
    monkeypatch.setattr("rollmill_workers.models.wire.connections.MAX_DIALS", 2)
    async with talking(FINE) as talk:
        calls = [asyncio.create_task(talk.send()) for _ in range(300)]
        await asyncio.sleep(0)
        for call in calls[::3]:
            call.cancel()
        turns = await asyncio.gather(*calls, return_exceptions=True)
        assert sum(not isinstance(turn, BaseException) for turn in turns) == 200
        assert talk.server.accepted < 100


def one_by_one(body):
    return [STREAM_HEAD, *(step for event in body.split(b"\n\n")[:-1] for step in (0.001, chunk(event + b"\n\n")))]


@pytest.mark.parametrize("ending", [END, HANG_UP, b"not a chunk\r\n"])
async def test_events_that_gather_are_read_as_soon_as_their_body_ends_or_breaks(monkeypatch, ending):
    monkeypatch.setattr("rollmill_workers.models.wire.reader._GATHER_S", 3600)
    async with talking(FINE, [*one_by_one(BODY), 0.001, ending]) as talk:
        whole, gathered = [await talk.send() for _ in range(2)]
    assert (gathered.text, gathered.calls, gathered.usage) == (whole.text, whole.calls, whole.usage)


async def test_a_stream_that_breaks_while_events_gather_is_no_reply(monkeypatch):
    monkeypatch.setattr("rollmill_workers.models.wire.reader._GATHER_S", 3600)
    async with talking([*one_by_one(BODY)[:5], HANG_UP]) as talk:
        with pytest.raises(CallError, match="the stream was cut"):
            await talk.send()


async def test_a_large_body_is_not_paused_while_it_gathers(monkeypatch):
    monkeypatch.setattr("rollmill_workers.models.wire.reader._GATHER_S", 3600)
    padding = chunk(b": " + b"x" * 100 + b"\n\n") * 20_000
    async with talking([STREAM_HEAD, padding, chunk(BODY), END, HANG_UP]) as talk:
        assert (await talk.send()).text == "Fine."

import asyncio
import gc
import gzip
import random
import socket
import ssl
import time
import weakref
import zlib
from contextlib import closing, suppress
from itertools import pairwise

import pytest
import trustme
import uvloop
from aiohttp import TCPConnector

from rollmill_workers.models.apis.dialect import Dialect
from rollmill_workers.models.turn import CallError, Remedy
from tests.support.api_streams import body_of
from tests.support.scripted_http import (
    END,
    HANG_UP,
    STREAM_HEAD,
    answer,
    chunk,
    response,
    serving,
    stream,
    talking,
    talking_to,
)

BODY = body_of("openai-chat")
OTHER = stream(body_of("openai-chat", text="Another reply."))
CHUNKED = chunk(BODY) + END


def head(*fields, version="1.1"):
    return "\r\n".join([f"HTTP/{version} 200 OK", "Content-Type: text/event-stream", *fields, "", ""]).encode()


def compressed(name, data):
    return head("Transfer-Encoding: chunked", f"Content-Encoding: {name}") + chunk(data) + END


KEPT_ALIVE = {
    "chunked": STREAM_HEAD + CHUNKED,
    "length": head(f"CONTENT-LENGTH: {len(BODY)} ") + BODY,
    "provisional": b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nLink: </a>\r\n\r\n" + STREAM_HEAD + CHUNKED,
    "trailer": STREAM_HEAD + chunk(BODY) + b"0\r\nContent-Encoding: gzip\r\n\r\n",
    "bare line feeds": STREAM_HEAD.replace(b"\r", b"") + CHUNKED,
    "offer to upgrade": head("Transfer-Encoding: chunked", "Upgrade: h2", "Connection: Upgrade") + CHUNKED,
    "long header": head("Transfer-Encoding: chunked", "Set-Cookie: " + "\xe9" * 30_000) + CHUNKED,
    "gzip": compressed("gzip", gzip.compress(BODY)),
    "gzip for each event": compressed("gzip", b"".join(map(gzip.compress, BODY.splitlines(keepends=True)))),
    "very many gzip members": compressed("gzip", gzip.compress(b":\n\n") * 10_000 + gzip.compress(BODY)),
    "raw deflate": compressed("deflate", zlib.compress(BODY, wbits=-15)),
    "repeated header": head("Transfer-Encoding: chunked", "Content-Encoding: none", "Content-Encoding: gzip") + CHUNKED,
    "deflate": compressed("Deflate", zlib.compress(BODY)),
}
CLOSED = {"until the end": head() + BODY, "1.0": head(version="1.0") + BODY}


@pytest.mark.parametrize("name", KEPT_ALIVE | CLOSED)
async def test_a_response_reads_the_same_however_it_is_framed_and_split(name, monkeypatch):
    monkeypatch.setattr("rollmill_workers.models.wire.reader._GATHER_S", 0)
    monkeypatch.setattr("rollmill_workers.models.wire.http._LINGER_S", 60)
    data, rng = (KEPT_ALIVE | CLOSED)[name], random.Random(name)

    def in_pieces(_):
        cuts = [0, *sorted(rng.sample(range(1, len(data)), rng.randrange(6))), len(data)]
        pieces = [step for at, end in pairwise(cuts) for step in (0.001, data[at:end])]
        return pieces + [HANG_UP] * (name in CLOSED)

    async with talking(in_pieces) as talk:
        assert [(await talk.send()).text for _ in range(5)] == ["Fine."] * 5
    assert talk.server.accepted == (5 if name in CLOSED else 1)


@pytest.mark.parametrize("pause", [[], [0.02]])
async def test_a_response_that_nobody_asked_for_answers_no_call(pause):
    sent = asyncio.Event()

    async def note():
        await asyncio.sleep(0.05)
        sent.set()

    twice = [*stream(BODY), *pause, *OTHER] if pause else [stream(BODY)[0] + OTHER[0]]
    async with talking([*twice, note], stream(BODY)) as talk:
        first = await talk.send()
        await sent.wait()
        assert (first.text, (await talk.send()).text, talk.server.accepted) == ("Fine.", "Fine.", 2)


@pytest.mark.parametrize(
    "script",
    [
        [b"SSH-2.0-OpenSSH\r\n"],
        [b"HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n"],
        [b"HTTP/1.1 200 OK\r\nX: " + b"x" * (2 << 20)],
        [STREAM_HEAD + chunk(BODY[:300]) + b"0\r\nX: " + b"x" * (3 << 20)],
        [compressed("gzip", BODY)],
    ],
    ids=["other protocol", "upgrade", "endless header", "endless trailer", "not gzip"],
)
async def test_what_is_not_http_is_no_reply(script):
    with pytest.raises(CallError, match="not HTTP") as caught:
        await answer(script)
    assert caught.value.remedy is Remedy.RETRY


async def test_a_document_shorter_than_its_length_is_no_reply():
    with pytest.raises(CallError, match="the stream was cut"):
        await answer([response(200, {"choices": []})[0][:-1], HANG_UP])


async def test_a_stream_that_ends_inside_its_first_event_was_cut_and_may_be_billed():
    with pytest.raises(CallError, match="the stream was cut") as caught:
        await answer([head() + BODY[:30], HANG_UP])
    assert (caught.value.remedy, caught.value.billable) == (Remedy.RETRY, True)


async def test_a_small_body_may_not_inflate_without_limit(monkeypatch):
    monkeypatch.setattr("rollmill_workers.models.wire.reader.MAX_EVENT_BYTES", 1 << 20)
    with pytest.raises(CallError, match="in one piece"):
        await answer([compressed("gzip", gzip.compress(b"\n" * (2 << 20) + BODY))])


async def test_events_that_came_in_time_count_even_if_they_are_read_at_the_deadline(monkeypatch):
    monkeypatch.setattr("rollmill_workers.models.wire.reader._GATHER_S", 3600)
    events = [step for event in BODY.split(b"\n\n")[:-1] for step in (chunk(event + b"\n\n"), 0.1)]
    assert (await answer([STREAM_HEAD, *events, END], timeouts={"first_event": 0.2, "idle": 5})).text == "Fine."


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_tls_connections_are_reused_and_read_to_their_end(run, monkeypatch):
    authority, ours, theirs = trustme.CA(), ssl.create_default_context(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.configure_trust(ours)
    authority.issue_cert("127.0.0.1").configure_cert(theirs)
    monkeypatch.setattr("aiohttp.connector._SSL_CONTEXT_VERIFIED", ours)  # it read SSL_CERT_FILE at its import
    long = "x" * 3_000_000
    last = [head() + body_of("openai-chat", text=long, piece=10_000), HANG_UP]

    async def talk_twice():
        async with serving(stream(BODY), last, ssl=theirs) as server, talking_to(server.url) as talk:
            return [(await talk.send()).text for _ in range(2)], server.accepted

    assert run(talk_twice()) == (["Fine.", long], 1)


async def test_a_compression_that_cannot_be_read_is_named():
    with pytest.raises(CallError, match="compressed with br") as caught:
        await answer([compressed("br", b"\x1b\x03")])
    assert caught.value.remedy is Remedy.STOP_RUN


async def test_a_refusal_that_comes_before_the_request_is_heard(monkeypatch):
    async def refuse(reader, writer):
        writer.write(response(429, {}, {"Retry-After": "7"})[0])
        with closing(writer), suppress(ConnectionError):
            await reader.read()

    async def connect_slowly(*arguments, connect=TCPConnector.connect):
        connection = await connect(*arguments)
        await asyncio.sleep(0.05)
        return connection

    monkeypatch.setattr(TCPConnector, "connect", connect_slowly)
    async with (
        await asyncio.start_server(refuse, "127.0.0.1", 0) as server,
        talking_to(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}") as talk,
    ):
        with pytest.raises(CallError) as caught:
            await talk.send()
    assert (caught.value.remedy, caught.value.retry_after) == (Remedy.SLOW_DOWN, 7)


async def test_an_answer_that_follows_a_refusal_is_not_the_next_calls():
    async with talking([*response(503, {}), 0.1, *OTHER], stream(BODY)) as talk:
        with pytest.raises(CallError, match="503"):
            await talk.send()
        assert (await talk.send()).text == "Fine."


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_a_refusal_in_the_middle_of_a_large_request_frees_its_connection(run):
    def refuse_twice(listener):
        for _ in range(2):
            with listener.accept()[0] as connection, suppress(ConnectionError):
                connection.recv(4096)
                connection.sendall(b"HTTP/1.1 400 X\r\n\r\nNot now.")
                connection.shutdown(socket.SHUT_WR)
                time.sleep(0.02)
                while connection.recv(1 << 20):
                    pass

    async def ask_twice(listener):
        refusing = asyncio.create_task(asyncio.to_thread(refuse_twice, listener))
        async with talking_to(
            f"http://127.0.0.1:{listener.getsockname()[1]}", opening="x" * 12_000_000, pool=1
        ) as talk:
            for _ in range(2):
                with pytest.raises(CallError, match="Not now"):
                    await talk.send()
        await refusing

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        run(ask_twice(listener))


@pytest.mark.parametrize("script", [[HANG_UP], [STREAM_HEAD, chunk(BODY[:300]), HANG_UP], response(500, {})])
async def test_a_failed_call_lets_go_of_its_request_without_the_garbage_collector(script, monkeypatch):
    class Request(list):
        pass

    def request(*arguments, plain=Dialect.request):
        made.append(weakref.ref(pieces := Request(plain(*arguments))))
        return pieces

    made = []
    monkeypatch.setattr(Dialect, "request", request)
    gc.disable()
    try:
        async with talking(script) as talk:
            with suppress(CallError):
                await talk.send()
            assert made and not any(ref() for ref in made)
    finally:
        gc.enable()

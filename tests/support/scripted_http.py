"""An HTTP server that answers with exactly the bytes a test gives it, and a client pointed at it."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from rollmill_envs.protocol import Prompt
from rollmill_workers.job import ModelSpec
from rollmill_workers.models.client import Client
from rollmill_workers.models.turn import Caller
from rollmill_workers.models.wire.connections import Connections
from rollmill_workers.settings import Endpoint, Limits, Sampling

KEY = "sk-marker/0123456789abcdef"
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the weather in a city",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
PROMPT = Prompt(("Be brief.",), (WEATHER,))
STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"
HANG_UP = object()


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def stream(body):
    return [STREAM_HEAD + chunk(body) + END]


def response(status, body, headers=None):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    fields = {"Content-Type": "application/json", "Content-Length": len(data), **(headers or {})}
    lines = [f"HTTP/1.1 {status} X", *(f"{name}: {value}" for name, value in fields.items()), "", ""]
    return ["\r\n".join(lines).encode() + data]


def spec_for(url, *, name="model", sampling=None, price=None, **endpoint):
    return ModelSpec("m", name, "e", Endpoint(base_url=url, **endpoint), Sampling(**sampling or {}), Limits(), price)


def caller(**changes):
    return Caller(**{"suite": "s", "task_id": "t", "arm": "a", "repeat": 0, "role": "agent", "seed": 1} | changes)


@dataclass
class Request:
    target: str
    headers: dict
    body: dict


class Server:
    """A script is bytes to write, seconds or async functions to wait for and HANG_UP, or a function of the request
    that returns those.

    Scripts answer requests in order, and the last answers all the rest.
    """

    def __init__(self, scripts):
        self.scripts = list(scripts)
        self.requests = []
        self.accepted = 0
        self.handlers = set()

    async def handle(self, reader, writer):
        self.accepted += 1
        self.handlers.add(asyncio.current_task())
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while await self._answer(reader, writer):
                pass
        writer.close()

    async def _answer(self, reader, writer):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
        body = await reader.readexactly(int(headers.get("content-length", 0)))
        request = Request(first.split()[1], headers, json.loads(body.decode() or "{}"))
        self.requests.append(request)
        script = self.scripts.pop(0) if len(self.scripts) > 1 else self.scripts[0]
        for step in script(request) if callable(script) else script:
            if step is HANG_UP or writer.is_closing():
                return False
            if isinstance(step, bytes):
                writer.write(step)
                await writer.drain()
            else:
                await (step() if callable(step) else asyncio.sleep(step))
        return True


@asynccontextmanager
async def serving(*scripts, ssl=None):
    server = Server(scripts)
    listener = await asyncio.start_server(server.handle, "127.0.0.1", 0, ssl=ssl)
    server.url = f"http{'s' if ssl else ''}://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    try:
        yield server
    finally:
        listener.close()
        for handler in server.handlers:
            handler.cancel()
        await asyncio.gather(*server.handlers)


class Talk:
    """One conversation, opened with a user's message."""

    def __init__(self, client, url, prompt, opening):
        self.client, self.url = client, url
        self.chat = client.chat(prompt)
        self.chat.add({"role": "user", "content": opening})

    async def send(self, **changes):
        return await self.client.send(self.chat, caller(**changes), self.url)


@asynccontextmanager
async def talking_to(url, *, prompt=PROMPT, opening="Hello", key=KEY, capture_tokens=False, pool=None, **settings):
    connections = Connections(pool)
    try:
        yield Talk(Client(spec_for(url, **settings), key, connections, capture_tokens), url, prompt, opening)
    finally:
        await connections.close()


@asynccontextmanager
async def talking(*scripts, path="/v1", **settings):
    async with serving(*scripts) as server, talking_to(server.url + path, **settings) as talk:
        talk.server, talk.requests = server, server.requests
        yield talk


async def answer(*scripts, **settings):
    async with talking(*scripts, **settings) as talk:
        return await talk.send()

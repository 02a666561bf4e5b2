"""The model client's CPU per streamed call against a bare aiohttp loop, and its memory per open stream.

python -m tests.perf.model_client [OPEN_STREAMS]
"""

import asyncio
import multiprocessing
import resource
import socket
import statistics
import sys
import time

import aiohttp
import orjson
import psutil
import uvloop

from rollmill_envs.protocol import Prompt
from rollmill_workers.models.client import Client
from rollmill_workers.models.wire.connections import Connections
from tests.support.api_streams import Said, chat_events, sse
from tests.support.scripted_http import END, STREAM_HEAD, WEATHER, caller, chunk, spec_for

PROMPT = Prompt(("Read the order before changing it. " * 170,), (WEATHER,) * 30)
FRAMES = [
    chunk(sse([event])) for event in chat_events(Said("word" * 20, [("get_weather", '{"city": "Longyearbyen"}')]))
]
RESULT = "x" * 1000
LIVE, TURNS, ROUNDS = 200, 8, 9


def serve(listener):
    """Answer after 50 ms, frame by frame. Under /hold, stop in mid-stream until a call to /release."""

    async def handle(reader, writer):
        try:
            while head := await reader.readuntil(b"\r\n\r\n"):
                await reader.readexactly(int(head.partition(b"Content-Length: ")[2].split()[0]))
                if b"/release" in head:
                    released.set()
                await asyncio.sleep(0.05)
                for frame in [STREAM_HEAD, *FRAMES[:10]]:
                    writer.write(frame)
                if b"/hold" in head:
                    await released.wait()
                for frame in [*FRAMES[10:], END]:
                    writer.write(frame)
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    async def main():
        await (await asyncio.start_server(handle, sock=listener, backlog=4096)).serve_forever()

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    released = asyncio.Event()
    uvloop.run(main())


async def bare_trial(session, url):
    messages = [{"role": "system", "content": PROMPT.system[0]}, {"role": "user", "content": "Hello"}]
    for _ in range(TURNS):
        body = orjson.dumps({"model": "model", "stream": True, "tools": PROMPT.tools, "messages": messages})
        text, arguments, rest = [], [], b""
        async with session.post(f"{url}/chat/completions", data=body) as response:
            async for block in response.content.iter_any():
                *events, rest = (rest + block).split(b"\n\n")
                for event in events:
                    for choice in () if event.endswith(b"[DONE]") else orjson.loads(event[6:])["choices"]:
                        text.append(choice["delta"].get("content", ""))
                        for call in choice["delta"].get("tool_calls", ()):
                            arguments.append(call["function"]["arguments"])
        call = {"id": "id0", "type": "function", "function": {"name": "get_weather", "arguments": "".join(arguments)}}
        messages.append({"role": "assistant", "content": "".join(text), "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": "id0", "content": RESULT})


async def our_trial(client, url, turns=TURNS):
    chat, who = client.chat(PROMPT), caller()
    chat.add({"role": "user", "content": "Hello"})
    for _ in range(turns):
        turn = await client.send(chat, who, url)
        chat.add_turn(turn)
        chat.add({"role": "tool", "tool_call_id": turn.calls[0].id, "content": RESULT})


async def microseconds_per_call(trial, sender, url):
    started = time.process_time()
    await asyncio.gather(*(trial(sender, url) for _ in range(LIVE)))
    return (time.process_time() - started) / LIVE / TURNS * 1e6


async def measure(url, streams):
    connections = Connections()
    client = Client(spec_for(url), "key", connections)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        pairs = [
            (await microseconds_per_call(our_trial, client, url), await microseconds_per_call(bare_trial, session, url))
            for _ in range(ROUNDS)
        ]
    ours, bare = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"CPU per call: {ours:.0f} us, bare loop {bare:.0f} us, ratio {statistics.median(a / b for a, b in pairs):.2f}"
    )

    process = psutil.Process()
    before = process.memory_info().rss
    calls = asyncio.gather(*(our_trial(client, f"{url}/hold", 1) for _ in range(streams)))
    links = connections.watchdog.watched
    while sum(bool(link.reader and link.reader.status) for link in links) < streams and not calls.done():
        await asyncio.sleep(0.5)
    started = time.process_time()
    await asyncio.sleep(2)
    waiting = (time.process_time() - started) / 2
    each = (process.memory_info().rss - before) / streams / 1024
    await our_trial(client, f"{url}/release", 1)
    await calls
    await connections.close()
    print(f"{streams:,} open streams: {each:.1f} KiB each, {waiting:.1%} of a core while silent; all finished")


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.Process(target=serve, args=(listener,), daemon=True)
        server.start()
        uvloop.run(measure(f"http://127.0.0.1:{listener.getsockname()[1]}", int(sys.argv[1]) if sys.argv[1:] else 2000))

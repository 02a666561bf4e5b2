"""loop8's endpoint: 50 ms of latency, then a reply's events written one by one (31 for a tool call)."""

import asyncio
import socket
from contextlib import asynccontextmanager

import orjson
from aiohttp import web

from rollmill.simulator.stream import event
from tests.perf.loop8.workload import CALLS, TURNS

LATENCY_S = 0.05


def events(turn, words):
    deltas = [{"role": "assistant", "content": ""}, *({"content": word} for word in words)]
    if turn < len(CALLS):
        name, arguments = CALLS[turn][0], orjson.dumps(CALLS[turn][1]).decode()
        fragments = [{"id": f"call_{turn}", "type": "function", "function": {"name": name, "arguments": ""}}]
        fragments += [{"function": {"arguments": arguments[at : at + 9]}} for at in range(0, len(arguments), 9)]
        deltas += [{"tool_calls": [{"index": 0, **fragment}]} for fragment in fragments]
    endings = [*((delta, None) for delta in deltas), ({}, "tool_calls" if turn < len(CALLS) else "stop")]
    head = {"id": "chatcmpl-8", "created": 8, "model": "mock", "object": "chat.completion.chunk"}
    return [
        *(event({**head, "choices": [{"index": 0, "delta": delta, "finish_reason": end}]}) for delta, end in endings),
        event({**head, "choices": [], "usage": {"prompt_tokens": 5000, "completion_tokens": 30, "total_tokens": 5030}}),
        b"data: [DONE]\n\n",
    ]


class Mock:
    def __init__(self):
        self.replies = [events(turn, [f"term{n} " for n in range(20)]) for turn in range(TURNS)]
        self.calls = self.last_request_bytes = 0
        self.hold = None
        self.gap_s = 0
        """Between two events."""

    def events(self, turn):
        return self.replies[turn]

    async def _complete(self, request):
        content = await request.read()
        turn = sum(message["role"] == "assistant" for message in orjson.loads(content)["messages"])
        self.calls += 1
        if turn == TURNS - 1:
            self.last_request_bytes = len(content)
            if self.hold:
                await self.hold.wait()
        await asyncio.sleep(LATENCY_S)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        *first, done = self.events(turn)
        for each in first:
            await response.write(each)
            if self.gap_s:
                await asyncio.sleep(self.gap_s)
        await response.write_eof(done)
        return response

    @asynccontextmanager
    async def listen(self):
        app = web.Application()
        app.router.add_post("/v1/chat/completions", self._complete)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        listener = socket.create_server(("127.0.0.1", 0))
        try:
            await web.SockSite(runner, listener, backlog=4096).start()
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            await runner.cleanup()

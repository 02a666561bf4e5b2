"""A vLLM-like server and a suite for tests of the feed. A trial takes two turns, and its seed decides its reward."""

import asyncio
import json
from collections import Counter

from aiohttp import web

from rollmill import Suite, Task, call

END = 999


def pick(db, n: int) -> str:
    """Pick a number."""
    db["picks"]["last"]["n"] = n
    return "ok"


def suite(size: int = 6, training: str = "allowed", own_name: str = "picking"):
    listed = [Task(id=f"t{n}", prompt=f"t{n}", solution=[call("pick", n=1)]) for n in range(size)]
    return Suite(own_name, state={"picks": {"last": {"n": -1}}}, tools=[pick], tasks=listed, training=training)


def sweep_for(server, *, tasks=6, concurrency=16, training="allowed", endpoint=None, **rest):
    return {
        "suites": [{"use": __file__, "size": tasks, "training": training}],
        "endpoints": {"local": {"base_url": server.url, "server": "vllm", "max_attempts": 1} | (endpoint or {})},
        "agent": {"model": "m"},
        "run": {"workers": 0, "concurrency": concurrency},
    } | rest


def suites_of(**entries):
    """Entries of `suites` by name, each with its further keys. They share tasks only if they share an `own_name`."""
    return [{"use": __file__, "name": name, "own_name": name, **entry} for name, entry in entries.items()]


def ids_of(message):
    said = message.get("content") or message["tool_calls"][0]["function"]["arguments"]
    return [*said.encode(), END]


def logprob(token):
    return -(token + 1) / 1000


class TokenServer:
    """Serve it with `tests.support.counter.serving`. Its hooks take a request's body."""

    def __init__(self):
        self.requests = []
        self.keep_requests = True
        self.choose = lambda body: body["seed"] >> 7 & 1
        self.latency = lambda body: 0
        self.hold = lambda body: False
        self.alter = lambda body, chunk: None
        """It may change the reply, or return a status to send in its place."""
        self.held = 0

    @property
    def tasks_started(self):
        return Counter(task_of(body) for body in list(self.requests) if turn_of(body) == 0)

    async def complete(self, request):
        body = await request.json()
        probe = "tools" not in body
        if not probe:
            if self.keep_requests:
                self.requests.append(body)
            self.held += self.hold(body)
            while self.hold(body):
                await asyncio.sleep(0.01)
            await asyncio.sleep(self.latency(body))
        delta = {"content": "Done."}
        if not probe and turn_of(body) == 0:
            function = {"name": "pick", "arguments": json.dumps({"n": self.choose(body)})}
            delta = {"tool_calls": [{"index": 0, "id": "c", "type": "function", "function": function}]}
        prompt, output = [token for message in body["messages"] for token in ids_of(message)], ids_of(delta)
        choice = {"index": 0, "delta": delta, "finish_reason": "stop", "token_ids": output}
        choice["logprobs"] = {"content": [{"logprob": logprob(token)} for token in output]}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(output)}
        chunk = {"model": body["model"], "prompt_token_ids": prompt, "choices": [choice], "usage": usage}
        if isinstance(status := self.alter(body, chunk), int):
            return web.json_response({"error": {"message": "out of order"}}, status=status)
        return web.Response(text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")


def task_of(body):
    return body["messages"][0]["content"]


def turn_of(body):
    return sum(message["role"] == "assistant" for message in body["messages"])

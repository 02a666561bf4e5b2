"""A model at an endpoint that answers by a function of the request, and sweeps on it."""

import asyncio
import inspect
import json
import textwrap
import warnings

from aiohttp import web

import rollmill


class FunctionModel:
    """`answer(body)` gives text, a list of (tool, arguments), a dict of `delta` and `finish`, or an HTTP response."""

    def __init__(self, answer):
        self.answer, self.requests = answer, []

    async def complete(self, request):
        self.requests.append(body := await request.json())
        said = self.answer(body)
        said = await said if inspect.isawaitable(said) else said
        if isinstance(said, web.Response):
            return said
        if isinstance(said, list):
            calls = [
                {"index": at, "id": f"c{turn(body)}{at}", "function": {"name": name, "arguments": json.dumps(given)}}
                for at, (name, given) in enumerate(said)
            ]
            said = {"delta": {"tool_calls": calls}}
        said = {"delta": {"content": said}} if isinstance(said, str) else said
        chunk = {
            "choices": [{"index": 0, "delta": said["delta"], "finish_reason": said.get("finish", "stop")}],
            "usage": {"prompt_tokens": said.get("prompt_tokens", 100), "completion_tokens": 10},
        }
        return web.Response(text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")


def turn(body):
    return sum(message["role"] == "assistant" for message in body["messages"])


def outage():
    return web.json_response({"error": {"message": "out of order"}}, status=504)


async def after(seconds, said):
    await asyncio.sleep(seconds)
    return said


def sweep_on(model, suite, **keys):
    return {
        "suites": [suite],
        "endpoints": {"e": {"base_url": model.url, "max_attempts": 1}},
        **keys,
        "agent": {"model": "m", **keys.get("agent", {})},
        "run": {"workers": 0, **keys.get("run", {})},
    }


def run(sweep, out, **options):
    with warnings.catch_warnings(action="ignore", category=rollmill.IncompleteRunWarning):
        return rollmill.run(sweep, out=out, quiet=True, **options)


def rows(result, table="trials"):
    found = getattr(result, table).to_table().to_pylist()
    return sorted(found, key=lambda row: (row["arm"], row["task_id"], row["repeat"]))


def write(folder, **files):
    """Python files by their modules' names. Returns the first."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(text))
    return str(folder / f"{next(iter(files))}.py")

"""The same scripts through a sweep, over HTTP and into Parquet, and through upstream's runner."""

import json
import subprocess
from collections import defaultdict
from pathlib import Path

from aiohttp import web
from aiohttp.test_utils import TestServer

import rollmill
from rollmill_workers.models.turn import TRIAL_HEADER
from tests.support.api_streams import chat_chunk, sse
from tests.tasks.tau2_bench.oracle import reply_to, request_digest, steady

ORACLE = Path(__file__).with_name("oracle.py")


def ask_upstream(python, *command, scripts=()):
    given = "".join(f"{json.dumps(script)}\n" for script in scripts)
    done = subprocess.run([python, "-P", ORACLE, *command], input=given, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


def scripted_model(scripts, requests=None):
    """An application that answers each trial from its script, and notes each request in `requests`."""
    by_trial = {(script["task"], script["repeat"]): script for script in scripts}

    async def complete(request):
        _, task_id, _, repeat, role, _ = json.loads(request.headers[TRIAL_HEADER])
        body = await request.json()
        if requests is not None:
            requests[task_id, repeat].append([role, request_digest(body)])
        reply = reply_to(by_trial[task_id, repeat], role, body["messages"])
        if calls := reply.get("tool_calls"):
            reply["tool_calls"] = [call | {"index": at} for at, call in enumerate(calls)]
        chunk = chat_chunk(reply, "stop") | {"usage": {"prompt_tokens": 100, "completion_tokens": 10}}
        return web.Response(body=sse([chunk, "[DONE]"]), content_type="text/event-stream")

    application = web.Application(client_max_size=2**26)
    application.router.add_post("/rollmill-simulated/v1/chat/completions", complete)
    return application


def sweep_of(checkout, scripts, port, split="base", **run):
    first, tasks = scripts[0], list(dict.fromkeys(script["task"] for script in scripts))
    suite = {"use": "tau2-bench", "path": str(checkout), "split": split, "tasks": tasks}
    return {
        "suites": [suite | {"domain": first["domain"], "retrieval": first["retrieval"]}],
        "endpoints": {"e": {"base_url": f"http://127.0.0.1:{port}/rollmill-simulated/v1"}},
        **{role: {"model": role} for role in ("agent", "user", "judge")},
        "repeats": len(scripts) // len(tasks),
        "run": {"workers": 0, "concurrency": 16, **run},
    }


async def play_here(checkout, scripts, out, split="base"):
    """What the oracle would say of each script."""
    requests = defaultdict(list)
    async with TestServer(scripted_model(scripts, requests)) as server:
        result = await rollmill.run_async(sweep_of(checkout, scripts, server.port, split), out=out, quiet=True)
    errors = result.errors.to_table().to_pylist()
    found = {(row["task_id"], row["repeat"]): {"error": row["error"]} for row in errors}
    for row in result.trials.to_table().to_pylist():
        failed = {step["message"] for step in json.loads(row["timeline"]) if step.get("error")}
        messages = enumerate(json.loads(row["messages"]))
        results = {
            "assistant": [[steady(m["content"]), at in failed] for at, m in messages if m["role"] == "tool"],
            "user": [[steady(call["result"]), call["error"]] for call in json.loads(row["user_calls"] or "[]")],
        }
        trial = row["task_id"], row["repeat"]
        found[trial] = {name: row[name] for name in ("reward", "stop_reason")}
        found[trial] |= {"results": results, "requests": requests[trial]}
    return [found[script["task"], script["repeat"]] for script in scripts]


def first_difference(ours, theirs, path=""):
    if isinstance(ours, dict) and isinstance(theirs, dict) and "error" not in ours | theirs:
        pairs = [(key, ours[key], theirs[key]) for key in ours]
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        pairs = list(zip(range(len(ours)), ours, theirs, strict=True))
    else:
        return None if ours == theirs else f"{path}: here {str(ours)[:400]}, upstream {str(theirs)[:400]}"
    return next(filter(None, (first_difference(a, b, f"{path}/{key}") for key, a, b in pairs)), None)

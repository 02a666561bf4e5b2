"""A small sweep, and a model for it that counts its calls, for tests of what survives an interruption."""

import asyncio
import json
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress

import psutil
import pyarrow.dataset
import yaml
from aiohttp import web
from pyarrow.parquet import read_table

from rollmill.store.reader import StoredRun

STEPS = 4
SUITE = '''
import os, time, uuid
from pathlib import Path
from rollmill import Suite, Task, call

def add(db, task: str, amount: int) -> dict:
    """Add to the total."""
    db["totals"]["all"]["sum"] += amount
    {tool}
    return db["totals"]["all"]

suite = Suite(
    name="counter",
    state={{"totals": {{"all": {{"sum": 0}}}}}},
    tools=[add],
    tasks=[
        Task(id=f"t{{n}}", prompt=f"t{{n}}", solution=[call("add", task="", amount=1)] * 3) for n in range({tasks})
    ],
    {options}
)
'''


class Model:
    """Three tool calls, then an answer. One request seed in eight makes a wrong call."""

    def __init__(self, latency=0.0):
        self.latency = latency
        self.calls = Counter()
        """By task, seed and turn."""
        self.answered_at = defaultdict(list)
        self.status = lambda task, turn: 200
        self.hold = lambda task, turn: False
        self.held = 0

    @property
    def total(self):
        return sum(list(self.calls.values()))

    async def complete(self, request):
        body = await request.json()
        task = next(message["content"] for message in body["messages"] if message["role"] == "user")
        turn = sum(message["role"] == "assistant" for message in body["messages"])
        self.calls[key := (task, body["seed"], turn)] += 1
        if (status := self.status(task, turn)) != 200:
            return web.json_response({"error": {"message": "out of order"}}, status=status)
        self.held += self.hold(task, turn)
        while self.hold(task, turn):
            await asyncio.sleep(0.02)
        await asyncio.sleep(self.latency)
        arguments = json.dumps({"task": task, "amount": 1 if body["seed"] % 8 else 2})
        call = {"index": 0, "id": f"c{turn}", "type": "function", "function": {"name": "add", "arguments": arguments}}
        delta = {"tool_calls": [call]} if turn < STEPS - 1 else {"content": "Done."}
        chunk = {
            "choices": [{"index": 0, "delta": delta, "finish_reason": "stop"}],
            "usage": {"prompt_tokens": 100, "completion_tokens": 10},
        }
        self.answered_at[key].append(time.monotonic())
        return web.Response(text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")


@contextmanager
def serving(model, *other_paths):
    loop, app = asyncio.new_event_loop(), web.Application()
    for path in ("/v1/chat/completions", *other_paths):
        app.router.add_post(path, model.complete)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start())
    model.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield model
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def write_sweep(folder, model, *, tasks=6, tool="", options="", endpoint=None, run=None, **sweep):
    """Write the suite and its sweep. `tool` is a further line of the tool; `options` are the suite's."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "counter.py").write_text(SUITE.format(tasks=tasks, tool=tool, options=options))
    content = {
        "name": "counter",
        "suites": [{"use": "./counter.py"}],
        "endpoints": {"local": {"base_url": model.url, "max_attempts": 1} | (endpoint or {})},
        "agent": {"model": "m"},
        "run": {"workers": 0} | (run or {}),
    }
    (folder / "sweep.yaml").write_text(yaml.safe_dump(content | sweep))
    return folder / "sweep.yaml"


def start(*arguments, prelude="", **options):
    """Start the command line in a process of its own. `prelude` is Python that runs first."""
    command = [sys.executable, "-c", f"{prelude}\nfrom rollmill.cli import main; main()", *map(str, arguments)]
    return subprocess.Popen(command, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options)


def cli(*arguments, **options):
    process = start(*arguments, **options)
    try:
        out, err = process.communicate(timeout=280)
    finally:
        process.kill()
    return subprocess.CompletedProcess(arguments, process.returncode, out, err)


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


async def until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        await asyncio.sleep(0.005)


def wait_for_the_journal(out, model):
    """While all live trials are held. A call is counted no sooner than the replies before it are stored."""
    wait_until(lambda: (progress := StoredRun(out).progress()) and progress.calls == model.total)


def family(process):
    with suppress(psutil.Error):
        return psutil.Process(process.pid).children(recursive=True)
    return []


def ray_workers(process):
    workers = []
    for child in family(process):
        with suppress(psutil.Error):
            if "RayWorker" in " ".join(child.cmdline()):
                workers.append(child)
    return workers


def running(processes):
    alive = []
    for process in processes:
        with suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def outcomes(out):
    """The rows in the shards as they lie, without what depends on timing."""
    columns = ["trial_id", "task_id", "repeat", "reward", "steps", "input_tokens", "messages", "grade"]
    return pyarrow.dataset.dataset(out / "trials").to_table(columns=columns).sort_by("trial_id").to_pylist()


def text_of(folder):
    """All that its files hold, with Parquet decoded."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    return repr([read_table(path).to_pylist() if path.suffix == ".parquet" else path.read_bytes() for path in files])

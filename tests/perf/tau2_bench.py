"""tau2-bench against upstream's runner. Needs TAU2_BENCH_CHECKOUT, and TAU2_BENCH_PYTHON with tau2 installed.

python -m tests.perf.tau2_bench compare [--seed N] [--keep FOLDER]    every request, observation and reward
python -m tests.perf.tau2_bench cost                                  CPU and memory of a trial
"""

import argparse
import asyncio
import json
import os
import socket
import sys
import time
import tracemalloc
from collections import Counter
from multiprocessing import get_context
from pathlib import Path
from random import Random
from statistics import fmean, median
from tempfile import TemporaryDirectory

from aiohttp import web

import rollmill
from rollmill_envs.digest import digest
from rollmill_tasks.tau2_bench import RETRIEVAL, suite
from rollmill_workers.agents.tool_calling import agent
from rollmill_workers.models.chat import MessageChat
from rollmill_workers.models.turn import ToolCall, Turn, Usage
from rollmill_workers.trial.offline import play_offline
from rollmill_workers.trial.setup import Sampler, Setup
from tests.tasks.tau2_bench.comparison import ask_upstream, first_difference, play_here, scripted_model, sweep_of
from tests.tasks.tau2_bench.oracle import reply_to
from tests.tasks.tau2_bench.scripts import STOP, Writer

DOMAINS = ("telecom", "banking_knowledge", "retail", "airline")
CHECKOUT, PYTHON = Path(os.environ["TAU2_BENCH_CHECKOUT"]), os.environ["TAU2_BENCH_PYTHON"]


def scripts_of(domain, split, retrieval, tasks, repeats, seed):
    loaded = suite(domain, split, retrieval, CHECKOUT)
    writer, ids = Writer(loaded, retrieval, seed), Random(seed).sample(loaded.task_ids, tasks or len(loaded.task_ids))
    return [writer.script(task_id, repeat) for task_id in ids for repeat in range(repeats)]


def compare(seed, keep, domains):
    """`keep` holds upstream's answers, which take a quarter of an hour."""
    parts = [(domain, "base", "bm25", None, 5) for domain in DOMAINS] + [("telecom", "full", "bm25", 40, 4)]
    parts += [("banking_knowledge", "base", name, 2 if name == "full_kb" else 6, 5) for name in RETRIEVAL[1:]]
    totals = Counter()
    for domain, split, *rest in (part for part in parts if part[0] in domains):
        scripts = scripts_of(domain, split, *rest, seed)
        with TemporaryDirectory() as scratch:
            kept = Path(keep or scratch, f"{digest(scripts)}.json")
            if not kept.exists():
                kept.write_text(json.dumps(ask_upstream(PYTHON, "play", scripts=scripts)))
            theirs = json.loads(kept.read_text())
            ours = asyncio.run(play_here(CHECKOUT, scripts, Path(scratch, "run"), split))
        counts = Counter()
        for script, here, there in zip(scripts, ours, theirs, strict=True):
            kind = ("golden", "idle", "seeded")[min(script["repeat"], 2)]
            counts.update([kind, f"{kind} passed"] if there.get("reward") else [kind])
            counts.update({there.get("stop_reason", "upstream failed"): 1, "requests": len(there.get("requests", ()))})
            if difference := first_difference(here, there):
                counts["DIFFERENT"] += 1
                print(script["task"], script["repeat"], difference)
        print(domain, split, rest[0], dict(counts), flush=True)
        totals += counts
    print("all", dict(totals))
    return totals["DIFFERENT"]


def typical(domain, count=42):
    """Golden episodes of 6 to 13 model calls. In banking_knowledge the agent first searches twice."""
    scripts = scripts_of(domain, "base", "bm25", None, 1, 0)
    for script in scripts if domain == "banking_knowledge" else ():
        queries = (f"{topic} {script['task']}" for topic in ("credit card annual fee", "how to verify a customer"))
        script["agent"][:0] = [[None, [["KB_search", {"query": query}]]] for query in queries]
    return [script for script in scripts if 6 <= len(script["agent"]) + len(script["user"]) + 1 <= 13][:count]


class ScriptedChat:
    """A function in place of the model call, as upstream has here. With `parked`, the user's goodbye never comes."""

    def __init__(self, scripts, parked=None):
        self._scripts, self._parked = {script["task"]: script for script in scripts}, parked

    chat = staticmethod(MessageChat)

    async def reply(self, chat, caller):
        reply = reply_to(self._scripts[caller.task_id], caller.role, chat.messages)
        if self._parked is not None and reply["content"] == STOP:
            self._parked.append(caller)
            await asyncio.Event().wait()
        calls = [ToolCall(call["id"], **call["function"]) for call in reply.get("tool_calls", ())]
        return Turn(reply["content"] or "", calls, "stop", Usage())


async def in_process(domain, scripts, repeats=10):
    """CPU seconds of a trial without HTTP or storage."""
    samplers = {role: Sampler(ScriptedChat(scripts)) for role in ("agent", "user", "judge")}
    setup = Setup(suite(domain, path=CHECKOUT), agent, samplers)
    for count in (1, repeats):
        started = time.process_time()
        for script in scripts * count:
            assert (await play_offline(setup, script["task"], 0)).passed
    return (time.process_time() - started) / len(scripts) / repeats


def serve(scripts, listener):
    web.run_app(scripted_model(scripts), sock=listener, print=None)


def whole_run(scripts, repeats=20):
    """CPU seconds that each further trial adds to a sweep: over HTTP to another process, and into Parquet."""
    spent = []
    with socket.create_server(("127.0.0.1", 0)) as listener, TemporaryDirectory() as scratch:
        for number, count in enumerate((2, 2, 2 + repeats)):
            repeated = [script | {"repeat": repeat} for script in scripts for repeat in range(count)]
            server = get_context("spawn").Process(target=serve, args=(repeated, listener))
            server.start()
            try:
                sweep, started = sweep_of(CHECKOUT, repeated, listener.getsockname()[1]), time.process_time()
                run = rollmill.run(sweep, out=Path(scratch, str(number)), quiet=True)
                spent.append(time.process_time() - started)
            finally:
                server.kill()
                server.join()
            assert run.report().arms[0].passes == len(repeated)
    return (spent[2] - spent[1]) / len(scripts) / repeats


async def live_bytes(domain):
    """Of each base task's golden episode, waiting for the user's last words: the mean and the most."""
    scripts, parked, sizes = scripts_of(domain, "base", "bm25", None, 1, 0), [], []
    samplers = {role: Sampler(ScriptedChat(scripts, parked)) for role in ("agent", "user", "judge")}
    setup = Setup(suite(domain, path=CHECKOUT), agent, samplers)
    trials = []
    for script in scripts:
        for measured in (False, True):  # the first trial of a task makes what they share
            if measured:
                tracemalloc.start()
            trials.append(asyncio.create_task(play_offline(setup, script["task"], 0)))
            while len(parked) < len(trials):
                await asyncio.sleep(0)
        sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    return fmean(sizes), max(sizes)


def cost(domains):
    for domain in domains:
        scripts = typical(domain)
        theirs = median(result["cpu_s"] for result in ask_upstream(PYTHON, "time", scripts=scripts))
        alone, whole = asyncio.run(in_process(domain, scripts)), whole_run(scripts)
        mean, most = asyncio.run(live_bytes(domain))
        print(
            f"{domain}, {len(scripts)} episodes: upstream {theirs * 1e3:.0f} ms; here {alone * 1e3:.1f} ms "
            f"(1/{theirs / alone:.0f}), with HTTP and storage {whole * 1e3:.1f} ms (1/{theirs / whole:.0f}); "
            f"live {mean / 1e3:.0f} KB, at most {most / 1e3:.0f}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["compare", "cost"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep")
    parser.add_argument("--domains", nargs="+", default=DOMAINS)
    options = parser.parse_args()
    if options.command == "cost":
        cost(options.domains)
    else:
        sys.exit(bool(compare(options.seed, options.keep, options.domains)))

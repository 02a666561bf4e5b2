"""tau2-bench against upstream's runner. Needs TAU2_BENCH_CHECKOUT, and TAU2_BENCH_PYTHON with tau2 installed.

python -m tests.perf.tau2_bench compare [--seed N] [--keep FOLDER]    every request, observation and reward
python -m tests.perf.tau2_bench cost                                  CPU and memory of a trial
"""

import argparse
import asyncio
import json
import os
import sys
from collections import Counter
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from rollmill_envs.digest import digest
from rollmill_tasks.tau2_bench import RETRIEVAL, suite
from tests.tasks.tau2_bench.comparison import ask_upstream, first_difference, play_here
from tests.tasks.tau2_bench.scripts import Writer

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


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["compare", "cost"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep")
    parser.add_argument("--domains", nargs="+", default=DOMAINS)
    options = parser.parse_args()
    sys.exit(bool(compare(options.seed, options.keep, options.domains)))

"""What rollmill costs a trial, over every process: loop8 against a bare loop, and tau-bench's airline replay.

python -m tests.perf.overhead [--rounds N] [--only loop8|airline] [--peer COMMAND]

The replay needs tau-bench's data and `airline_gpt4o_replay.jsonl.gz` in $ROLLMILL_DATA/tau-bench.
The exit status is 1 if a target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
from functools import partial
from operator import truediv
from pathlib import Path
from statistics import median

import uvloop

from rollmill.simulator import Behaviour
from rollmill.simulator.recordings import Recordings
from rollmill_tasks.loader import SuiteRef
from tests.perf import harness
from tests.perf.loop8.mock import LATENCY_S, Mock
from tests.perf.loop8.suite import TASKS
from tests.perf.loop8.workload import TURNS
from tests.support import loop_agent

LIVE = 100
CPU_SIZES = (500, 4000)
LONG_SIZES = (100, 300)
LIVE_SIZES = (500, 2500)
PACED_GAP_S, PACED_LIVE, PACED_SIZES = 0.01, 300, (600, 3000)

# Upstream's own runner, measured on the same replay and the same kind of machine.
UPSTREAM_CPU_MS = 1100
UPSTREAM_KB = 19_000


class Loop8:
    def __init__(self, mock, base_url):
        self.mock, self.base_url = mock, base_url

    async def bare(self, trials, live):
        with harness.scratch() as folder:
            module = "tests.perf.loop8.bare"
            return await harness.measure([sys.executable, "-m", module, self.base_url, trials, live, folder / "out"])

    async def rollmill(self, trials, live, strategy="tool-calling"):
        suite = {"use": str(harness.ROOT / "tests/perf/loop8/suite.py"), "limit": min(trials, TASKS)}
        sweep = harness.sweep_for(suite, self.base_url, repeats=max(1, trials // TASKS), concurrency=live)
        sweep["agent"]["strategy"] = strategy
        return await harness.measure_sweep(sweep, passes=trials)

    async def cpu_ms(self, run, live=LIVE, sizes=CPU_SIZES):
        async def cost(trials):
            self.mock.calls = 0
            usage = await run(trials, live)
            assert self.mock.calls == trials * TURNS
            return usage.cpu_s * 1000

        return await harness.slope(cost, *sizes)

    async def live_kb(self, run):
        async def cost(trials):
            self.mock.hold = harness.Hold(trials)
            await run(trials, trials)
            rss, self.mock.hold = self.mock.hold.rss, None
            return rss / 1000

        return await harness.slope(cost, *LIVE_SIZES)


async def peer_ms(command):
    async def cost(trials):
        printed = json.loads(subprocess.check_output(command.format(trials=trials, live=50), shell=True))
        if not printed["ok"]:
            raise RuntimeError(f"the peer's trials did not all pass: {printed}")
        return printed["cpu_s"] * 1000

    return await harness.slope(cost, 50, 350)


async def loop8(options):
    async with (mock := Mock()).listen() as base_url:
        loop, floors, ours, own = Loop8(mock, base_url), [], [], []
        sizes = CPU_SIZES if TURNS == 8 else LONG_SIZES
        for _ in range(options.rounds):
            floors.append(await loop.cpu_ms(loop.bare, sizes=sizes))
            ours.append(await loop.cpu_ms(loop.rollmill, sizes=sizes))
            print(f"{TURNS} turns, CPU a trial: bare loop {floors[-1]:.2f} ms, rollmill {ours[-1]:.2f} ms", flush=True)
            if TURNS == 8:
                own.append(await loop.cpu_ms(partial(loop.rollmill, strategy=loop_agent.__file__)))
                print(f"  with an agent function: {own[-1]:.2f} ms", flush=True)
        ratio = median(map(truediv, ours, floors))
        met = [harness.verdict(f"{TURNS} turns, CPU against the bare loop", ratio, "x", options.limit)]
        if TURNS != 8:
            return all(met)
        met.append(
            harness.verdict("the same with an agent function", median(map(truediv, own, floors)), "x", options.limit)
        )
        if options.peer:
            peer = await peer_ms(options.peer)
            met.append(harness.verdict(f"CPU against the peer's {peer:.0f} ms", 100 * median(ours) / peer, "%", 5))
        mock.gap_s = PACED_GAP_S
        floor, paced = [await loop.cpu_ms(run, PACED_LIVE, PACED_SIZES) for run in (loop.bare, loop.rollmill)]
        label = f"paced events, against the bare loop's {floor:.2f} ms"
        met.append(harness.verdict(label, paced / floor, "x", options.limit))
        mock.gap_s = 0
        crowded = await loop.cpu_ms(loop.rollmill, live=10_000, sizes=(10_000, 20_000))
        met.append(
            harness.verdict(f"CPU at 10,000 live ({crowded:.2f} ms) against 100", crowded / median(ours), "x", 1.3)
        )
        print(f"a live trial: bare loop {await loop.live_kb(loop.bare):.0f} KB, ", end="")
        print(f"rollmill {await loop.live_kb(loop.rollmill):.0f} KB", flush=True)
    long = [sys.executable, "-m", __spec__.name, "--only", "loop8", "--rounds", "1", "--limit", str(ratio)]
    return subprocess.call(long, env=os.environ | {"LOOP_TURNS": "200"}) == 0 and all(met)


async def airline():
    replay = Path(os.environ.get("ROLLMILL_DATA", "")) / "tau-bench/airline_gpt4o_replay.jsonl.gz"
    if not replay.is_file():
        sys.exit(f"The airline replay needs $ROLLMILL_DATA/tau-bench/{replay.name}.")
    recordings = Recordings(replay)
    simulator = harness.HoldingSimulator(
        [SuiteRef("tau-bench", {"domain": "airline"})],
        Behaviour(replay=replay, latency=LATENCY_S),
        last_turn=lambda trial: len(recordings.replies(trial)) - 1,
    )
    cpu_s, live_bytes = await harness.simulated_costs(
        simulator,
        {"use": "tau-bench", "domain": "airline"},
        harness.Block(repeats=4, trials=200, passes=84),
        cpu_sizes=(200, 1400),
        live_sizes=(200, 1000),
    )
    quick = harness.verdict("airline replay, CPU a trial", cpu_s * 1000, "ms", UPSTREAM_CPU_MS / 50)
    return harness.verdict("airline replay, memory a live trial", live_bytes / 1000, "KB", UPSTREAM_KB / 100) and quick


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="measurements of loop8's CPU")
    parser.add_argument("--only", choices=("loop8", "airline"))
    parser.add_argument("--limit", type=float, default=1.2, help="the most CPU allowed, against the bare loop")
    parser.add_argument("--peer", help="a command that runs {trials} of loop8 at {live}, and prints JSON: cpu_s, ok")
    options = parser.parse_args()
    met = [options.only == "airline" or await loop8(options), options.only == "loop8" or await airline()]
    return not all(met)


if __name__ == "__main__":
    sys.exit(uvloop.run(main()))

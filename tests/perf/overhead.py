"""What rollmill costs a trial, over every process: loop8 against a bare loop, and tau-bench's airline replay.

python -m tests.perf.overhead [--rounds N] [--only loop8|airline]. The replay needs tau-bench's data and
`airline_gpt4o_replay.jsonl.gz` in $ROLLMILL_DATA/tau-bench. The exit status is 1 if a target is missed.
"""

import argparse
import os
import sys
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

LIVE = 100
CPU_SIZES = (500, 4000)
LIVE_SIZES = (500, 2500)

# Upstream's own runner, measured on the same replay and the same kind of machine.
UPSTREAM_CPU_MS = 1100
UPSTREAM_KB = 19_000


async def loop8(rounds):
    mock = Mock()
    async with mock.listen() as base_url:

        async def bare(trials, live):
            with harness.scratch() as folder:
                module = "tests.perf.loop8.bare"
                return await harness.measure([sys.executable, "-m", module, base_url, trials, live, folder / "out"])

        async def rollmill(trials, live):
            suite = {"use": "tests.perf.loop8.suite"}
            sweep = harness.sweep_for(suite, base_url, repeats=trials // TASKS, concurrency=live)
            return await harness.measure_sweep({**sweep, "directory": str(harness.ROOT)}, passes=trials)

        async def cpu_ms(run):
            async def cost(trials):
                mock.calls = 0
                usage = await run(trials, LIVE)
                assert mock.calls == trials * TURNS
                return usage.cpu_s * 1000

            return await harness.slope(cost, *CPU_SIZES)

        async def live_kb(run):
            async def cost(trials):
                mock.hold = harness.Hold(trials)
                await run(trials, trials)
                return mock.hold.rss / 1000

            return await harness.slope(cost, *LIVE_SIZES)

        ratios = []
        for _ in range(rounds):
            floor, ours = await cpu_ms(bare), await cpu_ms(rollmill)
            ratios.append(ours / floor)
            print(f"loop8, CPU a trial: bare loop {floor:.2f} ms, rollmill {ours:.2f} ms", flush=True)
        print(f"loop8, a live trial: bare loop {await live_kb(bare):.0f} KB, rollmill {await live_kb(rollmill):.0f} KB")
    return harness.verdict("loop8, CPU against the bare loop (median)", median(ratios), "x", 2)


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
    options = parser.parse_args()
    met = [options.only == "airline" or await loop8(options.rounds), options.only == "loop8" or await airline()]
    return not all(met)


if __name__ == "__main__":
    sys.exit(uvloop.run(main()))

"""ThinkingBox's golden calls over HTTP and through Ray: CPU a trial and memory a live trial, over every process.

python -m tests.perf.thinkingbox DATA_CHECKOUT [FRAMEWORK_CHECKOUT]
"""

import sys

import uvloop

from rollmill.simulator import Behaviour
from rollmill_tasks.loader import load_suite, resolve_ref
from tests.perf import harness

TASKS = 507

# Upstream's own runner, measured on the same replay and the same kind of machine.
UPSTREAM_CPU_MS = 3200
UPSTREAM_KIB = 91 * 1024


async def main(path, framework=None):
    ref = resolve_ref("thinkingbox", {"path": path, "framework": framework})
    suite = load_suite(ref)
    simulator = harness.HoldingSimulator(
        [ref], Behaviour(mistakes=0, latency=0.05), last_turn=lambda trial: len(suite.describe(trial.task_id).solution)
    )
    cpu_s, live_bytes = await harness.simulated_costs(
        simulator,
        {"use": "thinkingbox", **ref.options},
        harness.Block(repeats=1, trials=TASKS, passes=TASKS),
        cpu_sizes=(TASKS, 6 * TASKS),
        live_sizes=(TASKS, 4 * TASKS),
    )
    quick = harness.verdict("ThinkingBox, CPU a trial", cpu_s * 1000, "ms", UPSTREAM_CPU_MS / 200)
    small = harness.verdict("ThinkingBox, memory a live trial", live_bytes / 1024, "KiB", UPSTREAM_KIB / 300)
    return not (quick and small)


if __name__ == "__main__":
    sys.exit(uvloop.run(main(*sys.argv[1:])))

"""Time and memory of `rollmill report` on large runs: python -m tests.perf.report [TRIALS ...] [--repeats N].

Runs are written first, with the product's own shard writer, and each report is a new process.
"""

import argparse
import os
import sys
import time
from multiprocessing import get_context
from tempfile import TemporaryDirectory

ARMS = {f"m{m},temperature={t}": {"agent.model": f"m{m}", "agent.temperature": t} for m in range(6) for t in "01"}
SHARD_ROWS = 100_000


def write_large_run(location, trials, repeats=20, finished=1.0, labelled=False):
    """Twelve arms that advance together, with every column that a report reads filled in. `labelled` adds maps."""
    import numpy as np
    import pyarrow as pa

    from rollmill.store.folder import open_folder
    from rollmill.store.manifest import CellRecord, Manifest
    from rollmill.store.schema import TRIALS
    from rollmill.store.shards import publish_shard
    from rollmill.store.writer import write_run

    tasks = -(-trials // (len(ARMS) * repeats))
    cells = [CellRecord(suite="shop", arm=arm, factors=ARMS[arm], tasks=tasks, repeats=repeats) for arm in ARMS]
    write_run(location, Manifest(name="large", cells=cells), [])
    random = np.random.default_rng(0)
    ease, total = random.beta(0.7, 0.7, tasks), int(tasks * len(ARMS) * repeats * finished)
    task_ids = pa.array([f"retail_group.py:test_case_{task:07}" for task in range(tasks)])

    def pick(options, codes, kind=None):
        return pa.array(options, kind).take(codes)

    for number, start in enumerate(range(0, total, SHARD_ROWS), 1):
        index = np.arange(start, min(start + SHARD_ROWS, total))
        size, arm, task = len(index), index % len(ARMS), index // len(ARMS) % tasks
        passed = random.random(size) < ease[task] * (1 - arm / 40)
        flaw = np.where(passed, 0, random.integers(1, 4, size))
        columns = {
            "trial_id": [f"{value * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128:032x}" for value in index.tolist()],
            "suite": pa.repeat("shop", size),
            "task_id": task_ids.take(task),
            "arm": pick(list(ARMS), arm),
            "factors": pick(list(ARMS.values()), arm, TRIALS.field("factors").type),
            "repeat": index // (len(ARMS) * tasks),
            "domain": pick(["retail", "travel", "insurance", "bank", "consulting"], task % 5),
            "model": pick([levels["agent.model"] for levels in ARMS.values()], arm),
            "passed": passed,
            "reward": np.where(passed, 1, random.random(size)),
            "stop_reason": pick(["finished", "finished", "user_stop", "max_steps"], flaw),
            "failure": pick([None, "wrong_update", "unrepaired_tool_error", "unfinished"], flaw),
            "difference_kinds": pick([[], ["wrong_value", "extra_effect"], ["missing_effect"], []], flaw),
            "difference_fields": pick([[], ["orders.status", "refunds"], ["orders.items"], []], flaw),
            "error_tools": pick([[], [], ["exchange_items"], []], flaw),
            "tool_faults": random.integers(0, 2, size),
            "messages": pa.repeat('[{"role": "user", "content": "Please refund my order."}]', size),
            **{name: random.integers(1, 30, size) for name in ("steps", "tool_calls")},
            **{name: random.integers(100, 90_000, size) for name in ("input_tokens", "output_tokens")},
            **{name: random.random(size) for name in ("cost_usd", "user_cost_usd", "duration_s")},
        }
        if labelled:
            starts = np.arange(size + 1, dtype=np.int32)
            columns["metrics"] = pa.MapArray.from_arrays(starts, pa.repeat("helpful", size), random.random(size))
            columns["metadata"] = pa.MapArray.from_arrays(starts, pa.repeat("tier", size), pick(["a", "b"], task % 2))
        table = pa.table({f.name: columns.get(f.name, pa.nulls(size, f.type)) for f in TRIALS}, schema=TRIALS)
        groups = (table.slice(first, 4096) for first in range(0, size, 4096))
        publish_shard(open_folder(location), "trials", number, groups)


def measure(*arguments):
    command = [sys.executable, "-c", "from rollmill.cli import main; main()", "report", *arguments]
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    started = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ, file_actions=quiet), 0)
    assert status == 0
    wall, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    return f"{wall:6.2f} s wall {cpu:6.2f} s CPU {usage.ru_maxrss / 1024:6.0f} MiB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", type=int, nargs="*", default=[240, 121_680, 10_000_000])
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--finished", type=float, default=1.0, help="the share of the plan that has rows")
    options = parser.parse_args()
    for trials in options.trials:
        with TemporaryDirectory() as run:
            # In another process, as a child's peak memory starts from its parent's.
            writer = get_context("spawn").Process(
                target=write_large_run, args=(run, trials, options.repeats, options.finished)
            )
            writer.start()
            writer.join()
            print(f"{trials:>12,} trials             {measure(run)}")
            print(f"{trials:>12,} trials by domain   {measure(run, '--by', 'domain')}")


if __name__ == "__main__":
    main()

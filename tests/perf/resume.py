"""How much later a run with a million finished trials makes its first new call than a fresh run does.

python -m tests.perf.resume [FINISHED]
"""

import random
import sys
import time

import psutil

from rollmill.runtime.continuation import Continuation
from rollmill.runtime.schedule import Schedule
from rollmill.store.folder import open_folder
from rollmill.store.writer import write_run
from rollmill.sweep.load import load_sweep
from rollmill.sweep.planner import make_plan
from rollmill_workers.rows import Row
from tests.perf.harness import scratch, verdict
from tests.support.counter import Model, serving, start, wait_until, write_sweep

TASKS = 1000


def finished_rows(plan, count):
    """Each has a transcript of 2 KB that does not compress away."""
    schedule, (cell,), rng = Schedule(plan, {}), plan.job.cells, random.Random(0)
    for _ in range(count):
        lease = schedule.take(lambda cell: True)
        trial = {"trial_id": lease.trial_id, "task_id": lease.task_id, "repeat": lease.repeat}
        messages = b'["%s"]' % rng.randbytes(1000).hex().encode()
        yield Row(
            **trial,
            suite=cell.suite,
            arm=cell.arm,
            factors={},
            reward=1,
            passed=True,
            stop_reason="",
            messages=messages,
        )


def first_call(sweep, out, model):
    """Seconds until the first call, and the process's memory by then."""
    before, started = model.total, time.monotonic()
    with start("run", sweep, "--out", out) as process:
        wait_until(lambda: model.total > before)
        measured = time.monotonic() - started, psutil.Process(process.pid).memory_info().rss >> 20
        process.kill()
    return measured


def main(finished=1_000_000):
    with scratch() as folder, serving(Model()) as model:
        model.hold = lambda task, turn: True
        sweep = write_sweep(folder, model, tasks=TASKS, repeats=finished // TASKS + 1, run={"concurrency": 1})
        plan = make_plan(load_sweep(sweep))
        write_run(folder / "old", plan.manifest, finished_rows(plan, finished))
        Continuation(plan).store(open_folder(folder / "old"))
        fresh, resumed = (first_call(sweep, folder / out, model) for out in ("new", "old"))
    print(f"fresh: {fresh[0]:.2f} s, {fresh[1]} MiB; with {finished:,} finished: {resumed[0]:.2f} s, {resumed[1]} MiB")
    return verdict("delay of the first new trial", resumed[0] - fresh[0], "s", 5)


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))

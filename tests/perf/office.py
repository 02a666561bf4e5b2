"""The office suite: are generated tasks sound, how fast are they made, and how large is a live trial?

python -m tests.perf.office [TASKS] [SEED]
"""

import asyncio
import gc
import statistics
import sys
import tracemalloc
from itertools import cycle, product
from time import process_time

from rollmill_tasks.office import suite
from rollmill_tasks.office.families import FAMILIES
from tests.support.office import play, start

SETTINGS = list(product(("easy", "medium", "hard"), ("api", "direct")))


def task_ids(count, seed):
    """Train-style ids, but of every family."""
    names = list(FAMILIES)
    return [f"{names[index % len(names)]}.train{seed}-{index // len(names)}" for index in range(count)]


async def soundness(count, seed):
    suites = [suite(difficulty=difficulty, toolset=toolset) for difficulty, toolset in SETTINGS]
    turns = cycle(office for office in suites for _ in FAMILIES)
    unsolved = paid_for_nothing = 0
    for task_id, office in zip(task_ids(count, seed), turns, strict=False):
        seen, solved = await play(office, task_id, office.task(task_id).solution)
        _, idle = await play(office, task_id, [])
        if not solved.passed or any(each.error for each in seen):
            unsolved += 1
            print("unsolved:", task_id, office.identity()["version"])
        paid_for_nothing += idle.reward > 0
    print(f"{count:,} tasks at seed {seed}: {unsolved} solutions fail, {paid_for_nothing} pay for doing nothing")
    return unsolved + paid_for_nothing


async def costs(difficulty, toolset, seed):
    office = suite(difficulty=difficulty, toolset=toolset)
    ids = task_ids(30 * len(FAMILIES), seed)
    warm_up, weighed, timed = (
        ids[: 2 * len(FAMILIES)],
        ids[2 * len(FAMILIES) : 12 * len(FAMILIES)],
        ids[12 * len(FAMILIES) :],
    )
    for task_id in warm_up:
        await play(office, task_id, office.task(task_id).solution)

    async def solved(task_id):
        environment = await start(office, task_id)
        for step in office.task(task_id).solution:
            await environment.call(step.name, dict(step.arguments))
        return environment

    first, further, live = [], [], []
    gc.collect()
    gc.freeze()
    for turn in range(len(FAMILIES)):
        family = weighed[turn :: len(FAMILIES)]
        for sizes in (first, further):
            tracemalloc.start()
            live += [await solved(task_id) for task_id in family]
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0] / 1000 / len(family))
            tracemalloc.stop()
    times = []
    for task_id in timed:
        began = process_time()
        office.task(task_id)
        times.append((process_time() - began) * 1000)
    print(
        f"{difficulty:6} {toolset:6}  make a task: mean {statistics.mean(times):.2f} ms, "
        f"p99 {statistics.quantiles(times, n=100)[98]:.2f} ms  "
        f"a task with its first trial: mean {statistics.mean(first):.0f} KB, largest family {max(first):.0f} KB  "
        f"each further trial: mean {statistics.mean(further):.1f} KB, largest family {max(further):.1f} KB"
    )


async def main(count=10_000, seed=0):
    for difficulty, toolset in SETTINGS:
        await costs(difficulty, toolset, seed)
    return await soundness(count, seed)


if __name__ == "__main__":
    sys.exit(bool(asyncio.run(main(*map(int, sys.argv[1:])))))

"""The office suite: are generated tasks sound, do shortcuts pay, and what do tasks and live trials cost?

python -m tests.perf.office [TASKS] [SEED] [soundness|shortcuts|surface|costs ...]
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
from rollmill_tasks.office.splits import family_of
from tests.support.office import play, start, task_ids
from tests.support.office_shortcuts import REPLIES, accuracy, margins, mean_rewards, skeleton, surface_examples

SETTINGS = list(product(("easy", "medium", "hard"), ("api", "direct")))


async def soundness(count, seed):
    suites = [suite(difficulty=difficulty, toolset=toolset) for difficulty, toolset in SETTINGS]
    turns = cycle(office for office in suites for _ in FAMILIES)
    unsolved = paid_for_nothing = 0
    for task_id, office in zip(task_ids(count, seed), turns, strict=False):
        task = office.task(task_id)
        seen, solved = await play(office, task_id, task.solution, task.answer)
        _, idle = await play(office, task_id, [])
        if not (solved.passed and solved.reward == 1) or any(each.error for each in seen):
            unsolved += 1
            print("unsolved:", task_id, office.identity()["version"])
        paid_for_nothing += idle.reward > 0
    print(f"{count:,} tasks at seed {seed}: {unsolved} solutions fail, {paid_for_nothing} pay for doing nothing")
    return unsolved + paid_for_nothing


async def shortcuts(count, seed):
    means = await mean_rewards(suite(), task_ids(count, seed), "medium")
    print(f"{f'mean reward on {count:,} medium tasks':45}", *(f"{reply:>22}" for reply in REPLIES))
    for name in sorted(means, key=lambda name: -means[name][0]):
        print(f"{name:45}", *(f"{reward:22.3f}" for reward in means[name]))
    alike, crossed = margins(means)
    print(
        f"the worst slip leads all shortcuts by {alike:.3f}, and the named ones by {crossed:.3f} whatever each replies"
    )
    return int(min(alike, crossed) <= 0)


async def surface(count, seed):
    for difficulty in ("easy", "medium"):
        office = suite(split="train", seed=seed, limit=2400, difficulty=difficulty)
        skeletons = {skeleton(office.task(task_id).prompt) for task_id in office.task_ids}
        print(f"2,400 {difficulty} train tasks have {len(skeletons):,} request skeletons")
    stories = [family_of(task_id).tell(task_id, "medium") for task_id in task_ids(count, seed)]
    trailing = [story.asked[-1].allowed for story in stories if story.asked[-1] is not story.main]
    print(f"{statistics.mean(trailing):.1%} of {len(trailing):,} trailing side requests are allowed")
    leaks = 0
    for question, examples in surface_examples(stories).items():
        share, tried = accuracy(examples), len(examples) // 2
        print(f"a logistic regression is right on {share:.1%} of {tried:,}: {question}")
        leaks += share > 0.5 + 2 / tried**0.5  # four standard errors
    return leaks


async def costs(count, seed):
    for difficulty, toolset in SETTINGS:
        await _costs(difficulty, toolset, seed)
    return 0


async def _costs(difficulty, toolset, seed):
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


async def main(count=10_000, seed=0, *names):
    parts = {part.__name__: part for part in (costs, soundness, shortcuts, surface)}
    return sum([await parts[name](int(count), int(seed)) for name in names or parts])


if __name__ == "__main__":
    sys.exit(bool(asyncio.run(main(*sys.argv[1:]))))

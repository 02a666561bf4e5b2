"""AutomationBench's searches beside upstream's own, in one run, and the CPU of a trial's other parts.

python -m tests.perf.automationbench CHECKOUT
"""

import asyncio
import json
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from rollmill_envs.protocol import Ending, TrialContext
from rollmill_tasks.automationbench import suite
from rollmill_tasks.automationbench.catalogue import load_catalogue
from rollmill_tasks.automationbench.location import find_package
from rollmill_tasks.automationbench.stand_ins import STAND_INS
from rollmill_tasks.upstream.private_import import PrivatePackage
from tests.perf import harness


async def cpu_ms(action, items):
    started = time.process_time()
    for item in items:
        await action(item)
    return (time.process_time() - started) * 1000 / len(items)


async def main(checkout):
    package, bench = find_package(checkout), suite(checkout)
    tasks = load_catalogue(package).tasks.values()
    queries = sorted({check["type"].replace("_", " ") for task in tasks for check in json.loads(task.assertions)})
    environment = bench.open(bench.task_ids[0], TrialContext(0))

    async def ours(query):
        await environment.call("api_search", {"query": query})

    async def theirs(query):
        untouched.api_search(query)

    async def trial(task_id):
        environment = bench.open(task_id, TrialContext(0))
        await environment.call("api_fetch", {"method": "GET", "url": "gmail/v1/users/me/messages"})
        await environment.grade(Ending("finished", []))

    with TemporaryDirectory() as scratch:
        link = Path(scratch, package.name)
        link.symlink_to(package)
        untouched = PrivatePackage(link, STAND_INS).module("tools.api.search")
        untouched.INDEX_FILE = Path(scratch, "index.txt")
        await theirs("warm")
        upstream_ms = await cpu_ms(theirs, queries[::5])
    await ours("warm")
    print(f"Upstream's search: {upstream_ms:.1f} ms. Ours, for a new query: {await cpu_ms(ours, queries):.2f} ms.")
    print(f"Building a world, one request and grading: {await cpu_ms(trial, bench.task_ids):.1f} ms.")
    return not harness.verdict("A repeated search", await cpu_ms(ours, queries * 10), "ms", upstream_ms / 20)


if __name__ == "__main__":
    sys.exit(asyncio.run(main(Path(sys.argv[1]))))

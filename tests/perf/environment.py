"""What snapshots and `Suite` cost, beside plain dicts in the same run: python -m tests.perf.environment"""

import asyncio
import copy
import gc
import json
import time
import tracemalloc

from rollmill import Ending, Suite, Task, TrialContext, call, check
from rollmill_envs.state.snapshot import BaseState

STEPS = [{"order_id": f"o{i}", "quantity": i + 1, "note": "asked"} for i in range(7)]
ENDING = Ending("finished", [])


def orders(count):
    def row(i):
        items = [{"sku": f"{i}-{n}", "price": 9.5, "options": {"colour": "red"}} for n in range(3)]
        return {"user": f"u{i % 50}", "quantity": 0, "address": {"city": "c", "zip": str(i)}, "items": items}

    return {"orders": {f"o{i}": row(i) for i in range(count)}}


def update(db, order_id: str, quantity: int, note: str):
    db["orders"][order_id]["quantity"] = quantity
    return "Updated."


def update_flat(db, order_id: str, quantity: int, note: str):
    db["orders"][order_id] = quantity
    return "Updated."


def suite_of(tool, state, tasks=1):
    solution = [call(tool.__name__, **step) for step in STEPS]
    return Suite("s", state=state, tools=[tool], tasks=[Task(str(i), "Go.", solution=solution) for i in range(tasks)])


def microseconds(work, repeats):
    best = float("inf")
    for _ in range(5):
        started = time.process_time()
        for _ in range(repeats):
            work()
        best = min(best, time.process_time() - started)
    return best / repeats * 1e6


async def started_trial(suite, tool, steps):
    env = suite.open("0", TrialContext(0))
    await env.reset()
    for step in steps:
        await env.call(tool.__name__, dict(step))
    return env


async def trial_cost(label, tool, state):
    suite = suite_of(tool, state)
    times = []
    for _ in range(10):
        started = time.process_time()
        for _ in range(300):
            env = await started_trial(suite, tool, STEPS)
            assert (await env.grade(ENDING)).passed
        times.append((time.process_time() - started) / 300 * 1e6)
    tracemalloc.start()
    live = [await started_trial(suite, tool, STEPS[:1]) for _ in range(1000)]
    gc.collect()
    size = tracemalloc.get_traced_memory()[0] / len(live)
    tracemalloc.stop()
    print(f"{label}: 7 calls and a grade {min(times):.0f} us; a live trial after one write {size:.0f} bytes")


def scan_cost():
    data = orders(1000)
    base = BaseState(data)
    scans = {
        "top-level field": lambda rows: [key for key, row in rows if row["user"] == "u7"],
        "nested field": lambda rows: [key for key, row in rows if row["address"]["zip"] == "7"],
    }
    for label, scan in scans.items():

        def on_snapshot(scan=scan):
            db = base.fork()
            scan(db["orders"].items())
            db.settle()

        lazy = microseconds(on_snapshot, 10)
        plain = microseconds(lambda scan=scan: scan(data["orders"].items()), 50)
        shared = microseconds(lambda scan=scan: scan(base.fork()["orders"].shared_items()), 50)
        print(f"scan of 1,000 rows, {label}: {lazy:.0f} us; shared {shared:.0f}; plain {plain:.0f}")
    text = json.dumps(data)
    deep, parse = microseconds(lambda: copy.deepcopy(data), 1), microseconds(lambda: json.loads(text), 3)
    print(f"copying those rows instead: deepcopy {deep:.0f} us, json.loads {parse:.0f} us")


def definition_cost(count):
    started = time.process_time()
    checks = [[check(f"set {i}", lambda db, i=i: db["orders"]["o1"]["quantity"] == i)] for i in range(count)]
    tasks = [Task(str(i), "Go.", solution=[call("update", **STEPS[0])], checks=checks[i]) for i in range(count)]
    suite = Suite("s", state=orders(count), tools=[update], tasks=tasks)
    made = time.process_time()
    suite.identity()
    assert len({suite.task_identity(task_id)["grader"] for task_id in suite.task_ids}) == count
    print(
        f"{count:,} tasks and rows: defined in {made - started:.2f} s, digested in {time.process_time() - made:.2f} s"
    )


async def main():
    await trial_cost("7 scalars", update_flat, {"orders": {f"o{i}": 0 for i in range(7)}})
    for count in (10, 100_000):
        await trial_cost(f"{count:,} nested rows", update, orders(count))
    scan_cost()
    for count in (1000, 10_000):
        definition_cost(count)


if __name__ == "__main__":
    asyncio.run(main())

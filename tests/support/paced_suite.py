"""The counter sweep with a tool that is paced at 10 calls a second."""

from tests.support.counter import write_sweep

_SUITE = """
import asyncio, time
from pathlib import Path
from rollmill import Suite, Task, Tool

async def add(db, task: str, amount: int):
    with Path(__file__).with_name("times").open("a") as file:
        print(time.monotonic(), file=file)

tasks = [Task(id=f"t{n}", prompt=f"t{n}", says=["Done"]) for n in range(8)]
suite = Suite("paced", tools=[Tool.from_function(add, rpm=600)], tasks=tasks)
"""


def paced_sweep(folder, model, **sweep):
    path = write_sweep(folder, model, **sweep)
    (folder / "counter.py").write_text(_SUITE)
    return path


def call_times(folder):
    return sorted(map(float, (folder / "times").read_text().split()))

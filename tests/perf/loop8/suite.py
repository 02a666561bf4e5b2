"""loop8 as a user would write it: validated function tools, graded against a solution."""

from dataclasses import replace

from rollmill import Suite, Task, call
from rollmill_envs.tools import Tool
from tests.perf.loop8 import workload

TASKS = 100
SOLVED = "a solution"
"""The note by which a tool can tell that no model has called it."""


def amend(db, order_id: str, quantity: int, note: str) -> str:
    return workload.amend(db["orders"], order_id, quantity, note)


def suite_with(function):
    tool = Tool.from_function(function, description=workload.TOOL_DESCRIPTION)
    solution = [call(name, **arguments | {"note": SOLVED}) for name, arguments in workload.CALLS]
    return Suite(
        name="loop8",
        system=workload.SYSTEM,
        defaults={"agent": {"max_steps": workload.TURNS}},
        state={"orders": workload.START},
        tools=[replace(tool, name=name, parameters=workload.TOOL_PARAMETERS) for name in workload.TOOL_NAMES],
        tasks=[
            Task(id=str(customer), prompt=workload.opening(customer), solution=solution) for customer in range(TASKS)
        ],
    )


suite = suite_with(amend)

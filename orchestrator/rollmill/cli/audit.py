"""`rollmill audit`."""

import asyncio
import sys
import textwrap
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from rollmill.cli.run import SWEEP_SUFFIXES
from rollmill.terminal import counted, plain
from rollmill_envs.errors import InputError

if TYPE_CHECKING:
    from rollmill.runtime.audit import TaskAudit

_MOST_TASKS = 1_000_000


def command(
    suite: Annotated[str, typer.Argument(metavar="SUITE", help="Such as tau-bench:airline or ./suite.py.")],
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="OPTION=VALUE", help="One of the suite's options, or limit. Repeatable."),
    ] = None,
    format: Annotated[Literal["table", "json"], typer.Option("--format", "-f")] = "table",
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with 1 if a task is unsolvable, passes for free or cannot be played.")
    ] = False,
) -> None:
    """List the tasks whose solution fails, and those that pass by doing nothing. No model is called."""
    import msgspec

    from rollmill.runtime.audit import audit_task
    from rollmill.sweep.load import load_sweep, parse_assignments
    from rollmill.sweep.suites import SuiteLoader

    if suite.lower().endswith(SWEEP_SUFFIXES):
        raise InputError("audit takes one suite, not a sweep file: `rollmill audit ./suite.py`, or a built-in's name.")
    options = parse_assignments(f"suite.{assignment.removeprefix('suite.')}" for assignment in assignments or [])
    with redirect_stdout(sys.stderr):  # what a suite prints must not mix with the result
        loaded = SuiteLoader(load_sweep({"suites": [suite]}, options)).load(0, ())
    selection = loaded.selection
    if len(selection.task_ids) > _MOST_TASKS:
        raise InputError(f"{loaded.name} has over {_MOST_TASKS:,} tasks: choose some, as with --set limit=1000")

    async def audit() -> "list[TaskAudit]":
        return [await audit_task(selection.suite, task_id) for task_id in selection.task_ids]

    with redirect_stdout(sys.stderr):
        tasks = asyncio.run(audit())
    if format == "json":
        print(msgspec.json.encode({"suite": loaded.name, "tasks": tasks}).decode())
    else:
        print(plain("\n".join(_lines(loaded.name, tasks, "judge" in selection.suite.info.needs))))
    if strict and not all(task.is_sound for task in tasks):
        raise typer.Exit(1)


def _lines(name: str, tasks: "list[TaskAudit]", judged: bool) -> Iterator[str]:
    solved, solutions = (sum(task.solution_passes in kinds for task in tasks) for kinds in ([True], [True, False]))
    yield f"{name}: {counted(len(tasks), 'task')}, {solutions} with a solution, of which {solved} pass."
    findings = {
        "fail with their own solution": [
            task.task_id + f" (not met: {task.unmet})" * bool(task.unmet)
            for task in tasks
            if task.solution_passes is False
        ],
        "pass by doing nothing": [task.task_id for task in tasks if task.noop_passes],
        "pay partial credit for doing nothing": [
            f"{task.task_id} ({task.noop_reward:.3g})" for task in tasks if task.noop_reward and not task.noop_passes
        ],
        "could not be played": [f"{task.task_id} ({task.error})" for task in tasks if task.error],
    }
    for finding, found in findings.items():
        if found:
            yield f"\n{len(found)} of {len(tasks)} {finding}:"
            yield textwrap.indent(textwrap.fill(", ".join(found), 98, break_on_hyphens=False), "  ")
    if not any(findings.values()):
        yield "No task is unsolvable or passes for free."
    if judged:
        yield "\nNo judge was called: it was taken to approve of each solution, and not of doing nothing."

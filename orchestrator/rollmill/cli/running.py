"""What `run`, `resume` and `demo` share: signals, the closing table and the exit code."""

import asyncio
import shlex
import signal
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from rollmill.cli import WORK_LEFT
from rollmill.terminal import plain

if TYPE_CHECKING:
    from rollmill.runtime.launch import Outcome
    from rollmill.sweep.runner import Launch

Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, such as run.concurrency=64. Repeatable."),
]
Address = Annotated[str | None, typer.Option(metavar="RAY", help="Join this Ray cluster instead of starting one.")]

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_to_the_end(launch: "Launch", address: str | None = None) -> None:
    """Run, print the table, and exit with 3 if work is left."""
    import uvloop

    from rollmill.sweep.runner import shortfall

    stop = asyncio.Event()
    outcome = uvloop.run(_until_stopped(launch, address, stop))
    if not stop.is_set():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    if outcome.complete or (not stop.is_set() and any(arm.scored for arm in outcome.progress.arms)):
        _print_table(launch.out)
    if outcome.complete:
        return
    resume = ["rollmill", "resume", as_argument(launch.out), *(["--address", address] if address else [])]
    raising = ", with --set run.budget_usd=AMOUNT added" if "run.budget_usd" in str(outcome.reason) else ""
    print(f"{shortfall(outcome)}\nTo go on{raising}:\n  {plain(shlex.join(resume))}", file=sys.stderr)
    raise typer.Exit(WORK_LEFT)


def as_argument(location: str) -> str:
    """A path that a command will not take for an option."""
    return f"./{location}" if location.startswith("-") else location


async def _until_stopped(launch: "Launch", address: str | None, stop: asyncio.Event) -> "Outcome":
    loop = asyncio.get_running_loop()

    # Not the loop's own handlers, which end with it: a second Ctrl-C must not cut the saving or the last words short.
    def request_stop(*_: object) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(stop.set)

    for number in _STOP_SIGNALS:
        signal.signal(number, request_stop)
    return await launch.run(address, stop)


def _print_table(location: str) -> None:
    from rich.console import Console

    from rollmill.results import Run

    report = Run(location).report()
    if sys.stdout.isatty():
        Console().print(report)
    else:
        print(report)

"""What the commands that keep running share: signals, the closing table and the exit code."""

import asyncio
import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from rollmill.cli import WORK_LEFT, report
from rollmill.terminal import as_argument, plain
from rollmill.threads import AbandonableExecutor, closing_loop

if TYPE_CHECKING:
    from rollmill.runtime.runner import Launch

Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, such as run.concurrency=64. Repeatable."),
]
Address = Annotated[str | None, typer.Option(metavar="RAY", help="Join this Ray cluster instead of starting one.")]

AcceptChanges = Annotated[
    bool, typer.Option("--accept-changes", help="Go on after changes that no replay can check. The report notes it.")
]

_SECONDS_TO_STOP = 20
_SECONDS_OF_ECHO = 2
"""Launchers such as make and uv pass on a signal that the terminal has already delivered."""
_SHOW_CURSOR = "\x1b[?25h"


def run_to_the_end(launch: "Launch", address: str | None = None, show: Callable[[], None] | None = None) -> None:
    """Run, print the table or what `show` does, and exit with 3 if work is left."""
    import uvloop

    from rollmill.runtime.runner import shortfall
    from rollmill_workers.trial.fork_replay import NO_FORK

    resume = ["rollmill", "resume", as_argument(launch.out), *(["--address", address] if address else [])]
    command = plain(shlex.join(resume))
    loop = uvloop.new_event_loop()
    loop.set_default_executor(AbandonableExecutor())
    with closing_loop(loop), _stopping_on_signals(loop, command) as stop:
        outcome = loop.run_until_complete(launch.run(address, stop))
    if outcome.complete or (not stop.is_set() and any(arm.scored for arm in outcome.progress.arms)):
        show() if show else report.command([launch.location])
    if not outcome.complete:
        raising = ", with --set run.budget_usd=AMOUNT added" if "run.budget_usd" in str(outcome.reason) else ""
        in_vain = not stop.is_set() and not raising and NO_FORK in (outcome.progress.last_error or "")
        print(shortfall(outcome) + f"\nTo go on{raising}:\n  {command}" * (not in_vain), file=sys.stderr)
        raise typer.Exit(WORK_LEFT)
    if outcome.progress.estimate_note:
        print(outcome.progress.estimate_note, file=sys.stderr)


@contextmanager
def _stopping_on_signals(loop: asyncio.AbstractEventLoop, resume_command: str) -> Iterator[asyncio.Event]:
    """A signal asks the run to save and stop. If that hangs, leaving is safe: the journal is written all along."""
    stop = asyncio.Event()
    first_at: float | None = None

    def leave() -> None:
        os.write(
            2, os.fsencode(f"{_SHOW_CURSOR * os.isatty(2)}\nStopped without waiting. To go on:\n  {resume_command}\n")
        )
        os._exit(WORK_LEFT)

    deadline = threading.Timer(_SECONDS_TO_STOP, leave)
    deadline.daemon = True

    def on_signal(*_: object) -> None:
        nonlocal first_at
        if first_at is None:
            first_at = time.monotonic()
            loop.call_soon_threadsafe(stop.set)
            deadline.start()
        elif time.monotonic() - first_at > _SECONDS_OF_ECHO:
            leave()

    previous = {number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        deadline.cancel()
        if first_at is None:
            for number, handler in previous.items():
                signal.signal(number, handler)


def stop_on_a_signal() -> asyncio.Event:
    """For servers, which have nothing to save."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop

"""Running and opening sweeps from Python."""

import asyncio
import os
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollmill.results import Run
    from rollmill.runtime.launch import Outcome
    from rollmill.runtime.runner import Launch
    from rollmill.sweep.load import SweepSource

Location = str | os.PathLike[str]


class IncompleteRunWarning(UserWarning):
    """A run ended with trials left: after errors, or when its budget ran out."""


def open(location: Location) -> "Run":
    """Open a run directory, finished or not."""
    from rollmill.results import Run

    return Run(location)


def run(
    sweep: "SweepSource",
    *,
    out: Location | None = None,
    address: str | None = None,
    simulate: bool = False,
    overrides: Mapping[str, Any] | None = None,
    quiet: bool = False,
    reuse: Location | None = None,
    accept_changes: bool = False,
) -> "Run":
    """Run a sweep, or what is left of it in `out`. Works where an event loop is already running, as in a notebook.

    Args:
        sweep: A sweep file's path, a dict with its keys, or a `Sweep`.
        out: The run directory. Default: `runs/NAME`, or `runs/simulated/NAME`.
        address: A Ray cluster to join, instead of starting a private one.
        simulate: Send every call to the simulated model.
        overrides: Values by dotted key, such as `{"agent.temperature": 0.7}`.
        quiet: Show no progress.
        reuse: An earlier run, whose replies are kept wherever the request is the same.
        accept_changes: Go on with `out` after changes that no replay can check. The report notes it.

    Raises:
        InputError: The sweep is wrong, or is not the one that `out` holds.
        KeyboardInterrupt: After the run has been saved.

    Warns:
        IncompleteRunWarning: Trials are left; the result's `complete` is then false.
    """
    import uvloop

    from rollmill.threads import AbandonableExecutor, closing_loop

    _refuse_on_the_suite_thread()
    launch = _prepare(sweep, out, simulate, overrides, reuse, accept_changes)
    loop, stop = uvloop.new_event_loop(), asyncio.Event()
    loop.set_default_executor(AbandonableExecutor())

    def work() -> "Outcome":
        with closing_loop(loop):
            return loop.run_until_complete(launch.run(address, stop, quiet))

    # A loop in a thread of its own neither disturbs the caller's nor is torn apart by Ctrl-C.
    with ThreadPoolExecutor(1, "rollmill") as thread:
        try:
            outcome = thread.submit(work).result()
        finally:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(stop.set)
    return _result(launch, outcome)


async def run_async(
    sweep: "SweepSource",
    *,
    out: Location | None = None,
    address: str | None = None,
    simulate: bool = False,
    overrides: Mapping[str, Any] | None = None,
    quiet: bool = False,
    reuse: Location | None = None,
    accept_changes: bool = False,
) -> "Run":
    """`run`, on the caller's event loop. Cancelling it saves the run first."""
    _refuse_on_the_suite_thread()
    launch = await asyncio.to_thread(_prepare, sweep, out, simulate, overrides, reuse, accept_changes)
    stop = asyncio.Event()
    running = asyncio.ensure_future(launch.run(address, stop, quiet))
    try:
        return _result(launch, await asyncio.shield(running))
    except asyncio.CancelledError:
        stop.set()
        await running
        raise


def _refuse_on_the_suite_thread() -> None:
    """The run's tools would wait for this thread, and this thread for them."""
    from rollmill_envs.blocking.suite_thread import suite_thread
    from rollmill_envs.errors import InputError

    if suite_thread.is_current():
        raise InputError('a suite\'s own code cannot run a sweep. Put the call under `if __name__ == "__main__":`.')


def _prepare(
    sweep: "SweepSource",
    out: Location | None,
    simulate: bool,
    overrides: Mapping[str, Any] | None,
    reuse: Location | None,
    accept_changes: bool,
) -> "Launch":
    from rollmill.runtime.runner import prepare
    from rollmill.sweep.load import load_sweep

    started_in = os.getcwd()
    old = None if reuse is None else open(reuse)
    loaded = load_sweep(sweep, overrides, simulate=simulate)
    return replace(prepare(loaded, out, reuses=old, started_in=started_in), accept_changes=accept_changes)


def _result(launch: "Launch", outcome: "Outcome") -> "Run":
    from rollmill.runtime.runner import shortfall

    if not outcome.complete:
        message = f"{shortfall(outcome)} Run the sweep again with out={launch.out!r} to do the rest."
        warnings.warn(message, IncompleteRunWarning, stacklevel=3)
    return open(launch.location)

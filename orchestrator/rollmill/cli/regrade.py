"""`rollmill regrade`."""

import os
from typing import Annotated

import typer

from rollmill.cli.running import Address, Assignments, run_to_the_end


def command(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run whose trials to grade again.")],
    out: Annotated[str, typer.Option(metavar="RUN2", help="The new run; an existing one is resumed.")],
    sweep: Annotated[
        str | None, typer.Option(metavar="FILE", help="Take the suites and the judge from this sweep, not from RUN's.")
    ] = None,
    assignments: Assignments = None,
    address: Address = None,
) -> None:
    """Grade a run's trials with the suites as they are now. Neither the agent's model nor the user's is called."""
    from rollmill.runtime.runner import prepare
    from rollmill.store.reader import StoredRun
    from rollmill.sweep.load import load_sweep, parse_assignments, stored_sweep

    started_in = os.getcwd()
    original, overrides = StoredRun(run), parse_assignments(assignments or [])
    if sweep:
        loaded = load_sweep(sweep, {"simulate": original.manifest.sweep.get("simulate", False)} | overrides)
    else:
        loaded = stored_sweep(original.manifest, overrides)
    run_to_the_end(prepare(loaded, out, regrades=original, started_in=started_in), address)

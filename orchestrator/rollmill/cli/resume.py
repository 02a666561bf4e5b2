"""`rollmill resume`."""

import os
from typing import Annotated

import typer

from rollmill.cli.running import Address, Assignments, run_to_the_end


def command(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run directory.")],
    assignments: Assignments = None,
    address: Address = None,
) -> None:
    """Do what is left of a run, with the sweep that it stores. Trials that ended in an error are tried again."""
    from rollmill.runtime.runner import prepare
    from rollmill.store.reader import StoredRun
    from rollmill.sweep.load import parse_assignments, stored_sweep

    started_in = os.getcwd()
    manifest = StoredRun(run).manifest
    sweep = stored_sweep(manifest, parse_assignments(assignments or []))
    original = StoredRun(manifest.regraded_from) if manifest.regraded_from else None
    run_to_the_end(prepare(sweep, run, regrades=original, started_in=started_in), address)

"""`rollmill resume`."""

import os
from dataclasses import replace
from typing import Annotated

import typer

from rollmill.cli.running import AcceptChanges, Address, Assignments, run_to_the_end
from rollmill.terminal import as_argument


def command(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run directory.")],
    assignments: Assignments = None,
    address: Address = None,
    accept_changes: AcceptChanges = False,
) -> None:
    """Do what is left of a run, with the sweep that it stores. Trials that ended in an error are tried again."""
    from rollmill.runtime.fork import parent_of
    from rollmill.runtime.runner import prepare
    from rollmill.store.reader import StoredRun
    from rollmill.sweep.load import parse_assignments, stored_sweep

    started_in = os.getcwd()
    manifest = StoredRun(run).manifest
    sweep = stored_sweep(manifest, parse_assignments(assignments or []))
    original = StoredRun(manifest.regraded_from) if manifest.regraded_from else None
    parent = parent_of(manifest.fork) if manifest.fork else None
    launch = prepare(sweep, run, regrades=original, forks=parent, started_in=started_in)
    arguments = [as_argument(run), *(word for assignment in assignments or [] for word in ("--set", assignment))]
    run_to_the_end(replace(launch, accept_changes=accept_changes, resuming=True, sweep_arguments=arguments), address)

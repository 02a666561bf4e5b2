"""`rollmill export`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from rollmill.terminal import plain


def command(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run directory.")],
    to: Annotated[
        str,
        typer.Option(
            metavar="FORMAT", help="tau-bench, tau2-bench, thinkingbox, automationbench, jsonl, sft or preference."
        ),
    ],
    out: Annotated[
        Path | None, typer.Option(help="A new file, or a folder for a file for each arm. Default: standard output.")
    ] = None,
    arm: Annotated[str | None, typer.Option(metavar="NAME", help="Only this arm.")] = None,
    suite: Annotated[str | None, typer.Option(metavar="NAME", help="Only this suite.")] = None,
    allow_test_split: Annotated[
        bool, typer.Option("--allow-test-split", help="Make training data of a test split.")
    ] = False,
) -> None:
    """Write a run's trials in another tool's format, or as training data."""
    from rollmill.interchange.exporting import Export
    from rollmill.store.reader import StoredRun

    export = Export(StoredRun(run), to, arm=arm, suite=suite, allow_test_split=allow_test_split)
    if out is None:
        sys.stdout.writelines(export.text())
    else:
        for path in export.save(out):
            print(f"Wrote {plain(str(path))}", file=sys.stderr)
    if export.training:
        what = "passing conversations" if to == "sft" else "pairs of a pass and a failure on one task"
        print(f"{export.training.written:,} {what}.", file=sys.stderr)
    elif export.missing > 0 or export.errors:
        print(
            f"{max(export.missing, export.errors):,} trials have no score. {export.errors:,} of them are written as "
            "errors, which other tools may count as failures, and the rest are left out.",
            file=sys.stderr,
        )

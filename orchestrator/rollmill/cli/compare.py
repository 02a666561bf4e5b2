"""`rollmill compare`."""

import sys
from typing import Annotated, Literal

import typer

from rollmill.cli import GATE_FAILED
from rollmill.cli.report import Format, print_report
from rollmill.terminal import plain


def command(
    old: Annotated[str, typer.Argument(metavar="OLD", help="The earlier run.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The later run.")],
    format: Format = "table",
    fail_on: Annotated[
        Literal["worse"] | None, typer.Option(help="Exit with 4 if an arm is worse, or if that cannot be told.")
    ] = None,
    allow_missing: Annotated[
        bool, typer.Option("--allow-missing", help="Let the gate pass although NEW lacks arms or many tasks of OLD.")
    ] = False,
    table: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Only this: differences, metric-differences, scores, metrics or effort."),
    ] = None,
) -> None:
    """Compare each arm with its earlier self, and say what changed between the runs."""
    from rollmill.results import Run

    comparison = Run(old).compare(Run(new), allow_missing=allow_missing)
    print_report(comparison, format, table)
    if fail_on and comparison.gate_failures:
        print(plain("\n  ".join(["The gate fails:", *comparison.gate_failures])), file=sys.stderr)
        raise typer.Exit(GATE_FAILED)

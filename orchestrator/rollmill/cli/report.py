"""`rollmill report`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from rollmill.reducer.report import Report

Format = Annotated[str, typer.Option("--format", "-f", help="table, json, csv, md, latex or html.")]


def command(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run directories. Several are compared.")],
    format: Format = "table",
    baseline: Annotated[str | None, typer.Option(metavar="ARM", help="Default: the first run's baseline.")] = None,
    by: Annotated[
        str | None, typer.Option(metavar="FIELD", help="A factor, or domain, group, policy_version, model or repeat.")
    ] = None,
) -> None:
    """Print the ablation table of one or more runs."""
    from rollmill.results import Run

    first, *others = map(Run, runs)
    print_report(first.report(*others, baseline=baseline, by=by), format)


def print_report(report: "Report", format: str) -> None:
    if format == "table" and sys.stdout.isatty():
        from rich.console import Console

        Console().print(report, crop=False)
    else:
        print(report.render(format))

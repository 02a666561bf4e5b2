"""`rollmill report`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from rollmill.terminal import plain

if TYPE_CHECKING:
    from rollmill.reducer.report import Report

Format = Annotated[str, typer.Option("--format", "-f", help="table, json, csv, md, latex or html.")]


def command(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run directories. Several are compared.")],
    format: Format = "table",
    baseline: Annotated[str | None, typer.Option(metavar="ARM", help="Default: the first run's baseline.")] = None,
    by: Annotated[
        str | None,
        typer.Option(metavar="FIELD", help="A factor, metadata.KEY, domain, group, policy_version, model or repeat."),
    ] = None,
    table: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Only this: scores, differences, effects, metrics, metric-differences, effort or failures.",
        ),
    ] = None,
    figures: Annotated[
        str | None, typer.Option(metavar="DIR", help="Also write the charts there, as PDF and PNG.")
    ] = None,
) -> None:
    """Print the ablation table of one or more runs."""
    from rollmill.results import Run

    first, *others = map(Run, runs)
    report = first.report(*others, baseline=baseline, by=by)
    print_report(report, format, table)
    if figures is not None:
        charts = len(report.save_figures(figures)) // 2
        print(plain(f"Wrote {charts} figure{'s' * (charts != 1)} to {figures}, as PDF and PNG."), file=sys.stderr)


def print_report(report: "Report", format: str, table: str | None = None) -> None:
    if format == "table" and table is None and sys.stdout.isatty():
        from rich.console import Console

        Console().print(report, crop=False)
    else:
        print(report.render(format, table=table))

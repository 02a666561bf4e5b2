"""`rollmill import`."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Result files. Formats are recognised.")],
    out: Annotated[str, typer.Option(metavar="RUN", help="The new run's directory.")],
    arm: Annotated[str | None, typer.Option(metavar="NAME", help="Take all the files as repeats of one arm.")] = None,
    suite: Annotated[str | None, typer.Option(metavar="NAME", help="Name the suite, such as tau-bench:retail.")] = None,
) -> None:
    """Make a run from results of tau-bench, tau2-bench, ThinkingBox, AutomationBench or `export`, and report it."""
    from rollmill.cli import report
    from rollmill.interchange.importing import import_files

    import_files(files, out, arm=arm, suite=suite)
    report.command([out])

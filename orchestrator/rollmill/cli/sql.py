"""`rollmill sql`."""

import sys
from typing import Annotated

import typer


def command(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run directory.")],
    query: Annotated[str, typer.Argument(metavar="QUERY", help="DuckDB SQL on `trials`, `errors` and other views.")],
    format: Annotated[str, typer.Option("--format", "-f", help="table, csv, json or jsonl.")] = "table",
) -> None:
    """Query a run's trials with SQL."""
    from rollmill.reducer.sql import answer
    from rollmill.store.reader import StoredRun

    sys.stdout.writelines(answer(StoredRun(run), query, format))

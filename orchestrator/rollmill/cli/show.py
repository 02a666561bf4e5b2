"""`rollmill show`."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rollmill.terminal import columns

if TYPE_CHECKING:
    from rollmill.query.tables import Tables

_LISTED = 20
_SHORT_ID = 12
_EVIDENCE = ("messages", "user_calls", "grade", "traceback", "output")


def command(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run directory.")],
    trial_id: Annotated[
        str | None, typer.Argument(metavar="TRIAL_ID", help="An id, or its start. Without one, list failed trials.")
    ] = None,
) -> None:
    """Print one trial: its conversation, checks and state difference, and any attempt that ended in an error."""
    from rollmill.cli.transcript import trial_lines
    from rollmill.query.tables import find_trial, open_tables
    from rollmill.store.reader import StoredRun

    with open_tables(StoredRun(run)) as tables:
        if trial_id is None:
            print(_listing(tables))
            return
        found = find_trial(tables, trial_id)
        rows, attempts = _rows(tables, "numbered", found)
        if not rows and not attempts:
            print("The sweep no longer has this trial, so it counts in no score.")
            rows, attempts = _rows(tables, "source", found)
    for text, colour in trial_lines(rows[0] if rows else None, attempts):
        print(typer.style(text, fg=colour, bold=True) if colour and sys.stdout.isatty() else text)


def _rows(tables: "Tables", schema: str, trial_id: str) -> list[list[dict[str, Any]]]:
    """The trial's row if it has one, and its attempts that ended in an error."""
    from rollmill.query.tables import select_list

    # The record is large. Only beyond the default agent does it have more: calls written as text, and added messages.
    manifest = tables.run.manifest
    settings = [cell.settings for cell in (*manifest.cells, *manifest.dropped_cells)]
    other = any(one.get("agent.strategy") not in (None, "tool-calling") or one.get("agent.command") for one in settings)
    evidence = (*_EVIDENCE, "timeline", "record") if other else _EVIDENCE
    query = "SELECT {} FROM {}.{} WHERE trial_id = ? ORDER BY position"
    return [
        list(tables.rows(query.format(select_list("trials", evidence), schema, "trials"), [trial_id])),
        list(tables.rows(query.format(select_list("errors", evidence), schema, "errors"), [trial_id])),
    ]


def _listing(tables: "Tables") -> str:
    names = "trial_id, suite, arm, task_id, simulated"
    scored = f"SELECT {names}, passed, failure, stop_reason FROM numbered.trials"
    # Crashes of the agent come first, since the report sends its reader here to find them.
    failed = f"{scored} WHERE NOT passed ORDER BY stop_reason != 'agent_error', position LIMIT {_LISTED}"
    errors = f"SELECT {names}, kind FROM latest_errors LIMIT {_LISTED // 2}"
    rows = [*tables.rows(failed), *tables.rows(errors)] or list(tables.rows(f"{scored} LIMIT {_LISTED}"))
    if not rows:
        return "No trial has ended yet."
    table = [[row["trial_id"][:_SHORT_ID], row["suite"], row["arm"], row["task_id"], _outcome(row)] for row in rows]
    listing = columns([["trial", "suite", "arm", "task", "outcome"], *table], text_columns=5)
    (count,) = tables.rows("SELECT count(*) AS failed FROM numbered.trials WHERE NOT passed")
    if count["failed"] > _LISTED:
        listing += f"\n\n{_LISTED} of {count['failed']:,} failed trials. `rollmill view` lists all."
    return listing


def _outcome(row: dict[str, Any]) -> str:
    if "kind" in row:
        outcome = f"error: {row['kind']}"
    elif row["stop_reason"] == "agent_error":
        outcome = "failed: agent_error"
    else:
        outcome = "passed" if row["passed"] else f"failed: {row['failure'] or 'no cause recorded'}"
    return outcome + " (simulated)" * bool(row["simulated"])

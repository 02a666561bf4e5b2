"""`rollmill show`."""

import sys
from typing import Annotated, Any

import typer

from rollmill.terminal import columns
from rollmill_envs.errors import InputError

_LISTED = 20
_SHORT_ID = 12


def command(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run directory.")],
    trial_id: Annotated[
        str | None, typer.Argument(metavar="TRIAL_ID", help="An id, or its start. Without one, list failed trials.")
    ] = None,
) -> None:
    """Print one trial: its conversation, checks and state difference, and any attempt that ended in an error."""
    from rollmill.cli.transcript import trial_lines
    from rollmill.store.reader import StoredRun

    stored = StoredRun(run)
    trials, errors = stored.trials, stored.errors
    if trial_id is None:
        print(_listing(trials, errors))
        return
    prefix = trial_id.strip().lower()
    scored, failed = _places(trials, prefix), _places(errors, prefix)
    found = sorted(scored.keys() | failed.keys())
    if not found:
        raise InputError(f"no trial in {run} has an id that starts with {trial_id!r}. Leave the id out to list some.")
    if len(found) > 1:
        raise InputError(f"several ids start with {trial_id!r}, such as {found[0]} and {found[1]}. Give more of it.")
    rows, attempts = _rows(trials, scored, found[0]), _rows(errors, failed, found[0])
    for text, colour in trial_lines(rows[0] if rows else None, attempts):
        print(typer.style(text, fg=colour, bold=True) if colour and sys.stdout.isatty() else text)


def _places(dataset: Any, prefix: str) -> dict[str, list[Any]]:
    """The fragments that hold each id with this prefix, or the first few. No transcript is read."""
    import pyarrow.compute as pc

    places: dict[str, list[Any]] = {}
    scanner = dataset.scanner(columns=["trial_id"], filter=pc.starts_with(pc.field("trial_id"), prefix))
    for batch, fragment in scanner.scan_batches():
        for trial_id in set(batch["trial_id"].to_pylist()):
            if fragment not in places.setdefault(trial_id, []):
                places[trial_id].append(fragment)
        if len(places) > 1:
            break
    return places


def _rows(dataset: Any, places: dict[str, list[Any]], trial_id: str) -> list[dict[str, Any]]:
    import pyarrow.compute as pc

    # A filter alone would read every transcript of the shard before it looked at the ids.
    wanted, schema = pc.field("trial_id") == trial_id, dataset.schema
    pieces = [
        piece
        for fragment in places.get(trial_id, [])
        for piece in (fragment.split_by_row_group() if hasattr(fragment, "row_groups") else [fragment])
    ]
    holding = [piece for piece in pieces if len(piece.to_table(schema, ["trial_id"], wanted))]
    return [row for piece in holding for row in piece.to_table(schema, filter=wanted).to_pylist()]


def _listing(trials: Any, errors: Any) -> str:
    import pyarrow.compute as pc

    names = ["trial_id", "suite", "arm", "task_id", "simulated"]
    rows = trials.head(_LISTED, columns=[*names, "passed", "failure"], filter=~pc.field("passed")).to_pylist()
    rows += errors.head(_LISTED // 2, columns=[*names, "kind"]).to_pylist()
    rows = rows or trials.head(_LISTED, columns=[*names, "passed"]).to_pylist()
    if not rows:
        return "No trial has ended yet."
    table = [[row["trial_id"][:_SHORT_ID], row["suite"], row["arm"], row["task_id"], _outcome(row)] for row in rows]
    return columns([["trial", "suite", "arm", "task", "outcome"], *table], text_columns=5)


def _outcome(row: dict[str, Any]) -> str:
    if "kind" in row:
        outcome = f"error: {row['kind']}"
    else:
        outcome = "passed" if row["passed"] else f"failed: {row['failure'] or 'no cause recorded'}"
    return outcome + " (simulated)" * bool(row["simulated"])

"""`rollmill status`."""

import shlex
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from rollmill.terminal import columns, plain

if TYPE_CHECKING:
    from rollmill.query.status import Status


def command(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run directory.")],
    format: Annotated[Literal["table", "json"], typer.Option("--format", "-f")] = "table",
    live: Annotated[bool, typer.Option("--live", help="List the slowest live trials and what they wait for.")] = False,
) -> None:
    """Say what is done, failed and left in a run, and whether a process is working on it."""
    import msgspec

    from rollmill.query.status import read_status
    from rollmill.store.reader import StoredRun

    status = read_status(StoredRun(run))
    print(msgspec.json.encode(status).decode() if format == "json" else plain("\n".join(_lines(status, run, live))))


def _lines(status: "Status", run: str, live: bool) -> Iterator[str]:
    from rollmill.spend import amounts

    rows = [["suite", "arm", "planned", "done", "failed", "left"]]
    for arm in status.arms:
        name = arm.arm + " (simulated)" * arm.simulated + " (stopped early)" * bool(arm.stopped_after)
        rows.append([arm.suite, name, str(arm.planned), str(arm.done), str(arm.failed), str(arm.left)])
    yield columns([row[:2] + row[3:5] for row in rows] if status.open_ended else rows, text_columns=2)
    yield ""
    for cause in status.causes:
        yield f"{cause.trials} failed with kind {cause.kind}, such as {cause.trial_id[:12]}: {cause.error[:300]}"
    if status.estimated_usd or status.reserved_usd:
        parts = amounts(status.spent_usd, status.estimated_usd, status.reserved_usd)
        yield f"Spending: {', '.join(f'${usd:,.4f} {name}' for name, usd in parts.items())}."
    elif status.spent_usd:
        yield f"Spent ${status.spent_usd:,.4f}."
    if status.holder:
        yield f"Running: {status.holder}."
        if progress := status.progress:
            left = f", about {timedelta(seconds=round(progress.seconds_left))} left" if progress.seconds_left else ""
            yield f"{progress.live} live on {progress.workers} workers, {progress.trials_per_s:.3g} a second{left}."
            if live and progress.slowest:
                slow = [
                    [t.trial_id[:12], t.suite, t.arm, t.task_id, t.waiting_for, f"{t.seconds:.0f}"]
                    for t in progress.slowest
                ]
                yield ""
                yield columns([["trial", "suite", "arm", "task", "waiting for", "seconds"], *slow], text_columns=5)
    elif status.open_ended:
        yield "No process is on this feed."
    elif any(arm.failed or arm.left for arm in status.arms):
        yield f"Stopped: no process is on this run. To go on: rollmill resume {shlex.quote(run)}"
    else:
        yield "Complete: every planned trial is scored."

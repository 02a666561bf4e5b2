"""`rollmill status`."""

import shlex
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from rollmill.terminal import plain

if TYPE_CHECKING:
    from rollmill.store.status import Status


def command(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run directory.")],
    format: Annotated[Literal["table", "json"], typer.Option("--format", "-f")] = "table",
) -> None:
    """Say what is done, failed and left in a run, and whether a process is working on it."""
    import msgspec

    from rollmill.store.reader import StoredRun
    from rollmill.store.status import read_status

    status = read_status(StoredRun(run))
    print(msgspec.json.encode(status).decode() if format == "json" else plain("\n".join(_lines(status, run))))


def _lines(status: "Status", run: str) -> Iterator[str]:
    rows = [("suite", "arm", "planned", "done", "failed", "left")]
    for arm in status.arms:
        name = arm.arm + " (simulated)" * arm.simulated
        rows.append((arm.suite, name, str(arm.planned), str(arm.done), str(arm.failed), str(arm.left)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(f"{text:{'<' if at < 2 else '>'}{widths[at]}}" for at, text in enumerate(row))
    yield ""
    for cause in status.causes:
        yield f"{cause.trials} failed with kind {cause.kind}, such as {cause.trial_id[:12]}: {cause.error[:300]}"
    if status.spent_usd:
        yield f"Spent ${status.spent_usd:,.4f}."
    if status.holder:
        yield f"Running: {status.holder}."
        if progress := status.progress:
            left = f", about {timedelta(seconds=round(progress.seconds_left))} left" if progress.seconds_left else ""
            yield f"{progress.live} live on {progress.workers} workers, {progress.trials_per_s:.3g} a second{left}."
    elif any(arm.failed or arm.left for arm in status.arms):
        yield f"Stopped: no process is on this run. To go on: rollmill resume {shlex.quote(run)}"
    else:
        yield "Complete: every planned trial is scored."

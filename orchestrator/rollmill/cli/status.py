"""`rollmill status`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from rollmill.terminal import columns, counted, duration, plain

if TYPE_CHECKING:
    from rollmill.query.status import Status


def command(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run directory.")],
    format: Annotated[Literal["table", "json"], typer.Option("--format", "-f")] = "table",
    live: Annotated[bool, typer.Option("--live", help="List the slowest live trials and what they wait for.")] = False,
) -> None:
    """Say what is done, in error and left in a run, and whether a process is working on it."""
    import msgspec

    from rollmill.query.status import read_status
    from rollmill.store.reader import StoredRun

    status = read_status(StoredRun(run))
    print(msgspec.json.encode(status).decode() if format == "json" else plain("\n".join(_lines(status, live))))


def _lines(status: "Status", live: bool) -> Iterator[str]:
    from rollmill.spend import amounts

    rows = [["suite", "arm", "planned", "done", "errors", "left"]]
    for arm in status.arms:
        name = arm.arm + " (simulated)" * arm.simulated + " (stopped early)" * bool(arm.stopped_after)
        rows.append([arm.suite, name, str(arm.planned), str(arm.done), str(arm.failed), str(arm.left)])
    yield columns([row[:2] + row[3:5] for row in rows] if status.open_ended else rows, text_columns=2)
    yield ""
    for cause in status.causes:
        yield (
            f"{counted(cause.trials, 'error')} of kind {cause.kind}, such as {cause.trial_id[:12]}: {cause.error[:300]}"
        )
    cap = "" if status.budget_usd is None else f" of a budget of ${status.budget_usd:,.4f}"
    if status.estimated_usd or status.reserved_usd:
        parts = amounts(status.spent_usd, status.estimated_usd, status.reserved_usd)
        yield f"Spending{cap}: {', '.join(f'${usd:,.4f} {name}' for name, usd in parts.items())}."
    elif status.spent_usd or cap:
        yield f"Spent ${status.spent_usd:,.4f}{cap}."
    if status.holder and status.reason:
        yield f"{status.state.capitalize()}: {status.holder}. {status.reason}"
    elif status.holder:
        yield f"Running: {status.holder}."
        if progress := status.progress:
            left = f", about {duration(progress.seconds_left)} left" if progress.seconds_left else ""
            workers = counted(progress.workers, "worker")
            yield f"{progress.live} live on {workers}, {progress.trials_per_s:.3g} a second{left}."
            if live and progress.slowest:
                slow = [
                    [t.trial_id[:12], t.suite, t.arm, t.task_id, t.waiting_for, f"{t.seconds:.0f}"]
                    for t in progress.slowest
                ]
                yield ""
                yield columns([["trial", "suite", "arm", "task", "waiting for", "seconds"], *slow], text_columns=5)
            elif live and progress.live:
                yield "None of them has been live for long enough to be listed."
    elif status.state == "complete":
        yield "Complete: every planned trial is scored."
    else:
        yield from filter(None, [status.reason])
        stopped = "No process is on this feed." if status.open_ended else "Stopped: no process is on this run."
        yield stopped + f" To go on: {status.command}" * bool(status.command)

"""What is done, failed and left in a run, from its files alone."""

from typing import Any

from msgspec import Struct

from rollmill.progress import Progress
from rollmill.store.lock import Holder
from rollmill.store.reader import StoredRun, read_spend


class ArmStatus(Struct):
    suite: str
    arm: str
    simulated: bool
    planned: int
    done: int
    failed: int
    """Trials with a failed attempt and no result."""
    left: int
    """Trials with neither."""


class Cause(Struct):
    kind: str
    trials: int
    trial_id: str
    error: str
    """The latest of this kind."""


class Status(Struct):
    arms: list[ArmStatus]
    causes: list[Cause]
    spent_usd: float
    holder: Holder | None
    progress: Progress | None
    """Only while a process is on the run."""
    open_ended: bool
    """A feed has no plan, so `planned` and `left` mean nothing."""


def read_status(run: StoredRun) -> Status:
    with run.reading():
        return _status(run)


def _status(run: StoredRun) -> Status:
    import pyarrow.compute as pc

    holder = run.holder()
    errors = run.errors.to_table(columns=["trial_id", "suite", "arm", "kind", "error"])
    trials = run.trials
    if len(errors):
        scored = trials.to_table(columns=["trial_id"], filter=pc.field("trial_id").isin(errors["trial_id"].unique()))
        errors = errors.filter(pc.invert(pc.is_in(errors["trial_id"], scored["trial_id"].combine_chunks())))
    last = [(name, "last") for name in ("suite", "arm", "kind", "error")]
    errors = errors.group_by("trial_id", use_threads=False).aggregate(last)
    errors = errors.rename_columns([name.removesuffix("_last") for name in errors.column_names])

    done, failed = _by_arm(trials.to_table(columns=["suite", "arm"])), _by_arm(errors)
    arms = []
    for cell in run.manifest.cells:
        counts = done.get((cell.suite, cell.arm), 0), failed.get((cell.suite, cell.arm), 0)
        left = max(0, cell.planned - sum(counts))
        arms.append(ArmStatus(cell.suite, cell.arm, cell.simulated, cell.planned, *counts, left))
    kinds = errors.group_by("kind", use_threads=False).aggregate(
        [([], "count_all"), ("trial_id", "last"), ("error", "last")]
    )
    causes = [Cause(k["kind"], k["count_all"], k["trial_id_last"], k["error_last"]) for k in kinds.to_pylist()]
    causes.sort(key=lambda cause: -cause.trials)
    return Status(
        arms, causes, read_spend(run.folder), holder, run.progress() if holder else None, run.manifest.kind == "feed"
    )


def _by_arm(table: Any) -> dict[tuple[str, str], int]:
    counts = table.group_by(["suite", "arm"]).aggregate([([], "count_all")])
    return {(row["suite"], row["arm"]): row["count_all"] for row in counts.to_pylist()}

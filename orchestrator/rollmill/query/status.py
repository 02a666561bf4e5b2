"""What is done, in error and left in a run, from its files alone."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from rollmill.progress import Progress
from rollmill.query.activity import State, activity_of
from rollmill.query.tables import Tables, open_tables
from rollmill.spend import Ledger
from rollmill.store.lock import Holder
from rollmill.store.reader import StoredRun
from rollmill.store.spend import read_spend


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
    stopped_after: int | None
    """The repeats after which `stop_early` stopped it. `planned` covers only those."""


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
    estimated_usd: float
    """The part of `spent_usd` that no reply reported."""
    reserved_usd: float
    """On top of `spent_usd`, while a process is on the run."""
    holder: Holder | None
    progress: Progress | None
    """Only while a process is on the run."""
    open_ended: bool
    """A feed has no plan, so `planned` and `left` mean nothing."""
    budget_usd: float | None
    state: State
    reason: str | None
    """Why nothing is going on, where that is known."""
    command: str | None
    """The one that goes on with the run."""


_DONE = "SELECT cell, count(*) AS trials FROM numbered.trials GROUP BY cell"
_FAILED = """
    SELECT cell, kind, count(*) AS trials, arg_max(trial_id, position) AS trial_id, arg_max(error, position) AS error
    FROM numbered.latest_errors GROUP BY cell, kind ORDER BY max(position)
"""
_COST = "SELECT sum(coalesce(cost_usd, 0) + coalesce(user_cost_usd, 0) + coalesce(judge_cost_usd, 0)) AS usd"


def read_status(run: StoredRun) -> Status:
    # Asked first, so that a run that ends meanwhile is not said to have stopped with work left.
    holder = run.holder()
    with open_tables(run) as tables:
        return status_of(tables, holder)


def status_of(tables: Tables, holder: Holder | None) -> Status:
    run = tables.run
    done = Counter({row["cell"]: row["trials"] for row in tables.rows(_DONE)})
    failed, kinds, latest = Counter[int](), Counter[str](), {}
    for row in tables.rows(_FAILED):
        failed[row["cell"]] += row["trials"]
        kinds[row["kind"]] += row["trials"]
        latest[row["kind"]] = row["trial_id"], row["error"]
    arms = []
    for index, cell in enumerate(run.manifest.cells):
        if run.manifest.fork and not cell.planned:  # a step at which the search has not forked
            continue
        left = max(0, cell.planned - done[index] - failed[index])
        counts = cell.planned, done[index], failed[index], left
        arms.append(ArmStatus(cell.suite, cell.arm, cell.simulated, *counts, cell.stopped_after))
    causes = [Cause(kind, trials, *latest[kind]) for kind, trials in kinds.most_common()]
    now = activity_of(run, holder, unfinished(arms))
    spent, budget = spending(run, now.progress, rows_usd(tables)), budget_of(run, now.progress)
    feed = run.manifest.kind == "feed"
    return Status(arms, causes, *spent, holder, now.progress, feed, budget, now.state, now.reason, now.command)


def unfinished(arms: Sequence[ArmStatus]) -> bool:
    return any(arm.failed or arm.left for arm in arms)


def budget_of(run: StoredRun, progress: Progress | None) -> float | None:
    stored: float | None = (run.manifest.sweep.get("run") or {}).get("budget_usd")
    return (progress and progress.budget_usd) or stored


def rows_usd(tables: Tables) -> float:
    """What the stored trials cost, where the run has paid for all their replies itself."""
    if not tables.run.manifest.paid_for_every_reply:
        return 0.0
    (row,) = tables.rows(f"{_COST} FROM stored_trials")
    return float(row["usd"] or 0)


def spending(run: StoredRun, progress: Progress | None, least_usd: float) -> tuple[float, float, float]:
    """Spent, the estimated part of that, and reserved. `progress` is that of a process that is on the run."""
    if progress and progress.spent_usd is not None:
        return progress.spent_usd, progress.estimated_usd, progress.reserved_usd
    ledger = Ledger(read_spend(run.folder))
    ledger.catch_up(least_usd)
    return ledger.spent_usd, ledger.estimated_usd, 0.0

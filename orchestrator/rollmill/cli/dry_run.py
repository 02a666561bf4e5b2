"""`rollmill run --dry-run`: the plan, with a rough cost and duration."""

import asyncio
import sys

from rollmill.query.tables import open_tables
from rollmill.runtime.changes import ChangedSweep
from rollmill.runtime.continuation import continue_run
from rollmill.runtime.estimate import OUTPUT_TOKENS_A_CALL, SECONDS_A_CALL, Estimate, estimate
from rollmill.runtime.runner import Launch
from rollmill.store.folder import open_folder
from rollmill.store.manifest import read_manifest
from rollmill.store.reader import StoredRun
from rollmill.sweep.plan import Plan
from rollmill.sweep.planner import keys_for
from rollmill.terminal import columns, duration, plain


def describe(launch: Launch) -> None:
    plan = launch.plan
    guess = asyncio.run(estimate(plan))
    rows = [
        [
            cell.suite,
            cell.arm + " (baseline)" * cell.baseline,
            f"{cell.tasks:,}",
            f"{cell.planned:,}",
            _dollars(cost),
        ]
        for cell, cost in zip(plan.manifest.cells, guess.costs, strict=True)
    ]
    print(columns([["suite", "arm", "tasks", "trials", "rough cost"], *rows], text_columns=2))
    print(plain("\n".join(["", *_summary(plan, guess, launch.out)])))
    for notice in (*plan.notices, *_about_existing_run(launch)):
        print(plain(notice), file=sys.stderr)
    keys_for(launch.sweep, plan.job.cells)


def _summary(plan: Plan, guess: Estimate, out: str) -> list[str]:
    simulated = " simulated" * any(cell.simulated for cell in plan.job.cells)
    lines = [
        f"{plan.size:,}{simulated} trials into {out}: about {guess.calls:,.0f} calls and {guess.tokens:,.0f} tokens."
    ]
    known = [cost for cost in guess.costs if cost is not None]
    if len(known) == len(guess.costs):
        budget = plan.job.run.budget_usd
        cap = f"; the run stops at its budget of {_dollars(budget)}" if budget else ""
        lines.append(f"Cost: about {_dollars(sum(known))} with no prompt cached{cap}.")
    else:
        lines.append("Cost: unknown, since a model has no price. Set models.NAME.price.")
    if plan.stops_early:
        lines.append("With stop_early, the trials and their cost are a ceiling.")
    if plan.agent_sources:
        lines.append("Your own agent is taken to call its model as the built-in one does, and no other.")
    return [
        *lines,
        f"Duration: about {duration(guess.seconds)}, set by {guess.bottleneck}.",
        "A trial is taken to be a little longer than its task's solution. An agent that searches and reads can cost "
        "ten times as much: a run with --limit 5 will show.",
        f"This assumes {OUTPUT_TOKENS_A_CALL} output tokens and {SECONDS_A_CALL} seconds a call; "
        "reasoning can take many times that. No model was called.",
    ]


def _about_existing_run(launch: Launch) -> list[str]:
    folder = open_folder(launch.location)
    reusing = [f"What {launch.reuses.location} already holds will not be paid for again."] if launch.reuses else []
    if read_manifest(folder) is None:
        return reusing
    try:
        with open_tables(StoredRun(folder.address)) as tables:
            changes = continue_run(tables, launch.plan).changes.values()
    except ChangedSweep as changed:
        return [str(changed)]
    said = dict.fromkeys(filter(None, (change.describe(next(iter(change.tasks), "")) for change in changes)))
    return [
        *reusing,
        f"{launch.out} exists: only what it lacks will run, and the figures are for the whole sweep.",
        *(f"Its trials will first be replayed, since {change}." for change in said),
    ]


def _dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    return f"${amount:,.2f}" if amount >= 0.1 or not amount else f"${amount:.4f}"

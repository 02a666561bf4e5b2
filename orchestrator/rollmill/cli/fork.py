"""`rollmill fork`."""

import json
import os
from typing import TYPE_CHECKING, Annotated

import typer

from rollmill.cli import report
from rollmill.cli.running import Address, Assignments, run_to_the_end
from rollmill.terminal import columns, plain
from rollmill_envs.errors import InputError
from rollmill_envs.hints import check_choice

if TYPE_CHECKING:
    from rollmill.runtime.fork import Parent

REPEATS = 8
_SHOWN_CHARS = 600
_BY_STEP = """
SELECT factors['fork.step']::INT AS step, count(*) AS forks, count(*) FILTER (passed) AS passes,
    sum(steps - factors['fork.step']::INT)::BIGINT AS calls
FROM trials GROUP BY ALL ORDER BY step
"""


def command(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run that has the trial.")],
    trial_id: Annotated[str, typer.Argument(metavar="TRIAL_ID", help="Its id, or the start of that.")],
    out: Annotated[str, typer.Option(metavar="RUN2", help="The new run; an existing one is resumed.")],
    at: Annotated[int | None, typer.Option(metavar="STEP", help="Keep the agent's first STEP replies.")] = None,
    bisect: Annotated[bool, typer.Option("--bisect", help="Find the reply that lost the trial.")] = False,
    repeats: Annotated[
        int, typer.Option(metavar="N", min=1, help="How many forks. In a search, the most at any one step.")
    ] = REPEATS,
    assignments: Assignments = None,
    format: Annotated[str, typer.Option("--format", "-f", help="table or json.")] = "table",
    address: Address = None,
) -> None:
    """Go on from a step of a stored trial, several times. The forks make a run of their own."""
    from rollmill.runtime.fork import find_parent
    from rollmill.runtime.runner import prepare
    from rollmill.store.reader import StoredRun
    from rollmill.sweep.load import parse_assignments, stored_sweep
    from rollmill.sweep.single_arm import single_arm

    check_choice("format", format, ("table", "json"))
    if bisect == (at is not None):
        raise InputError("give either --at STEP, to go on from that step, or --bisect, to find the fatal reply.")
    started_in, overrides = os.getcwd(), {"repeats": repeats} | parse_assignments(assignments or [])
    parent = find_parent(StoredRun(run), trial_id, at)
    sweep = stored_sweep(parent.run.manifest, {key: overrides[key] for key in overrides.keys() & {"directory"}})
    sweep = single_arm(sweep, parent.cell.suite, parent.cell.factors, overrides)
    launch = prepare(sweep, out, forks=parent, started_in=started_in)

    def show() -> None:
        if bisect:
            _print_finding(parent, launch.location, format)
        else:
            report.command([launch.location], format)

    run_to_the_end(launch, address, show)


def _print_finding(parent: "Parent", location: str, format: str) -> None:
    from rollmill.query.tables import open_tables
    from rollmill.reducer.forks import finding_in_words
    from rollmill.reducer.formats.tables import money
    from rollmill.store.reader import StoredRun
    from rollmill.store.spend import read_spend
    from rollmill.terminal import counted

    run = StoredRun(location)
    fork, simulated = run.manifest.fork, run.manifest.cells[0].simulated
    if not (fork and (finding := fork.finding)):
        return
    with open_tables(run) as tables:
        steps = list(tables.rows(_BY_STEP))
    forks, calls = (sum(step[name] for step in steps) for name in ("forks", "calls"))
    spent_usd, reply = read_spend(run.folder).total_usd or None, None
    if finding.step:
        turn = parent.replies[finding.step - 1]
        reply = "\n".join(filter(None, [turn.text, *(f"{call.name}({call.arguments})" for call in turn.calls)]))
    if format == "json":
        found = {"step": finding.step, "confidence": finding.chances.get(finding.step or 0), "chances": finding.chances}
        found_in = {"reply": reply, "replies": fork.replies, "trial_id": fork.trial_id, "simulated": simulated}
        cost = {"forks": forks, "calls": calls, "spent_usd": spent_usd, "steps": steps}
        print(json.dumps(found | found_in | cost, indent=2))
        return
    print(f"Trial {fork.trial_id[:12]}{' (simulated)' * simulated}: {finding_in_words(fork)}")
    if reply:
        print("", *(f"  {line}" for line in plain(reply[:_SHOWN_CHARS]).splitlines()), sep="\n")
    rows = [[str(step[name]) for name in ("step", "forks", "passes")] for step in steps]
    print(f"\n{columns([['replies kept', 'forks', 'passed'], *rows], text_columns=0)}\n")
    price = f", for {money(spent_usd)}" if spent_usd else ""
    print(f"{counted(forks, 'fork')} made {counted(calls, 'call')} to the agent's model{price}.")

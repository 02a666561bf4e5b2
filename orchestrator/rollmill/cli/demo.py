"""`rollmill demo`."""

import shlex
import sys
from typing import Annotated, Any

import typer

from rollmill.cli.running import run_to_the_end
from rollmill.terminal import as_argument, columns

_SWEEP: dict[str, Any] = {
    "name": "demo",
    "simulate": True,
    "suites": {
        "use": "office",
        "domains": ["sales", "marketing", "operations", "support", "finance", "hr"],
        "toolset": "direct",
        "simulated_user": False,
        "limit": 24,
    },
    "repeats": 3,
    "models": {
        "large": {"price": {"input": 2.5, "output": 10}},
        "small": {"price": {"input": 0.15, "output": 0.6}},
    },
    "matrix": {"agent.model": ["large", "small"], "suite.faults": {"none": None, "flaky": {"transient": 0.25}}},
}


def command(
    out: Annotated[
        str | None, typer.Option(metavar="RUN", help="The run directory. [default: runs/simulated/demo]")
    ] = None,
) -> None:
    """Run a small sweep against the simulated model. It needs no key and downloads nothing."""
    import pyarrow.compute as pc

    from rollmill.runtime.runner import prepare
    from rollmill.store.reader import StoredRun
    from rollmill.sweep.load import load_sweep

    launch = prepare(load_sweep(_SWEEP), out)
    run_to_the_end(launch)
    run = shlex.quote(as_argument(launch.out))
    failed = StoredRun(launch.out).trials.head(1, columns=["trial_id"], filter=~pc.field("passed"))
    steps = [
        *([f"rollmill show {run} {trial[:12]}", "see why a trial failed"] for trial in failed["trial_id"].to_pylist()),
        [f"rollmill view {run}", "browse the run"],
        ["rollmill init", "start a sweep and suite of your own"],
        ["rollmill run tau-bench:airline --model gpt-5.4 --dry-run", "price a real benchmark"],
    ]
    rows = [[f"  {line}", f"# {purpose}"] for line, purpose in steps]
    print(f"\nThe models and their prices were simulated. Try next:\n{columns(rows, text_columns=2)}", file=sys.stderr)

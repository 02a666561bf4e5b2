"""From a sweep to a finished run: the default directory, the simulated model, the display and the runtime."""

import asyncio
import os
import re
import sys
from contextlib import AsyncExitStack, chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from rollmill.runtime.display import Display
from rollmill.runtime.regrade import Regrade, regrade_plan
from rollmill.runtime.schedule import Schedule
from rollmill.store.reader import StoredRun
from rollmill.sweep.keys import read_keys
from rollmill.sweep.plan import Plan
from rollmill.sweep.planner import make_plan
from rollmill.sweep.spec import Sweep
from rollmill.terminal import plain

if TYPE_CHECKING:
    from rollmill.runtime.launch import Outcome

MAX_TRIALS = 10**11
"""More than this is a generated suite that was given no limit."""


@dataclass(frozen=True)
class Launch:
    """A checked sweep, and where its run goes."""

    sweep: Sweep
    plan: Plan
    out: str
    """As the user wrote it, for messages and for commands that they may type."""
    started_in: str
    regrades: StoredRun | None = None

    @property
    def location(self) -> str:
        """Where to open the run, even if a suite's code has changed the working directory."""
        if "://" in self.out or os.path.samefile(os.curdir, self.started_in):
            return self.out
        return os.path.join(self.started_in, os.path.expanduser(self.out))

    async def run(self, address: str | None, stop: asyncio.Event, quiet: bool = False) -> "Outcome":
        from rollmill.runtime.launch import execute

        async with AsyncExitStack() as stack:
            # Tools may run in this process. What they leave changed must not redirect the report or a later run.
            for restore in (chdir(os.curdir), redirect_stdout(sys.stdout), redirect_stderr(sys.stderr)):
                stack.enter_context(restore)
            plan = self.plan
            display = stack.enter_context(Display(plan, self.out, quiet))
            if self.sweep.simulate:
                from rollmill.simulator import serve

                plan = _plan(self.sweep, self.regrades, await stack.enter_async_context(serve(plan.job.cells)))
            source = partial(Regrade, self.regrades) if self.regrades else Schedule
            outcome = await execute(
                plan, self.location, address=address, on_progress=display.update, stop=stop, make_source=source
            )
            display.update(outcome.progress)
        return outcome


def prepare(
    sweep: Sweep,
    out: str | os.PathLike[str] | None,
    *,
    with_keys: bool = True,
    regrades: StoredRun | None = None,
    started_in: str | None = None,
) -> Launch:
    """`started_in` is the working directory from before any suite was imported, if loading the sweep did that."""
    started_in = started_in or os.getcwd()
    plan = _plan(sweep, regrades, with_keys=with_keys)
    if plan.size > MAX_TRIALS:
        message = f"the sweep has {plan.size:,} trials, and the limit is {MAX_TRIALS:,}. Set `limit` on its suites."
        raise sweep.origin.error(("suites",), message)
    return Launch(sweep, plan, default_out(plan) if out is None else os.fspath(out), started_in, regrades)


def _plan(sweep: Sweep, regrades: StoredRun | None, simulated_url: str | None = None, with_keys: bool = True) -> Plan:
    if regrades is None:
        return make_plan(sweep, simulated_url, with_keys=with_keys)
    plan = regrade_plan(make_plan(sweep, simulated_url, with_keys=False), regrades)
    keys = read_keys((cell.judge for cell in plan.job.cells if cell.judge), sweep.endpoints, sweep.origin)
    return replace(plan, job=replace(plan.job, keys=keys))


def default_out(plan: Plan) -> str:
    name = re.sub(r"[^\w.]+", "-", plan.manifest.name).strip("-.")[:120] or "sweep"
    # A suffix could also be a real sweep's name; a folder of their own keeps simulated runs apart for certain.
    simulated = any(cell.simulated for cell in plan.job.cells)
    return f"runs/simulated/{name}" if simulated else f"runs/{name}{'-run' * (name == 'simulated')}"


def shortfall(outcome: "Outcome") -> str:
    """How far an incomplete run got, and why."""
    arms = outcome.progress.arms
    scored, planned = sum(arm.scored for arm in arms), sum(arm.planned for arm in arms)
    text = f"Stopped with {scored:,} of {planned:,} trials scored: {str(outcome.reason).rstrip('.')}."
    if (error := outcome.progress.last_error) and error not in text:
        text += f"\nLast error: {error}"
    return plain(text)

"""From a sweep to a finished run: the default directory, the simulated model, the display and the runtime."""

import asyncio
import os
import re
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rollmill.display import Display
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

    async def run(self, address: str | None, stop: asyncio.Event, quiet: bool = False) -> "Outcome":
        from rollmill.runtime.launch import execute

        async with AsyncExitStack() as stack:
            plan = self.plan
            display = stack.enter_context(Display(plan, self.out, quiet))
            if self.sweep.simulate:
                from rollmill.simulator import serve

                plan = make_plan(self.sweep, await stack.enter_async_context(serve(plan.job.cells)))
            outcome = await execute(plan, self.out, address=address, on_progress=display.update, stop=stop)
            display.update(outcome.progress)
        return outcome


def prepare(sweep: Sweep, out: str | os.PathLike[str] | None, *, with_keys: bool = True) -> Launch:
    plan = make_plan(sweep, with_keys=with_keys)
    if plan.size > MAX_TRIALS:
        message = f"the sweep has {plan.size:,} trials, and the limit is {MAX_TRIALS:,}. Set `limit` on its suites."
        raise sweep.origin.error(("suites",), message)
    return Launch(sweep, plan, _default_out(plan) if out is None else os.fspath(out))


def _default_out(plan: Plan) -> str:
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

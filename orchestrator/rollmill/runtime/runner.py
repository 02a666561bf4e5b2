"""From a sweep to a finished run: the default directory, the simulated model, the display and the runtime."""

import asyncio
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, chdir, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rollmill.runtime.changes import ChangedSweep
from rollmill.runtime.display import Display
from rollmill.runtime.fork import Bisection, Parent, fork_plan
from rollmill.runtime.regrade import Regrade, original_cells, regrade_plan
from rollmill.runtime.reuse import Reuse, changes_since, needed_origin, reuse_plan, reused_cells
from rollmill.runtime.schedule import Schedule, Source
from rollmill.runtime.stored import hold_tables
from rollmill.store.folder import open_folder, with_suffix
from rollmill.store.manifest import Manifest, read_manifest
from rollmill.store.reader import StoredRun
from rollmill.store.recovery import Done
from rollmill.sweep.agents import mounted
from rollmill.sweep.keys import read_keys
from rollmill.sweep.plan import Plan
from rollmill.sweep.planner import keys_for, make_plan
from rollmill.sweep.spec import Sweep
from rollmill.terminal import as_argument, plain
from rollmill_envs.errors import InputError
from rollmill_envs.suite import Suite
from rollmill_workers.agents.loading import PROGRAM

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
    reuses: StoredRun | None = None
    accept_changes: bool = False
    resuming: bool = False
    """A regrade then also plays the trials of which its original has no whole episode."""
    sweep_arguments: Sequence[str] = ()
    """What gives `rollmill run` this sweep, if that is not the run's stored one."""
    forks: Parent | None = None

    @property
    def location(self) -> str:
        """Where to open the run, even if a suite's code has changed the working directory."""
        if "://" in self.out or os.path.samefile(os.curdir, self.started_in):
            return self.out
        return os.path.join(self.started_in, os.path.expanduser(self.out))

    async def run(self, address: str | None, stop: asyncio.Event, quiet: bool = False) -> "Outcome":
        from rollmill.runtime.check import Checking
        from rollmill.runtime.launch import execute

        async with AsyncExitStack() as stack:
            # Tools may run in this process. What they leave changed must not redirect the report or a later run.
            for restore in (chdir(os.curdir), redirect_stdout(sys.stdout), redirect_stderr(sys.stderr)):
                stack.enter_context(restore)
            plan = self.plan
            display = stack.enter_context(Display(plan, self.out, quiet))
            if self.sweep.simulate:
                from rollmill.simulator import serve

                url = await stack.enter_async_context(serve(plan.job.cells))
                plan = _derived(make_plan(self.sweep, url), self, plan.manifest)
            start = partial(execute, out=self.location, address=address, on_progress=display.update, stop=stop)
            checking = Checking(self.accept_changes, grading_only=self.regrades is not None)
            try:
                outcome = await start(plan, make_source=self._source(plan, stack), checking=checking)
                if self.regrades and self.resuming and outcome.untried:
                    cells = dict(enumerate(original_cells(plan, self.regrades)))
                    checking = Checking(self.accept_changes, since_original=changes_since(self.regrades, plan, cells))
                    plan = replace(plan, job=replace(plan.job, keys=keys_for(self.sweep, plan.job.cells)))
                    source = partial(Reuse, hold_tables(self.regrades, stack), cells=cells)
                    outcome = await start(plan, make_source=source, checking=checking)
            except ChangedSweep as refusal:
                raise InputError(f"{refusal}{self._how_to_reuse()}") from None
            display.update(outcome.progress)
        return outcome

    def _source(self, plan: Plan, stack: AsyncExitStack) -> Callable[[Plan, Mapping[int, Done]], Source]:
        if self.regrades:
            return partial(Regrade, hold_tables(self.regrades, stack), out=self.location)
        if self.reuses:
            return partial(Reuse, hold_tables(self.reuses, stack), cells=reused_cells(plan, self.reuses))
        return Bisection if self.forks and self.forks.step is None else Schedule

    def _how_to_reuse(self) -> str:
        stored = read_manifest(open_folder(self.location))
        replayable = any(selection.suite.info.replayable for selection in self.plan.selections)
        if self.forks or not (stored and replayable and stored.sweep.get("seed", 0) == self.plan.seed):
            return ""
        new = with_suffix(as_argument(self.out), "-2")
        command = [
            "rollmill",
            "run",
            *(self.sweep_arguments or ["SWEEP"]),
            "--reuse",
            as_argument(self.out),
            "--out",
            new,
        ]
        advice = f"\nTo start a new run that pays only for what differs:\n  {shlex.join(command)}"
        return advice + f"\nFrom Python: rollmill.run(sweep, reuse={self.out!r}, out={new!r})" * (
            not self.sweep_arguments
        )


def prepare(
    sweep: Sweep,
    out: str | os.PathLike[str] | None,
    *,
    with_keys: bool = True,
    regrades: StoredRun | None = None,
    reuses: StoredRun | None = None,
    forks: Parent | None = None,
    started_in: str | None = None,
) -> Launch:
    """`started_in` is the working directory from before any suite was imported, if loading the sweep did that."""
    started_in = started_in or os.getcwd()
    plan = make_plan(sweep, with_keys=with_keys and regrades is None)
    if plan.size > MAX_TRIALS:
        message = f"the sweep has {plan.size:,} trials, and the limit is {MAX_TRIALS:,}. Set `limit` on its suites."
        raise sweep.origin.error(("suites",), message)
    launch = Launch(
        sweep, plan, default_out(plan) if out is None else os.fspath(out), started_in, regrades, forks=forks
    )
    folder = open_folder(launch.location)
    _check_sandboxes(plan, launch.location, sweep.directory)
    if reuses and reuses.folder.address == folder.address:
        raise InputError(f"--reuse makes a new run, and leaves {reuses.location} as it is: choose another --out")
    if forks and forks.run.folder.address == folder.address:
        raise InputError(f"forks make a new run, and leave {forks.run.location} as it is: choose another --out")
    stored = None if regrades or reuses else read_manifest(folder)
    if stored and stored.reused_from and not forks:
        with suppress(InputError):
            reuses = StoredRun(stored.reused_from)
        if reuses is None or reuses.manifest.id != stored.reused_id:
            _refuse_if_origin_is_needed(launch)
            reuses = stored.reused_id = None  # from now on its trials are its own
        if reuses is None or not reused_cells(plan, reuses):
            notice = f"{stored.reused_from} can no longer be reused, so the trials that are left call the models."
            plan, reuses = replace(plan, notices=(*plan.notices, notice)), None
    launch = replace(launch, reuses=reuses)
    return replace(launch, plan=_derived(plan, launch, stored))


def _check_sandboxes(plan: Plan, location: str, directory: Path) -> None:
    programs = [cell.strategy for cell in plan.job.cells if cell.strategy.use == PROGRAM]
    mounts = {mounted(path, directory).resolve() for one in programs for path in one.options["mounts"]}
    suites = {selection.suite for selection in plan.selections}
    for sandbox in (sandbox for suite in suites if isinstance(suite, Suite) for sandbox in suite.sandboxes):
        path = Path(location).expanduser().resolve()
        seen = sandbox.backend.shows(sandbox, path) or sandbox.copies(path) or any(map(path.is_relative_to, mounts))
        if "://" not in location and seen:
            raise InputError(f"agents could read {location} from their sandboxes: choose another --out")
        if sandbox.timeout >= (limit := plan.job.run.tool_timeout):
            raise InputError(
                f"a sandbox's timeout, {sandbox.timeout:g} s, must be below run.tool_timeout, {limit:g} s. "
                "Otherwise a command that hangs would be an error instead of a score."
            )


def _refuse_if_origin_is_needed(launch: Launch) -> None:
    from rollmill.query.tables import open_tables

    with open_tables(StoredRun(launch.location)) as tables:
        if origin := needed_origin(tables):
            out = shlex.quote(as_argument(launch.out))
            raise InputError(
                f"{launch.out} reuses a run that is no longer at {origin}. Drawing only the trials that are left "
                "afresh would bias the score: use another run directory or, if that run has moved,\n"
                f"  rollmill run {out} --reuse NEW_PLACE --out {out}"
            )


def _derived(plan: Plan, launch: Launch, before: Manifest | None) -> Plan:
    """The plan, with what it says of the run that it comes from. `before` is what was said of that so far."""
    sweep, regrades, reuses = launch.sweep, launch.regrades, launch.reuses
    if launch.forks:
        return fork_plan(plan, launch.forks, before)
    if regrades:
        plan = regrade_plan(plan, regrades)
        keys = read_keys((cell.judge for cell in plan.job.cells if cell.judge), sweep.endpoints, sweep.origin)
        return replace(plan, job=replace(plan.job, keys=keys))
    if reuses:
        return reuse_plan(plan, reuses)
    if before:
        plan.manifest.reused_from, plan.manifest.reused_id = before.reused_from, before.reused_id
    return plan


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
    if note := outcome.progress.estimate_note:
        text += f"\n{note}"
    return plain(text)

"""`fork`: a run whose trials all go on from some step of one stored trial. It has an arm for each such step."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from msgspec import structs

from rollmill.runtime.changes import changed_settings, compare, differing_settings, swapped_model
from rollmill.runtime.schedule import lease_for
from rollmill.store.identities import read_tasks, stored_identities
from rollmill.store.manifest import CellRecord, Finding, ForkRecord, Manifest
from rollmill.store.reader import StoredRun
from rollmill.store.recovery import Done
from rollmill.sweep.plan import Plan, trial_seed
from rollmill_envs.digest import digest
from rollmill_envs.errors import InputError
from rollmill_workers.job import Fork
from rollmill_workers.messages import Lease
from rollmill_workers.models.turn import Turn
from rollmill_workers.rows import ErrorRow, Row
from rollmill_workers.trial.events import ModelCall, split_record, unpack
from rollmill_workers.trial.fork_replay import replies_in

STEP = "fork.step"
_PARENT = "SELECT cell, task_id, repeat, record, messages, {} AS passed FROM numbered.{} WHERE trial_id = ?"


@dataclass(frozen=True)
class Parent:
    """The stored trial, and where to fork it."""

    run: StoredRun
    trial_id: str
    cell: CellRecord
    task_id: str
    seed: int
    record: bytes
    messages: str
    passed: bool | None
    """None if it ended in an error."""
    step: int | None
    """None to bisect."""

    @cached_property
    def replies(self) -> list[Turn]:
        events = unpack(split_record(self.record))
        return [call.turn for at in replies_in(events) if type(call := events[at]) is ModelCall and call.turn]


def find_parent(run: StoredRun, id_start: str, step: int | None) -> Parent:
    from rollmill.query.tables import find_trial, open_tables

    manifest = run.manifest
    if manifest.kind in ("feed", "evaluation", "import"):
        raise InputError(f"{run.location} was made by `{manifest.kind}`; only the trials of sweeps can be forked")
    with open_tables(run) as tables:
        trial_id = find_trial(tables, id_start)
        queries = _PARENT.format("passed", "trials"), _PARENT.format("NULL", "latest_errors")
        rows = [row for query in queries for row in tables.rows(query, [trial_id])]
    name = f"trial {trial_id[:12]}"
    if not rows:
        raise InputError(f"the sweep of {run.location} no longer has {name}")
    (row,) = rows
    if row["record"] is None:
        raise InputError(f"{name} has no record to replay: it was stored by rollmill 0.1, or no model ever answered it")
    cell, task_id = manifest.cells[row["cell"]], row["task_id"]
    seed = trial_seed(manifest.sweep["seed"], cell.suite, task_id, row["repeat"])
    if earlier := manifest.fork:  # it is itself a fork, and its run's sweep has one arm
        settings = {name: value for name, value in cell.settings.items() if name != STEP}
        cell, seed = structs.replace(cell, arm=earlier.arm, factors={}, settings=settings), earlier.seed
    parent = Parent(run, trial_id, cell, task_id, seed, row["record"], row["messages"], row["passed"], step)
    if step is not None and not 0 <= step <= len(parent.replies):
        raise InputError(f"--at takes 0 to {len(parent.replies)}, which is how many replies the agent gave in {name}")
    if step is None and (parent.passed is not False or not parent.replies):
        cause = {True: "passed", None: "ended in an error, and has no score", False: "has no reply"}[parent.passed]
        raise InputError(f"--bisect finds the reply that made a trial fail, and {name} {cause}")
    return parent


def parent_of(fork: ForkRecord) -> Parent:
    run = StoredRun(fork.run)
    if run.manifest.id != fork.run_id:
        raise InputError(f"{fork.run} is no longer the run that these forks come from")
    return find_parent(run, fork.trial_id, fork.step)


def fork_plan(plan: Plan, parent: Parent, before: Manifest | None) -> Plan:
    """From the plan of the parent's arm alone. `before` is what was said of the fork's run so far."""
    if len(plan.selections) > 1:
        raise InputError("a fork has one arm on one suite: give each setting one value, and fork once for each")
    if plan.stops_early:
        raise InputError("stop_early needs arms to compare, and forks are not compared: leave it out")
    (cell,), (record,), (whole,) = plan.job.cells, plan.manifest.cells, plan.selections
    if not whole.suite.info.replayable:
        raise InputError(f"{cell.suite} is not replayable: a fork would run its tools again, effects and all")
    if not whole.has(parent.task_id):
        raise InputError(f"{cell.suite} no longer has the task {parent.task_id!r}")
    if parent.cell.simulated and not cell.simulated:
        raise InputError(f"arm {parent.cell.arm!r} was simulated, so its forks must use the simulated model too")
    selection, origin, old = replace(whole, task_ids=[parent.task_id]), parent.run.manifest, parent.cell
    edits = compare(old, stored_identities(origin, old, read_tasks(parent.run.folder) or {}), record, selection)
    if swap := swapped_model(old, record):
        raise InputError(f"{parent.run.location} cannot be forked so: {swap}")
    changes = list(filter(None, [changed_settings(old, record), edits.describe(parent.task_id)]))
    differing = {name.replace("agent.models.", "agent.") for name in differing_settings(old, record)}
    others = frozenset(role for role in cell.roles if differing & {f"{role}.model", f"{role}.revision"})

    cells, records = [], []
    made = {one.factors.get(STEP): one.repeats for one in before.cells} if before else {}
    for step in range(len(parent.replies) + 1) if parent.step is None else [parent.step]:
        name, factors, id = f"at {step}", {STEP: str(step)}, digest([cell.id, parent.trial_id, step])
        salt = int(digest([parent.trial_id, step, plan.seed])[:8], 16) >> 1
        fork = Fork(parent.record, parent.messages, step, parent.seed, salt, bool(changes), others)
        cells.append(replace(cell, id=id, arm=name, factors=factors, fork=fork))
        repeats = made.get(str(step), 0) if parent.step is None else plan.repeats
        own = {"id": id, "arm": name, "stored_arm": name, "factors": factors, "baseline": False}
        records.append(
            structs.replace(record, **own, tasks=1, repeats=repeats, settings=record.settings | {STEP: step})
        )
    about = ForkRecord(
        run=parent.run.folder.address,
        run_id=origin.id,
        trial_id=parent.trial_id,
        arm=old.arm,
        task_id=parent.task_id,
        seed=parent.seed,
        replies=len(parent.replies),
        step=parent.step,
        changes=changes,
    )
    manifest = structs.replace(plan.manifest, name=f"{origin.name}-fork", kind="fork", cells=records, fork=about)
    job = replace(plan.job, cells=tuple(cells))
    return replace(plan, job=job, selections=(selection,) * len(cells), manifest=manifest)


class Bisection:
    """A source of one fork at a time, each chosen by how the earlier ones ended. The plan grows to hold it.

    The first keeps every reply, to see that the trial still fails. Otherwise its last reply would get the blame.
    A fork that ends in an error stops the search until a resume has scored it, so errors steer nothing.
    """

    open_ended = False

    def __init__(self, plan: Plan, done: Mapping[int, Done]) -> None:
        from rollmill.runtime.bisection import Search

        self._plan, self._replies = plan, len(plan.job.cells) - 1
        self._search = Search(self._replies, plan.repeats)
        self._passes_whole: bool | None = None
        self.store_plan: Callable[[], None] = lambda: None
        self._next: deque[tuple[int, int]] = deque()
        for step, cell in enumerate(plan.manifest.cells):
            scored = dict(zip(done[step].repeats.tolist(), done[step].passed, strict=True)) if step in done else {}
            for passed in scored.values():
                self._add(step, bool(passed))
            self._next += [(step, repeat) for repeat in range(cell.repeats) if repeat not in scored]
        self._unscored = len(self._next)
        self._go_on()

    @property
    def remaining(self) -> int:
        return len(self._next)

    def take(self, admit: Callable[[int], bool]) -> Lease | None:
        if not (self._next and admit(self._next[0][0])):
            return None
        step, repeat = self._next.popleft()
        return lease_for(self._plan, step, self._plan.selections[step].task_ids[0], repeat)

    def ended(self, lease: Lease, result: Row | ErrorRow) -> bool:
        if isinstance(result, Row):
            self._add(lease.cell, result.passed)
            self._unscored -= 1
            self._go_on()
            self.store_plan()
        return True

    def _add(self, step: int, passed: bool) -> None:
        if step == self._replies:
            self._passes_whole = passed
        else:
            self._search.add(step, passed)

    def _go_on(self) -> None:
        manifest, search = self._plan.manifest, self._search
        assert manifest.fork
        if self._unscored:
            return
        if self._passes_whole:
            manifest.fork.finding = Finding(None, {}, any_passed=True, passes_whole=True)
        elif (step := self._replies if self._passes_whole is None else search.next_step()) is None:
            chances = {reply: round(chance, 3) for reply, chance in enumerate(search.chances) if reply}
            likely = sorted((item for item in chances.items() if item[1] >= 0.05), key=lambda item: -item[1])
            manifest.fork.finding = Finding(search.reply, dict(likely), bool(search.passes.any()))
        else:
            self._next.append((step, manifest.cells[step].repeats))
            manifest.cells[step].repeats += 1
            self._unscored = 1

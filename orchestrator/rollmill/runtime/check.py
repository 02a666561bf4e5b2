"""The replay check: before a run goes on, its stored trials must still come out as they did. No model is called."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import structlog
from msgspec import structs

from rollmill.cluster.link import Fleet
from rollmill.runtime.changes import Change, ChangedSweep
from rollmill.runtime.continuation import Continuation
from rollmill.runtime.coordinator import Coordinator
from rollmill.runtime.fresh_replay import replay_afresh
from rollmill.runtime.schedule import take_first
from rollmill.runtime.stored import TRIALS, Key, Replays, planned_key, ungraded_trials
from rollmill.runtime.tally import Tally
from rollmill.store.no_recorder import NoRecorder
from rollmill.store.recovery import Done
from rollmill.sweep.code import may_limit_time
from rollmill_envs.errors import InputError
from rollmill_envs.secret_filter import hidden_names
from rollmill_workers.job import Job
from rollmill_workers.messages import Lease, Stored
from rollmill_workers.rows import UNCHANGED, ErrorRow, Row
from rollmill_workers.trial.format1 import is_format_1

if TYPE_CHECKING:
    from rollmill.query.tables import Tables

SAMPLED_TASKS = 1000
"""For each agent on each suite whose digests are all the same."""
_KEPT_DIFFERENCES = 8
"""Of each kind, to be replayed again."""
_ACCEPT = "If the change does not matter, resume with --accept-changes (accept_changes=True); the report will note it"
_NOT_RETRIED = " ANTI JOIN source.errors USING (trial_id)"
"""Format 1 retried a feed's trial under another seed, which it did not store."""


@dataclass(frozen=True)
class Checking:
    accept_changes: bool = False
    """Go on after changes that no replay can check."""
    grading_only: bool = False
    """The run is a regrade, and will play no new episode."""
    since_original: Mapping[int, Change] = field(default_factory=dict)
    """For a regrade that will: by cell, what has changed since its episodes were played."""


@dataclass
class _Difference:
    lease: Lease
    error: ErrorRow
    shown_id: str

    @property
    def kind(self) -> tuple[int, str]:
        """The cell, and what differs in it: one tool's results, the verdicts, and so on."""
        return self.lease.cell, self.error.error.partition(":")[0]


class ReplayCheck(Replays):
    """Replays every trial whose digests changed, and a sample of the others."""

    def __init__(
        self,
        tables: "Tables",
        continuation: Continuation,
        checking: Checking,
        records: Mapping[str, Stored],
        done: Mapping[tuple[str, str], Done],
    ) -> None:
        """`records` are those of the trials that have no row, and `done` the others, by suite and arm."""
        format_1_journal = any(map(is_format_1, records.values()))
        plan = continuation.plan
        self._location, self._changes, self._accept = tables.run.location, continuation.changes, checking.accept_changes
        for position, change in self._changes.items():
            change.add(checking.since_original.get(position))
            if format_1_journal and change.hidden_from_format_1("") and not checking.grading_only:
                raise ChangedSweep(self._location, change.describe(""))
        self.notes: dict[str, None] = {}
        """Changes that went unchecked."""
        self._differences: list[_Difference] = []
        self._kinds: Counter[tuple[int, str]] = Counter()
        self._plan, self._timed = plan, may_limit_time(plan.agent_sources)
        self._suspects_a_change = any(one.shared or one.tasks or one.unknown_code for one in self._changes.values())
        self._sample: set[tuple[object, str, bool | None]] = set()
        self._sampled_tasks: defaultdict[object, set[str]] = defaultdict(set)
        self._agents = [
            (id(selection), repr(cell.strategy))
            for cell, selection in zip(plan.job.cells, plan.selections, strict=True)
        ]
        cells = {(cell.suite, cell.stored_arm): position for position, cell in enumerate(plan.manifest.cells)}
        chosen = dict(self._choose(tables, cells))
        positions = sorted(chosen.values())
        rows = tables.rows(f"{TRIALS} WHERE position BETWEEN ? AND ?", [positions[0], positions[-1]]) if chosen else ()
        super().__init__(plan, cells, rows, set(chosen), "check grading" if checking.grading_only else "check")
        # A resume grades these without their agent, so only here can it show that they are no longer that agent's.
        ungraded = () if checking.grading_only or plan.is_feed else ungraded_trials(plan, records, done)
        self._ungraded = deque(
            structs.replace(lease, stored=self._paced(lease.cell, lease.task_id, structs.replace(stored, mode="check")))
            for lease, stored in ungraded
            if plan.selections[lease.cell].suite.info.replayable
            and self._is_chosen((lease.cell, lease.task_id, lease.repeat), None)
        )
        self._untaken += len(self._ungraded)

    async def run(self, fleet: Fleet) -> None:
        """Raise ChangedSweep unless the run may go on."""
        if self._suspects_a_change:
            structlog.get_logger().info(
                "replaying stored trials, to see whether a change matters", trials=self.remaining
            )
        job = self._plan.job.for_checking()
        coordinator = Coordinator(job, self, {}, NoRecorder(), Tally(self._plan, {}), fleet)
        await coordinator.run()
        if coordinator.stop_reason:
            raise InputError(f"the stored trials of {self._location} could not be replayed: {coordinator.stop_reason}")
        if self._differences:
            self._judge(await self._unstable_kinds(job))

    def take(self, admit: Callable[[int], bool]) -> Lease | None:
        if not (self._ungraded and self.remaining):
            return super().take(admit)
        if lease := take_first(self._ungraded, admit):
            self.live[lease.trial_id] = {"trial_id": lease.trial_id}
            self._untaken -= 1
        return lease

    def stored(self, key: Key, row: dict[str, Any]) -> Stored | None:
        change = self._changes[key[0]]
        if row["record"] is None:  # format 1
            if self._mode == "check" and change.hidden_from_format_1(key[1]):
                raise ChangedSweep(self._location, change.describe(key[1]))
            if self._plan.job.cells[key[0]].judge and (change.unknown_code or change.parts(key[1])):
                note = f"Format 1 stored no judge's replies, so its verdicts on {change.suite} are kept unchecked."
                self.notes[note] = None
        stored = super().stored(key, row)
        return stored and self._paced(key[0], key[1], stored)

    def _paced(self, position: int, task_id: str, stored: Stored) -> Stored:
        change = self._changes[position]
        stored.changed = change.agent_settings or bool({*change.parts(task_id)} - {"hidden files"})
        timed = self._timed or stored.stop_reason == "timeout"
        stored.paced = stored.mode == "check" and timed and change.of_agent
        return stored

    def ended(self, lease: Lease, result: Row | ErrorRow) -> bool:
        assert isinstance(result, ErrorRow)
        difference = _Difference(lease, result, self.live.pop(lease.trial_id)["trial_id"])
        changed = self._changes[lease.cell].parts(lease.task_id)
        # An outage says nothing against code that has not changed.
        if result.kind == "diverged" or (result.kind != UNCHANGED and changed):
            self._kinds[difference.kind] += 1
            if self._kinds[difference.kind] <= _KEPT_DIFFERENCES:
                self._differences.append(difference)
            if changed and not self._accept:
                self._untaken = 0  # it is refused either way, and only the reason is still open
        return False

    def _choose(self, tables: "Tables", cells: dict[tuple[str, str], int]) -> Iterator[tuple[Key, int]]:
        """The trials to replay, with their positions."""
        for row in tables.rows(_candidates(self._plan.is_feed, self._suspects_a_change)):
            if (key := planned_key(self._plan, cells, row)) and self._is_chosen(key, row["passed"]):
                yield key, row["position"]

    def _is_chosen(self, key: Key, passed: bool | None) -> bool:
        position, task_id, _ = key
        change, agent = self._changes[position], self._agents[position]
        if not self._plan.selections[position].suite.info.replayable:
            self._cannot_check(key, f"{change.suite} is not replayable")
            return False
        if change.parts(task_id) or change.unknown_code:
            return True
        tasks = self._sampled_tasks[agent]
        if (agent, task_id, passed) in self._sample or (task_id not in tasks and len(tasks) >= SAMPLED_TASKS):
            return False
        tasks.add(task_id)
        self._sample.add((agent, task_id, passed))
        return True

    async def _unstable_kinds(self, job: Job) -> set[tuple[int, str]]:
        """Those in which replays differ among themselves."""
        first = {difference.lease.trial_id: difference for difference in self._differences}
        unstable = set()
        async for errors in replay_afresh(job, [difference.lease for difference in self._differences]):
            for again in errors:
                difference = first[again.trial_id]
                if (again.error, again.traceback) != (difference.error.error, difference.error.traceback):
                    unstable.add(difference.kind)
            if unstable == self._kinds.keys():
                break
        return unstable

    def _judge(self, unstable: set[tuple[int, str]]) -> None:
        """A difference refuses the resume, unless replays also differ among themselves in the same place."""
        for difference in sorted(
            self._differences, key=lambda one: one.kind in unstable or one.error.kind != "diverged"
        ):
            lease, error = difference.lease, difference.error
            key = lease.cell, lease.task_id, lease.repeat
            trial = f"trial {difference.shown_id[:12]} (task {lease.task_id!r})"
            if error.kind != "diverged":
                self._cannot_check(key, f"the replay of {trial} failed with {error.error}")
            elif difference.kind in unstable:
                self._cannot_check(key, f"{difference.kind[1]} differs from one replay to the next")
            else:
                change = self._changes[lease.cell].describe(lease.task_id)
                cell = self._plan.manifest.cells[lease.cell]
                users = f"the agent or {error.suite}" if "agent" in cell.suite_identity else error.suite
                change = change or f"something that {users} relies on changed, such as {_causes(lease.stored)}"
                change = f"in arm {cell.arm!r}, {change}"
                grader = difference.kind[1].startswith(("the verdict", "the metric", "a request to the judge"))
                raise ChangedSweep(self._location, f"{change}, and {trial} differs in {error.error}", grader=grader)

    def _cannot_check(self, key: Key, reason: str) -> None:
        change = self._changes[key[0]]
        if said := change.describe(key[1]):
            if not self._accept:
                raise ChangedSweep(
                    self._location, f"{said}, and no replay can show whether that matters: {reason}. {_ACCEPT}"
                )
            if len(self.notes) < _KEPT_DIFFERENCES:
                self.notes[f"Resumed with --accept-changes after {said}. Earlier and later trials may differ."] = None
        elif change.unknown_code:
            note = f"Resumed from format 1: whether the code of {change.suite} changed could not be checked."
            self.notes[note] = None


def _causes(stored: Stored | None) -> str:
    """What can change without a digest showing it."""
    names = hidden_names(b"".join([*stored.entries, (stored.messages or "").encode()])) if stored else []
    if not names:
        return "a file or a library"
    return f"a file, a library or the secret in {' or '.join(names)} (if its length changed, text is cut elsewhere)"


def _candidates(is_feed: bool, all_of_them: bool) -> str:
    """An edited answer fails a trial that passed, and a laxer grader passes one that failed: the sample has both."""
    rows = f"SELECT suite, arm, task_id, repeat, passed, position FROM source.trials{_NOT_RETRIED * is_feed}"
    first = f"""
    SELECT suite, arm, task_id, min(repeat) AS repeat, passed, arg_min(position, repeat) AS position
    FROM ({rows}) GROUP BY suite, arm, task_id, passed ORDER BY repeat, hash(arm, task_id)
    """
    return rows if all_of_them else first

"""Stored trials as work for the coordinator: the records of unfinished ones, and a source that replays rows."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack
from itertools import islice
from typing import TYPE_CHECKING, Any

from rollmill.runtime.schedule import Schedule, lease_for
from rollmill.store.reader import StoredRun
from rollmill.store.recovery import Done
from rollmill.sweep.plan import Plan
from rollmill_envs.disk.scratch import scratch
from rollmill_workers.job import Cell
from rollmill_workers.messages import JournalEntry, Lease, ReplayMode, Stored
from rollmill_workers.rows import ErrorRow, Row
from rollmill_workers.trial.events import JUDGE, End, ModelCall, pack, split_record, unpack
from rollmill_workers.trial.format1 import is_format_1

if TYPE_CHECKING:
    from rollmill.query.tables import Tables

Key = tuple[int, str, int]
"""A cell's position in the plan, a task and a repeat."""
Cells = Mapping[tuple[str, str], int]
"""From a stored row's suite and arm to a position in the plan."""

ENDED = "stop_reason IS NOT NULL AND kind NOT IN ('agent_endpoint', 'user_endpoint')"
"""Attempts that lack only a grade. In format 1 an environment may have talked on past an outage."""
_USAGE = ["model", "input_tokens", "cached_tokens", "output_tokens", "reasoning_tokens", "cost_usd"]
_USAGE += ["user_input_tokens", "user_output_tokens", "user_cost_usd"]
_PLAYED = ", ".join(["suite, arm, task_id, repeat, record, messages, user_turns, stop_reason, started_at", *_USAGE])
_SCORED = "reward, passed, metrics, restarts, duration_s, queued_s, timeline"
TRIALS = f"SELECT trial_id, {_PLAYED}, {_SCORED} FROM source.trials"
UNGRADED = f"SELECT trial_id, {_PLAYED} FROM stored_latest_errors WHERE {ENDED}"
_SEARCHED_TRIALS = 1_000_000
"""Trials start in order, so a record that is not found among so many is of one that the sweep has dropped."""


def hold_tables(run: StoredRun, stack: ExitStack | AsyncExitStack) -> "Tables":
    """For as long as a run lasts. If it is killed, the next one removes their temporary folder."""
    from rollmill.query.tables import open_tables

    stack.callback(scratch.remove, folder := scratch.make())
    return stack.enter_context(open_tables(run, str(folder)))


def unfinished_records(tables: "Tables", journal: Mapping[str, list[bytes]]) -> dict[str, Stored]:
    """By id, what there is of each trial that has no row: in the journal, or else in its latest error."""
    records = {trial_id: Stored("resume", entries) for trial_id, entries in journal.items() if entries}
    if tables.sources["errors"].row_count:
        errors = f"SELECT trial_id, {_PLAYED} FROM stored_latest_errors WHERE record IS NOT NULL OR ({ENDED})"
        for row in tables.rows(errors):
            if (stored := records.get(row["trial_id"])) is None:
                records[row["trial_id"]] = stored_of(row, "resume")
            elif is_format_1(stored):
                stored.stop_reason = row["stop_reason"]  # its journal does not say that the episode ended
    return records


def replies_usd(records: Iterable[Stored]) -> float:
    events = (event for stored in records if not is_format_1(stored) for event in unpack(stored.entries))
    return sum(event.turn.cost_usd or 0.0 for event in events if type(event) is ModelCall and event.turn)


def unreported_usd(cell: Cell, stored: Stored | None, journaled: list[bytes], recent: list[bytes]) -> float:
    """What a trial's `recent` replies cost, but for those that its worker handed in or took from an earlier record."""
    if stored and stored.entries and is_format_1(stored):
        return 0.0  # its replies cannot be told from new ones
    earlier = [*journaled, *(stored.entries if stored else ()), *(split_record(cell.fork.record) if cell.fork else ())]
    return sum(usd for _, usd in _paid_replies(recent) - _paid_replies(earlier))


def _paid_replies(entries: Iterable[bytes]) -> set[tuple[float, float]]:
    """The exact latency and the cost of each. A replay keeps these, while a fork changes keys."""
    turns = (event.turn for event in unpack(entries) if type(event) is ModelCall)
    return {(turn.latency_s, turn.cost_usd) for turn in turns if turn and turn.cost_usd}


def planned_done(plan: Plan, stored: Mapping[tuple[str, str], Done]) -> dict[int, Done]:
    """The scored trials that the plan has, by cell."""
    return {
        position: done.within(selection.has, math.inf if plan.is_feed else plan.repeats)
        for position, (cell, selection) in enumerate(zip(plan.job.cells, plan.selections, strict=True))
        if (done := stored.get((cell.suite, cell.arm)))
    }


def ungraded_trials(
    plan: Plan, records: Mapping[str, Stored], done: Mapping[tuple[str, str], Done]
) -> Iterator[tuple[Lease, Stored]]:
    """The plan's trials whose episode has ended without a row. The journal knows only their ids."""
    ended = {trial_id: stored for trial_id, stored in records.items() if _has_ended(stored)}
    if ended:
        schedule = Schedule(plan, planned_done(plan, done))
        for lease in islice(iter(lambda: schedule.take(lambda _: True), None), len(records) + _SEARCHED_TRIALS):
            if stored := ended.pop(lease.trial_id, None):
                yield lease, stored
            if not ended:
                return


def _has_ended(stored: Stored) -> bool:
    """Not asked of format 1, whose agents are the built-in ones, and play again whenever it is replayed."""
    if is_format_1(stored):
        return False
    (last,) = unpack(stored.entries[-1:])
    return type(last) is End or (type(last) is ModelCall and last.role == JUDGE)


def blame_grading(records: Mapping[str, list[bytes]], suspects: set[str]) -> list[JournalEntry]:
    """Note that grading failed in the ended trials whose code was running when their worker died.

    Return the changes, for the journal.
    """
    changes = []
    for trial_id in suspects & records.keys():
        entries = records[trial_id]
        if _has_ended(Stored("resume", entries)):
            at, end = next((at, event) for at, event in enumerate(unpack(entries)) if type(event) is End)
            end.grading_failed = True
            entries[at] = pack(end)
            changes += [JournalEntry(trial_id, position, entries[position]) for position in range(at, len(entries))]
    return changes


def stored_of(row: Mapping[str, Any], mode: ReplayMode) -> Stored:
    entries = split_record(row["record"]) if row["record"] else []
    verdict = (row["reward"], row["passed"]) if "reward" in row else None
    played = row["messages"], row["user_turns"], row["stop_reason"]
    return Stored(mode, entries, *played, verdict, row.get("restarts", 0), metrics=row.get("metrics"))


def planned_key(plan: Plan, cells: Cells, row: Mapping[str, Any]) -> Key | None:
    """None if the plan has no such trial."""
    position = cells.get((row["suite"], row["arm"]))
    if position is None or not plan.selections[position].has(row["task_id"]):
        return None
    return (position, row["task_id"], row["repeat"]) if row["repeat"] < plan.repeats or plan.is_feed else None


class Replays:
    """A source of stored rows, each replayed as the plan's trial. They are read as they are needed."""

    open_ended = False

    def __init__(
        self, plan: Plan, cells: Cells, rows: Iterable[dict[str, Any]], wanted: set[Key], mode: ReplayMode
    ) -> None:
        self._plan, self._mode = plan, mode
        self._untaken = len(wanted)
        self._rows = self._read(cells, rows, wanted)
        self._next: tuple[Key, dict[str, Any]] | None = None
        self.live: dict[str, dict[str, Any]] = {}

    @property
    def remaining(self) -> int:
        return self._untaken

    def take(self, admit: Callable[[int], bool]) -> Lease | None:
        self._next = self._next or (next(self._rows, None) if self._untaken else None)
        if self._next is None or not admit(self._next[0][0]):
            return None
        (key, row), self._next = self._next, None
        lease = lease_for(self._plan, *key)
        lease.stored = self.stored(key, row)
        self.live[lease.trial_id] = row
        self._untaken -= 1
        return lease

    def stored(self, key: Key, row: dict[str, Any]) -> Stored | None:
        return stored_of(row, self._mode)

    def ended(self, lease: Lease, result: Row | ErrorRow) -> bool:
        self.live.pop(lease.trial_id)
        return True

    def _read(
        self, cells: Cells, rows: Iterable[dict[str, Any]], wanted: set[Key]
    ) -> Iterator[tuple[Key, dict[str, Any]]]:
        for row in rows:
            if (key := (cells.get((row["suite"], row["arm"]), -1), row["task_id"], row["repeat"])) in wanted:
                wanted.remove(key)
                yield key, row


def keep_original(row: Mapping[str, Any], result: Row | ErrorRow) -> None:
    """What a conversation that was replayed whole cost, and how long it took, are those of the original."""
    result.started_at = row["started_at"].timestamp()
    for name in _USAGE:
        setattr(result, name, row[name])
    if isinstance(result, Row):
        result.duration_s, result.queued_s = row.get("duration_s"), row.get("queued_s")
        result.timeline = row["timeline"].encode() if "timeline" in row else result.timeline
    if row["record"] is None:
        result.record = None  # it stays a row of format 1: a record would claim to know its requests

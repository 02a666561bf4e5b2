"""`run --reuse`: a new run in which each trial replays an old run's record until something differs.

Every record is taken, whatever became of it, and each for one trial only. So no outcome chooses what is kept.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import structlog
from msgspec import structs

from rollmill.runtime.changes import Change, compare, match_cells, match_names, swapped_model
from rollmill.runtime.schedule import Schedule
from rollmill.runtime.stored import ENDED, TRIALS, Key, Replays, keep_original, planned_key, unfinished_records
from rollmill.store.identities import first_hashes, read_tasks, stored_identities, trial_id
from rollmill.store.manifest import CellRecord
from rollmill.store.reader import StoredRun
from rollmill.store.recovery import Done
from rollmill.store.replies import journaled_records
from rollmill.sweep.code import may_limit_time
from rollmill.sweep.plan import Plan
from rollmill_envs.errors import InputError
from rollmill_workers.messages import Lease, Stored
from rollmill_workers.rows import ErrorRow, Row
from rollmill_workers.trial.format1 import is_format_1

if TYPE_CHECKING:
    from rollmill.query.tables import Tables

_WITH_RECORD = f"(record IS NOT NULL OR ({ENDED}))"
_OWN_RECORDS = f"""
SELECT (SELECT count(*) FROM trials) + (SELECT count(*) FROM latest_errors WHERE {_WITH_RECORD}) AS planned,
    (SELECT count(*) FROM stored_latest_errors WHERE NOT {_WITH_RECORD}) AS lacking
"""


def needed_origin(tables: "Tables") -> str | None:
    """The run that this one was regraded or reused from, while some of its trials have their only record there.

    Trials that replay whole are the first to get a row. Drawing the others afresh would choose by outcome.
    """
    manifest = tables.run.manifest
    if not manifest.regraded_from and manifest.reused_id is None:
        return None
    (own,) = tables.rows(_OWN_RECORDS)
    is_whole = own["planned"] >= sum(cell.planned for cell in manifest.cells) and not own["lacking"]
    return None if is_whole else manifest.regraded_from or manifest.reused_from


def reuse_plan(plan: Plan, old: StoredRun) -> Plan:
    if old.manifest.kind not in ("sweep", "regrade"):
        raise InputError(f"{old.location} was made by `{old.manifest.kind}`; only sweeps can be reused")
    if (seed := old.manifest.sweep["seed"]) != plan.seed:
        raise InputError(
            f"{old.location} has seed {seed} and the sweep {plan.seed}, so none of its trials can be reused"
        )
    if not (cells := reused_cells(plan, old)):
        replayable = any(selection.suite.info.replayable for selection in plan.selections)
        cause = "it has none of this sweep's arms" if replayable else "the suite is not replayable"
        raise InputError(f"nothing in {old.location} can be reused: {cause}")
    for position, cell in cells.items():
        if swap := swapped_model(cell, plan.manifest.cells[position]):
            raise InputError(f"{old.location} cannot be reused: {swap}")
    return plan.with_manifest(structs.replace(plan.manifest, reused_from=old.folder.address, reused_id=old.manifest.id))


def reused_cells(plan: Plan, old: StoredRun) -> dict[int, CellRecord]:
    """An arm whose settings changed may still make some of the same requests, as with a higher `max_steps`."""
    matched = match_cells([*old.manifest.cells, *old.manifest.dropped_cells], plan.manifest.cells)
    matched |= match_names(old.manifest.cells, plan.manifest.cells, matched)
    return {at: cell for at, cell in matched.items() if plan.selections[at].suite.info.replayable}


def changes_since(old: StoredRun, plan: Plan, cells: Mapping[int, CellRecord]) -> dict[int, Change]:
    tasks = read_tasks(old.folder) or {}
    return {
        at: compare(cell, stored_identities(old.manifest, cell, tasks), plan.manifest.cells[at], plan.selections[at])
        for at, cell in cells.items()
    }


class Reuse(Replays):
    """The old run's scored trials come first, as they are stored. The rest follow as in any sweep."""

    def __init__(self, old: "Tables", plan: Plan, done: Mapping[int, Done], cells: Mapping[int, CellRecord]) -> None:
        if holder := old.run.holder():
            raise InputError(f"{old.run.location} is in use by {holder}: stop it, or wait for it")
        if origin := needed_origin(old):
            raise InputError(
                f"{old.run.location} is unfinished, and some of its trials have their records only in {origin}. "
                f"Drawing just those afresh would bias the score: finish it first, or start from {origin}"
            )
        manifest, tasks = old.run.manifest, read_tasks(old.run.folder) or {}
        self._cells, self._changes = cells, changes_since(old.run, plan, cells)
        self._firsts = {at: first_hashes(manifest, cell, tasks) for at, cell in cells.items()}
        self._unfinished = unfinished_records(old, journaled_records(old.run.folder))
        self._warned, self._timed = False, may_limit_time(plan.agent_sources)

        positions = {(cell.suite, cell.stored_arm): at for at, cell in cells.items()}
        keys = old.rows("SELECT suite, arm, task_id, repeat FROM stored_trials")
        wanted = set(filter(None, (planned_key(plan, positions, row) for row in keys)))
        taken: defaultdict[int, set[tuple[str, int]]] = defaultdict(set)
        for position, scored in done.items():
            taken[position].update(scored.trials())
        wanted = {key for key in wanted if key[1:] not in taken[key[0]]}
        for key in wanted:
            taken[key[0]].add(key[1:])
        self.schedule = Schedule(plan, {position: Done.of(trials) for position, trials in taken.items() if trials})
        super().__init__(plan, positions, old.rows(TRIALS), wanted, "reuse")

    @property
    def remaining(self) -> int:
        return super().remaining + self.schedule.remaining

    def take(self, admit: Callable[[int], bool]) -> Lease | None:
        if super().remaining:
            return super().take(admit)
        lease = self.schedule.take(admit)
        if lease and (cell := self._cells.get(lease.cell)):
            first = self._firsts[lease.cell].of(lease.task_id, {})
            stored = self._unfinished.pop(trial_id(cell.id, first, self._plan.seed, lease.repeat), None)
            lease.stored = stored and self._usable(lease.cell, lease.task_id, stored)
        return lease

    def stored(self, key: Key, row: dict[str, Any]) -> Stored | None:
        stored = super().stored(key, row)
        return stored and self._usable(key[0], key[1], stored)

    def ended(self, lease: Lease, result: Row | ErrorRow) -> bool:
        if (row := self.live.get(lease.trial_id)) is None:
            return self.schedule.ended(lease, result)
        # Format 1 kept no usage with its replies, so a replay has none of its own.
        if row["record"] is None and result.input_tokens is None and result.messages == row["messages"].encode():
            keep_original(row, result)
        return super().ended(lease, result)

    def _usable(self, position: int, task_id: str, stored: Stored) -> Stored | None:
        if self._plan.manifest.kind == "regrade":  # its trials are its original's, and go on as they would have there
            return structs.replace(stored, mode="resume")
        if is_format_1(stored) and (
            self._cells[position].settings != self._plan.manifest.cells[position].settings
            or self._changes[position].hidden_from_format_1(task_id)
        ):
            if not self._warned:
                self._warned = True
                structlog.get_logger().info("trials of format 1 whose prompts or settings changed are run afresh")
            return None
        return structs.replace(stored, mode="reuse", paced=self._timed and self._changes[position].of_agent)

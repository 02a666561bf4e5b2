"""Applying a changed grader to a stored run: its episodes are replayed, and only a judge is ever called."""

from collections.abc import Mapping
from itertools import chain
from typing import TYPE_CHECKING

from msgspec import structs

from rollmill.runtime.changes import differing_settings, swapped_model
from rollmill.runtime.stored import ENDED, TRIALS, UNGRADED, Replays, keep_original, planned_key
from rollmill.store.folder import open_folder
from rollmill.store.images import ImageWriter
from rollmill.store.manifest import CellRecord
from rollmill.store.reader import StoredRun
from rollmill.store.recovery import Done
from rollmill.sweep.plan import Plan
from rollmill_envs.errors import InputError
from rollmill_workers.messages import Lease
from rollmill_workers.rows import ErrorRow, Row

if TYPE_CHECKING:
    from rollmill.query.tables import Tables

_KEYS = f"""
SELECT suite, arm, task_id, repeat FROM stored_trials
UNION ALL SELECT suite, arm, task_id, repeat FROM stored_latest_errors WHERE {ENDED}
"""


def regrade_plan(plan: Plan, original: StoredRun) -> Plan:
    """Check that only grading can have changed."""
    if original.manifest.kind not in ("sweep", "regrade"):
        raise InputError(f"{original.location} was made by `{original.manifest.kind}`; only sweeps can be regraded")
    if plan.seed != original.manifest.sweep["seed"]:
        raise InputError("seed must stay as it was, or the stored trials will not replay")
    for new, old, selection in zip(plan.manifest.cells, original_cells(plan, original), plan.selections, strict=True):
        if not selection.suite.info.replayable:
            raise InputError(f"{new.suite} is not replayable: a regrade would run its tools again, effects and all")
        for name in differing_settings(old, new):
            if name.startswith(("agent.", "user.")):
                raise InputError(f"{name} must stay as it was: a regrade plays the stored agent and user back")
        if swap := swapped_model(old, new):
            raise InputError(f"{original.location} cannot be regraded: {swap}")
        if old.simulated and not new.simulated:
            raise InputError(f"arm {old.arm!r} was simulated, so its regrade must name the simulated model too")
    stored = original.manifest
    manifest = structs.replace(
        plan.manifest,
        kind="regrade",
        regraded_from=original.folder.address,
        regraded_id=stored.id,
        reused_from=stored.reused_from,
        reused_id=stored.reused_id,
        unchecked_changes=stored.unchecked_changes,
    )
    return plan.with_manifest(manifest)


def original_cells(plan: Plan, original: StoredRun) -> list[CellRecord]:
    stored = {(cell.suite, frozenset(cell.factors.items())): cell for cell in reversed(original.manifest.cells)}
    cells = []
    for new in plan.manifest.cells:
        if (old := stored.get((new.suite, frozenset(new.factors.items())))) is None:
            raise InputError(f"{original.location} has no arm {new.arm!r} on suite {new.suite}")
        cells.append(old)
    return cells


class Regrade(Replays):
    """The stored run's scored trials, and those whose episode ended but got no grade."""

    def __init__(self, original: "Tables", plan: Plan, done: Mapping[int, Done], out: str) -> None:
        try:  # the agent is not played again, so nothing else would bring those that it made itself
            ImageWriter(open_folder(out)).copy_from(original.run.folder)
        except OSError as error:
            raise InputError(f"cannot copy the images of {original.run.location} to {out}: {error}") from error
        cells = {(cell.suite, cell.stored_arm): at for at, cell in enumerate(original_cells(plan, original.run))}
        wanted = set(filter(None, (planned_key(plan, cells, row) for row in original.rows(_KEYS))))
        for position, scored in done.items():
            wanted.difference_update((position, *trial) for trial in scored.trials())
        super().__init__(plan, cells, chain(original.rows(TRIALS), original.rows(UNGRADED)), wanted, "regrade")

    def ended(self, lease: Lease, result: Row | ErrorRow) -> bool:
        row = self.live[lease.trial_id]
        keep_original(row, result)
        if result.stop_reason:
            result.messages = row["messages"].encode()  # what the agent was told, whatever the system prompt is now
        return super().ended(lease, result)

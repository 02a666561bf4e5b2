"""Fitting a sweep to the run that it continues. Nothing that the run holds is deleted, or changes its meaning."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from msgspec import structs

from rollmill.runtime.changes import (
    Change,
    ChangedSweep,
    changed_settings,
    compare,
    match_cells,
    match_names,
    swapped_model,
)
from rollmill.store.folder import Folder, LocalFolder
from rollmill.store.identities import (
    FirstHashes,
    TaskFile,
    first_hashes,
    first_key,
    read_tasks,
    stored_identities,
    write_tasks,
)
from rollmill.store.labels import TaskLabels, read_labels, write_labels
from rollmill.store.manifest import CellRecord, Manifest, write_manifest
from rollmill.sweep.plan import Plan, Selection
from rollmill_envs.digest import digest
from rollmill_envs.errors import InputError

if TYPE_CHECKING:
    from rollmill.query.tables import Tables

_STORED_LABELS = """
SELECT suite, arm, task_id, list(DISTINCT [domain, "group", task_hash]) AS labels,
    list(DISTINCT metadata) AS metadata, max(repeat) AS repeat
FROM (
    SELECT suite, arm, task_id, domain, "group", task_hash, repeat, metadata FROM stored_trials
    UNION ALL
    SELECT suite, arm, task_id, domain, "group", task_hash, repeat, metadata FROM stored_errors
)
GROUP BY ALL
"""


@dataclass
class Continuation:
    plan: Plan
    """Its cells have the ids, and the names in rows, that they are stored under."""
    changes: dict[int, Change] = field(default_factory=dict)
    """For each cell that continues a stored one, by position."""
    tasks: TaskFile = field(default_factory=dict)
    labels: list[TaskLabels] = field(default_factory=list)

    def store(self, folder: Folder) -> None:
        plan, tasks = self.plan, dict(self.tasks)
        keys: dict[tuple[Selection, str], str] = {}
        cells = []
        for cell, selection in zip(plan.manifest.cells, plan.selections, strict=True):
            if not selection.suite.info.generated:
                before = self.tasks.get(cell.tasks_key, {})
                # A dropped task stays on file, to be compared if it comes back.
                dropped = {task_id: parts for task_id, parts in before.items() if not selection.has(task_id)}
                cell = structs.replace(
                    cell, tasks_key=keys.setdefault((selection, cell.tasks_key * bool(dropped)), cell.id)
                )
                if cell.tasks_key == cell.id:
                    tasks[cell.id] = dropped | {task_id: selection.identity(task_id) for task_id in selection.task_ids}
            cells.append(cell)
        dropped_cells = []
        for cell in plan.manifest.dropped_cells:
            tasks[key := f"{cell.id} dropped"] = self.tasks.get(cell.tasks_key, {})
            dropped_cells.append(structs.replace(cell, tasks_key=key))
        used = {key for cell in (*cells, *dropped_cells) for key in (cell.tasks_key, first_key(cell))}
        tasks = {key: identities for key, identities in tasks.items() if key in used and identities}
        manifest = structs.replace(plan.manifest, cells=cells, dropped_cells=dropped_cells)
        if self.changes:  # The digests that ids rest on go first. A crash in between only makes the next resume replay.
            write_tasks(folder, self.tasks)
        write_manifest(folder, manifest)
        write_tasks(folder, tasks)
        write_labels(folder, self.labels)
        if isinstance(folder, LocalFolder):
            (folder.root / "trials").mkdir(exist_ok=True)  # pyarrow and pandas take an empty folder for no rows


def continue_run(tables: "Tables", plan: Plan) -> Continuation:
    """Refuse a sweep whose settings contradict the run's. What only may have changed is left to the replay check."""
    folder, stored = tables.run.folder, tables.run.manifest
    _check_kind(folder.location, stored, plan)
    known = [*stored.cells, *stored.dropped_cells]
    matched = match_cells(known, plan.manifest.cells)
    for position, replaced in match_names(stored.cells, plan.manifest.cells, matched).items():
        change = changed_settings(replaced, plan.manifest.cells[position])
        raise ChangedSweep(folder.location, f"in arm {replaced.arm!r}, {change}")
    for position, cell in matched.items():
        if swap := swapped_model(cell, plan.manifest.cells[position]):
            raise ChangedSweep(folder.location, swap)

    on_file = read_tasks(folder)
    result = Continuation(plan, tasks=dict(on_file or {}))
    cells, firsts = list(plan.manifest.cells), list(plan.first_hashes or [None] * len(plan.selections))
    taken = {(cell.suite, cell.stored_arm) for cell in known}
    taken_ids = {cell.id for cell in known}
    for position, (new, selection) in enumerate(zip(plan.manifest.cells, plan.selections, strict=True)):
        if (old := matched.get(position)) is None:
            if new.id in taken_ids:  # an id leaves out the options that are at their defaults, and those can change
                cells[position] = new = structs.replace(new, id=digest([new.id, new.option_defaults]))
            if (new.suite, new.stored_arm) in taken:
                cells[position] = structs.replace(new, stored_arm=f"{new.arm}~{new.id[:6]}")
            continue
        identities = stored_identities(stored, old, on_file or {})
        result.changes[position] = compare(old, identities, new, selection)
        first = first_hashes(stored, old, on_file or {})
        earlier = {
            task: parts
            for task, parts in first.tasks.items()
            if not selection.has(task) or parts != selection.identity(task)
        }
        firsts[position] = (
            FirstHashes(first.suite_hash, earlier) if earlier or first.suite_hash != selection.suite_hash else None
        )
        result.tasks[first_key(old)] = earlier
        result.tasks[key := old.tasks_key or old.id] = identities
        cells[position] = structs.replace(
            new,
            id=old.id,
            stored_arm=old.stored_arm,
            first_suite_hash=first.suite_hash,
            tasks_key=key,
            findings=old.findings,
            stopped_after=old.stopped_after if plan.stops_early else None,
            stop_basis=old.stop_basis if plan.stops_early else "",
        )

    continued = set(map(id, matched.values()))
    dropped = [_kept(stored, cell, result.tasks) for cell in known if id(cell) not in continued]
    manifest = structs.replace(
        plan.manifest, id=stored.id, cells=cells, dropped_cells=dropped, unchecked_changes=[*stored.unchecked_changes]
    )
    result.plan = replace(plan.with_manifest(manifest), first_hashes=tuple(firsts))
    _relabel(tables, result, matched, has_task_file=on_file is not None)
    return result


def _check_kind(location: str, stored: Manifest, plan: Plan) -> None:
    new = plan.manifest
    if stored.kind != new.kind:
        raise InputError(f"{location} is a run of kind '{stored.kind}': choose another --out")
    if stored.fork and new.fork and (stored.fork.trial_id, stored.fork.step) != (new.fork.trial_id, new.fork.step):
        raise InputError(f"{location} holds forks of another trial or step: choose another --out")
    if stored.regraded_id != new.regraded_id:
        raise InputError(
            f"{location} holds the regrade of another run, then at {stored.regraded_from}: choose another --out"
        )
    if new.reused_id not in (None, stored.reused_id) or bool(stored.reused_from) != bool(new.reused_from):
        origin = f"reuses {stored.reused_from}" if stored.reused_from else "was started without --reuse"
        raise InputError(f"{location} holds a run that {origin}: choose another --out")
    if stored.fork and new.fork and stored.fork.run_id != new.fork.run_id:
        raise InputError(f"{location} holds forks from another run, then at {stored.fork.run}: choose another --out")
    if stored.sweep.get("seed", 0) != plan.seed:
        raise ChangedSweep(location, f"seed was {stored.sweep.get('seed', 0)} and is now {plan.seed}")


def _kept(stored: Manifest, cell: CellRecord, tasks: TaskFile) -> CellRecord:
    tasks[key := cell.tasks_key or cell.id] = stored_identities(stored, cell, tasks)
    return structs.replace(cell, tasks_key=key)


def _relabel(tables: "Tables", result: Continuation, matched: dict[int, CellRecord], *, has_task_file: bool) -> None:
    """Find where rows say something else of their task than the sweep does now."""
    plan, stored = result.plan, tables.run.manifest
    positions = {(cell.suite, cell.stored_arm): position for position, cell in enumerate(plan.manifest.cells)}
    before = {(label.suite, label.stored_arm, label.task_id): label for label in read_labels(tables.run.folder)}
    was_dropped = set(map(id, stored.dropped_cells))
    for row in tables.rows(_STORED_LABELS):
        key = suite, arm, task_id = row["suite"], row["arm"], row["task_id"]
        earlier, position = before.get(key), positions.get((suite, arm))
        if position is None:
            result.labels += [earlier] if earlier else []
            continue
        selection, change, old = plan.selections[position], result.changes[position], matched[position]
        if not selection.has(task_id):
            result.labels.append(TaskLabels(*key, dropped=True))
            continue
        # Rows that did not count for a while have missed the checks of that time.
        is_back = (earlier and earlier.dropped) or id(old) in was_dropped
        is_back = is_back or (stored.kind != "feed" and old.repeats <= row["repeat"] and old.repeats < plan.repeats)
        generated = selection.suite.info.generated
        if generated and not (change.shared or change.unknown_code or is_back):
            result.labels += [earlier] if earlier else []  # making every task again would take long
            continue
        content = selection.task_hash(task_id)
        hashes = {earlier.task_hash} if earlier and not is_back else {label[2] for label in row["labels"]}
        if (
            (is_back or not has_task_file)
            and hashes != {content}
            and not (change.parts(task_id) or change.unknown_code)
        ):
            change.tasks[task_id] = ["content"]
        domain, group, metadata = selection.labels(task_id)
        if row["labels"] != [[domain, group, content]] or row["metadata"] != [metadata]:
            result.labels.append(TaskLabels(*key, domain, group, content, metadata=metadata))

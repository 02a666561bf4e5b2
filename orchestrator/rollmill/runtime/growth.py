"""A sweep may grow between runs, but nothing that is already in the run may change its meaning."""

from collections.abc import Mapping
from typing import Any

import msgspec

from rollmill.store.folder import Folder, LocalFolder
from rollmill.store.manifest import CellRecord, Manifest, write_manifest
from rollmill.store.reader import StoredRun
from rollmill.sweep.plan import Plan
from rollmill_envs.errors import InputError

TaskIdentities = dict[str, dict[str, Mapping[str, str]]]
"""`tasks.json`: by the id of the first cell with these tasks, then by task id, the digests of each task's parts."""

_ADVICE = "Undo the change, or use another run directory."
_REGRADE = "To apply a new grader to these trials, use `rollmill regrade` with a new --out."


class ChangedSweep(InputError):
    def __init__(self, folder: Folder, change: str, *, grader: bool = False) -> None:
        advice = f"{_ADVICE} {_REGRADE}" if grader else _ADVICE
        super().__init__(f"{folder.location} holds a different sweep: {change}. {advice}")


def grow(folder: Folder, stored: Manifest, plan: Plan) -> Plan:
    """Check the plan against the stored run, and return it with the arms under their stored names."""
    if stored.kind != plan.manifest.kind:
        raise InputError(f"{folder.location} is a run of kind '{stored.kind}': choose another --out")
    if stored.regraded_id != plan.manifest.regraded_id:
        raise InputError(
            f"{folder.location} holds the regrade of another run, then at {stored.regraded_from}: choose another --out"
        )
    if stored.sweep.get("seed", 0) != plan.seed:
        raise ChangedSweep(folder, f"seed was {stored.sweep.get('seed', 0)} and is now {plan.seed}")
    tasks = _read_tasks(folder)
    positions = {cell.id: position for position, cell in enumerate(plan.manifest.cells)}
    for old in stored.cells:
        if old.id not in positions:
            raise ChangedSweep(folder, _explain(old, stored, plan.manifest))
        new, selection = plan.manifest.cells[positions[old.id]], plan.selections[positions[old.id]]
        if changed := _changed(old.suite_identity, new.suite_identity):
            raise ChangedSweep(folder, f"the {', '.join(changed)} of suite {old.suite} changed", grader=True)
        for count in ("repeats", "tasks"):
            if getattr(new, count) < getattr(old, count):
                change = f"{count} of {old.suite} fell from {getattr(old, count)} to {getattr(new, count)}"
                raise ChangedSweep(folder, change)
        known = tasks.get(old.id, {}) if tasks else {}
        selected = set(selection.task_ids) if known else ()
        for task_id, identity in known.items():
            if task_id not in selected:
                raise ChangedSweep(folder, f"task {task_id!r} of {old.suite} is no longer among the tasks")
            if changed := _changed(identity, selection.suite.task_identity(task_id)):
                change = f"the {', '.join(changed)} of task {task_id!r} in {old.suite} changed"
                raise ChangedSweep(folder, change, grader=changed == ["grader"])
    plan = _keep_names(stored, plan)
    if tasks is None:
        _check_rows(folder, plan)
    return plan


def store_plan(folder: Folder, plan: Plan) -> None:
    tasks: TaskIdentities = {}
    seen = set()
    for cell, selection in zip(plan.manifest.cells, plan.selections, strict=True):
        if selection not in seen and not selection.suite.info.generated:
            seen.add(selection)
            tasks[cell.id] = {task_id: selection.suite.task_identity(task_id) for task_id in selection.task_ids}
    # In this order, a crash in between leaves no task on record that the stored sweep lacks.
    write_manifest(folder, plan.manifest)
    folder.publish("tasks.json", msgspec.json.encode(tasks))
    if isinstance(folder, LocalFolder):
        (folder.root / "trials").mkdir(exist_ok=True)  # pyarrow and pandas take an empty folder for no rows


def _read_tasks(folder: Folder) -> TaskIdentities | None:
    try:
        return msgspec.json.decode(folder.read("tasks.json"), type=TaskIdentities)
    except (FileNotFoundError, ValueError):
        return None


def _check_rows(folder: Folder, plan: Plan) -> None:
    """Without `tasks.json`, the rows still tell that a task has changed, though not which part of it."""
    selections = {(cell.suite, cell.arm): s for cell, s in zip(plan.manifest.cells, plan.selections, strict=True)}
    task_ids = {s: s.task_ids if s.suite.info.generated else set(s.task_ids) for s in set(plan.selections)}
    columns = ["suite", "arm", "task_id", "task_hash"]
    scored = StoredRun(folder.location).trials.to_table(columns=columns).group_by(columns).aggregate([])
    for suite, arm, task_id, task_hash in zip(*(scored[name].to_pylist() for name in columns), strict=True):
        selection = selections[suite, arm]
        if task_id not in task_ids[selection] or selection.task_hash(task_id) != task_hash:
            raise ChangedSweep(folder, f"task {task_id!r} of {suite} changed, or is no longer among the tasks")


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return sorted(name for name in {*old, *new} if old.get(name) != new.get(name))


def _explain(old: CellRecord, stored: Manifest, planned: Manifest) -> str:
    """Say how a stored arm differs from the new arm that is most like it."""
    kept = {cell.id for cell in stored.cells}
    added = [cell for cell in planned.cells if cell.suite == old.suite and cell.id not in kept]
    if not added:
        return f"arm {old.arm!r} on suite {old.suite} is missing"

    def changes(new: CellRecord) -> list[str]:
        settings = msgspec.json.decode(msgspec.json.encode(new.settings))
        return [
            f"{name} was {_brief(old.settings.get(name))} and is now {_brief(settings.get(name))}"
            for name in _changed(old.settings, settings)
        ] + [f"the {name} of suite {old.suite} changed" for name in _changed(old.suite_identity, new.suite_identity)]

    closest = min(added, key=lambda new: (new.arm != old.arm, len(changes(new))))
    return f"in arm {old.arm!r}, {'; '.join(changes(closest))}"


def _brief(value: Any) -> str:
    text = "unset" if value is None else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _keep_names(stored: Manifest, plan: Plan) -> Plan:
    """Rows are immutable, so an arm keeps its name when a new axis would give it another."""
    names = {cell.id: cell.arm for cell in stored.cells}
    taken = {(cell.suite, cell.arm) for cell in stored.cells}
    for cell in plan.manifest.cells:
        if cell.id not in names:
            names[cell.id] = f"{cell.arm}~{cell.id[:6]}" if (cell.suite, cell.arm) in taken else cell.arm
    return plan.renamed([names[cell.id] for cell in plan.manifest.cells])

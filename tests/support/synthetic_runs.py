"""Runs with chosen results, stored for real without running anything."""

from rollmill.results import Run
from rollmill.store.manifest import CellRecord, Manifest
from rollmill.store.writer import write_run
from rollmill_workers.rows import ErrorRow, Row


def _identity(arm, task, repeat, suite):
    trial_id = f"{suite}/{arm}/{task}/{repeat}"
    return {"trial_id": trial_id, "suite": suite, "task_id": str(task), "arm": arm, "factors": {}, "repeat": repeat}


def row(arm, task, repeat, passed, suite="shop", **columns):
    outcome = {"reward": float(passed), "passed": bool(passed), "stop_reason": "finished"}
    return Row(**_identity(arm, task, repeat, suite) | outcome | columns)


def error(arm, task, repeat, suite="shop", **columns):
    return ErrorRow(**_identity(arm, task, repeat, suite) | {"kind": "agent_endpoint", "error": "503"} | columns)


def rows_of(arm, passes, repeats, **columns):
    """Task i passes its first passes[i] repeats."""
    return [row(arm, t, r, r < count, **columns) for t, count in enumerate(passes) for r in range(repeats)]


def stored_run(path, rows, errors=(), kind="sweep", factors=None, **plan):
    """By default the plan is the tasks and repeats that appear, and the first arm is the baseline."""
    attempts = [*rows, *errors]
    cells = []
    for suite, arm in dict.fromkeys((attempt.suite, attempt.arm) for attempt in attempts):
        own = [attempt for attempt in attempts if attempt.suite == suite]
        size = {"tasks": len({a.task_id for a in own}), "repeats": max(a.repeat for a in own) + 1}
        levels = (factors or {}).get(arm, {})
        cells.append(CellRecord(suite=suite, arm=arm, factors=levels, baseline=arm == own[0].arm, **size | plan))
    write_run(path, Manifest(name="synthetic", kind=kind, cells=cells), rows, errors)
    return Run(path)

"""Runs with chosen results, stored for real without running anything."""

import msgspec
import pyarrow.parquet as pq
from msgspec.structs import replace

from rollmill.results import Run
from rollmill.store.labels import TaskLabels, write_labels
from rollmill.store.log import Segment
from rollmill.store.manifest import CellRecord, Manifest, write_manifest
from rollmill.store.results import Results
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


def journal(run, rows=(), errors=()):
    """Add results that have no shard yet."""
    run.folder.publish("journal/results-00000099-000000", b"")
    Segment(run.folder, "results", 99).append([msgspec.msgpack.encode(Results(list(rows), list(errors)))])


def relabelled(run, arms=None, tasks=None, **manifest):
    """As a resume leaves it. `arms` has changes to each arm that stays, and `tasks` each task's labels."""
    cells = run.manifest.cells
    kept = cells if arms is None else [replace(cell, **arms[cell.arm]) for cell in cells if cell.arm in arms]
    dropped = [cell for cell in cells if arms is not None and cell.arm not in arms]
    write_manifest(run.folder, replace(run.manifest, cells=kept, dropped_cells=dropped, **manifest))
    labels = [TaskLabels(c.suite, c.stored_arm, task, **own) for c in kept for task, own in (tasks or {}).items()]
    write_labels(run.folder, labels)
    return Run(run.location)


def damage(shard, column, row_group=0):
    """Flip one bit in a column's data."""
    chunks = pq.read_metadata(shard).row_group(row_group).to_dict()["columns"]
    chunk = next(chunk for chunk in chunks if chunk["path_in_schema"] == column)
    data = bytearray(shard.read_bytes())
    data[(chunk["dictionary_page_offset"] or chunk["data_page_offset"]) + chunk["total_compressed_size"] - 2] ^= 1
    shard.write_bytes(data)

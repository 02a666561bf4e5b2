"""Which arm of an old run is a new arm's earlier self, and what was edited in between."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from rollmill.reducer.formats.tables import some
from rollmill.reducer.layout import grouped
from rollmill.reducer.scan import DictionaryEncoder
from rollmill.reducer.tally import Tally
from rollmill.runtime.changes import changed_settings, compare, match_cells
from rollmill.store.identities import Identities, suite_hash
from rollmill.terminal import counted


class Edits(Struct, kw_only=True):
    """Between an arm and its earlier self. These fields are keys of the JSON, and docs/reports.md defines them."""

    suite: str
    arm: str
    known: bool
    suite_parts: list[str]
    agent_code: bool
    settings: str | None
    models: tuple[list[str], list[str]] | None
    edited_tasks: dict[str, list[str]]
    added_tasks: list[str]
    removed_tasks: list[str]


class Side(NamedTuple):
    """An arm in one of the runs, with the digests of its tasks."""

    line: Tally
    tasks: Identities

    def has(self, task_id: str) -> bool:
        return task_id in self.tasks

    def identity(self, task_id: str) -> Mapping[str, str]:
        return self.tasks[task_id]


def earlier_selves(old: Sequence[Tally], new: Sequence[Tally]) -> dict[Tally, Tally]:
    """For one suite: the arm of the same name, or else of the same settings, or else the only one."""
    if len(old) == len(new) == 1:
        return {new[0]: old[0]}
    by_name = {line.cell.arm: line for line in old}
    found = {line: by_name.pop(line.cell.arm) for line in new if line.cell.arm in by_name}
    renamed = [line for line in new if line not in found and line.cell.settings]
    matched = match_cells([line.cell for line in by_name.values()], [line.cell for line in renamed])
    return found | {renamed[position]: by_name[cell.arm] for position, cell in matched.items()}


def edits_between(old: Side, new: Side, task_ids: DictionaryEncoder) -> Edits:
    before, now = old.line.scores, new.line.scores
    shared, here, there = np.intersect1d(now.task_id, before.task_id, assume_unique=True, return_indices=True)
    cells = old.line.cell, new.line.cell
    known = all(cell.settings for cell in cells)  # an import has none
    change = compare(cells[0], old.tasks, cells[1], new)
    edited = {task: change.tasks[task] for task in task_ids.decode(shared) if task in change.tasks}
    # A generated suite keeps no digests of its tasks' parts, but its rows have those of the whole.
    if known and not new.tasks and len({suite_hash(cell.suite_identity) for cell in cells}) == 1:
        differing = shared[now.task_hash[here] != before.task_hash[there]]
        edited = {task: ["content"] for task in task_ids.decode(differing)}
    models = sorted(old.line.labels["model"]), sorted(new.line.labels["model"])
    parts = change.shared if known else []
    return Edits(
        suite=new.line.suite,
        arm=new.line.arm,
        known=known and not change.unknown_code,
        suite_parts=[part for part in parts if part != "agent"],
        agent_code="agent" in parts,
        settings=(changed_settings(*cells) or None) if known else None,
        models=models if all(models) and models[0] != models[1] else None,
        edited_tasks=edited,
        added_tasks=task_ids.decode(np.setdiff1d(now.task_id, shared)),
        removed_tasks=task_ids.decode(np.setdiff1d(before.task_id, shared)),
    )


def in_words(edits: Sequence[Edits]) -> Iterator[str]:
    """For the arms of one suite. What they have in common is said once."""
    arms: dict[tuple[str, str], list[str]] = {}
    for one in edits:
        for sentence in _sentences(one):
            arms.setdefault(sentence, []).append(one.arm)
    for (lead, text), names in arms.items():
        yield f"{lead}: {text}." if len(names) == len(edits) else f"{lead} in {some(names)}: {text}."
    if edits and not arms:
        yield "Nothing changed in the suite, its tasks or the arms' settings."


def _sentences(edits: Edits) -> Iterator[tuple[str, str]]:
    if not edits.known:
        yield "Changes may be unseen", "a run is imported or of format 1"
    if edits.suite_parts:
        yield "Changed", f"the suite's {', '.join(edits.suite_parts)}"
    if edits.agent_code:
        yield "Changed", "the agent's code"
    if edits.settings:
        yield "Changed", edits.settings
    if edits.models:
        yield "Changed", f"the server named its model {some(edits.models[0])}, and now {some(edits.models[1])}"
    for parts, tasks in grouped(edits.edited_tasks, lambda task: ", ".join(sorted(edits.edited_tasks[task]))).items():
        yield "Changed", f"the {parts} of {counted(len(tasks), 'task')} ({some(tasks)}), still paired by id"
    for run, alone in (("new", edits.added_tasks), ("old", edits.removed_tasks)):
        if alone:
            yield "Not paired", f"{counted(len(alone), 'task')} scored only in the {run} run ({some(alone)})"

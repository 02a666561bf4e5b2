"""Which lines a report has: their order, their names, what each was planned to hold, and the baseline."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from math import inf
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from rollmill.reducer.scan import NO_VALUE, Scan
from rollmill.reducer.tally import Tally, pooled
from rollmill.store.folder import split_query
from rollmill.store.reader import StoredRun
from rollmill_envs.errors import InputError

TASK_COLUMNS = ("domain", "group")
TRIAL_COLUMNS = ("policy_version", "model", "repeat")

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def distinct_endings(paths: Sequence[str]) -> list[str] | None:
    """The fewest last parts of each path that tell them all apart, if any do."""
    parts = [path.rstrip("/").split("/") for path in paths]
    for depth in range(1, max(map(len, parts)) + 1):
        endings = ["/".join(path[-depth:]) for path in parts]
        if len(set(endings)) == len(paths):
            return endings
    return None


def label_runs(runs: Sequence[StoredRun]) -> dict[str, StoredRun]:
    locations = [run.location for run in runs]
    labels = distinct_endings([split_query(location)[0] for location in locations]) or distinct_endings(locations)
    if labels is None:
        raise InputError("The same run is named twice. Name each run once.")
    return dict(zip(labels, runs, strict=True))


def sources_of(runs: dict[str, StoredRun]) -> dict[str, str]:
    """A key for each run, which a regraded one shares with its original."""
    parents = {run.manifest.id: run.manifest.regraded_id for run in runs.values() if run.manifest.regraded_id}
    sources = {}
    for label, run in runs.items():
        source = run.manifest.id
        while source in parents:
            source = parents[source]
        sources[label] = source if source in parents.values() else f"run {label}"
    return sources


def arm_names(runs: dict[str, StoredRun]) -> dict[tuple[str, str], str]:
    """A name for each (run, arm). Where runs share an arm's name, all are prefixed with their run's."""
    arms = {(label, cell.arm): None for label, run in runs.items() for cell in run.manifest.cells}
    clash = any(count > 1 for count in Counter(arm for _, arm in arms).values())
    return {(label, arm): f"{label}/{arm}" if clash else arm for label, arm in arms}


def lay_out(runs: dict[str, StoredRun], scan: Scan, by: str | None) -> list[Tally]:
    found = grouped(scan.tallies(), lambda entry: (entry[0].run, entry[0].cell.suite))
    names, lines = arm_names(runs), []
    for label, run in runs.items():
        for suite, cells in grouped(run.manifest.cells, lambda cell: cell.suite).items():
            entries = found.get((label, suite), [])
            if not all(aside for _, aside in entries):
                for tally, aside in entries:
                    tally.suite = f"{suite} ({aside})" if aside else suite
            tasks_seen = {
                part: _count_tasks(tallies)
                for part, tallies in grouped((tally for tally, _ in entries), lambda t: (t.suite, t.slice)).items()
                if part[0] != suite or (by and by not in TRIAL_COLUMNS)
            }
            by_arm = grouped((tally for tally, _ in entries), lambda tally: tally.arm)
            for cell in cells:
                own, fork = by_arm.get(cell.arm, []), run.manifest.fork
                if fork and not cell.planned:
                    continue
                if not own or not (by or any(tally.suite == suite for tally in own)):
                    own.append(scan.empty_tally(label, cell, by and NO_VALUE))
                _plan(own, tasks_seen, by, feed=run.manifest.kind == "feed")
                for tally in own:
                    tally.arm = names[label, cell.arm]
                    tally.reused_from = run.manifest.reused_from
                    if fork:
                        tally.forked_from = fork.trial_id
                        tally.suite = f"{suite} (forks of {fork.trial_id[:12]})" if len(runs) > 1 else suite
                lines += own
    place = {suite: index for index, suite in enumerate(dict.fromkeys(line.cell.suite for line in lines))}
    return sorted(lines, key=lambda line: (place[line.cell.suite], line.suite, natural_key(line.slice or "")))


def _count_tasks(tallies: Sequence[Tally]) -> int:
    codes = [codes for tally in tallies for codes in (tally.scores.task_id, tally.errors["task_id"])]
    return int(np.count_nonzero(np.bincount(np.concatenate(codes))))


def _plan(own: Sequence[Tally], tasks_seen: dict[tuple[str, str | None], int], by: str | None, feed: bool) -> None:
    """Share out one cell's plan. It does not list tasks, so a part holds those that any arm has reached."""
    cell = own[0].cell
    provisional = not feed and sum(len(tally.trials) for tally in own) < cell.planned
    for tally in own:
        if feed or by in TRIAL_COLUMNS:
            tasks = 0
        elif (tally.suite, tally.slice) in tasks_seen:
            tasks = tasks_seen[tally.suite, tally.slice] if provisional else 0
        else:
            tasks = cell.tasks - sum(tasks_seen.values())
        tally.planned = max(tasks * cell.planned_repeats, len(tally.trials) + len(tally.errors))
        if cell.stopped_after and by not in TRIAL_COLUMNS:
            tally.saved = tally.planned // cell.stopped_after * (cell.repeats - cell.stopped_after)
        tally.provisional, tally.open_ended = provisional, feed or by in TRIAL_COLUMNS


def natural_key(value: str) -> tuple[bool, float, list[tuple[int, str]]]:
    """Numbers by size, then text with `v2` before `v10`, then what has no value."""
    size = float(value) if re.fullmatch(r"[-+]?(\d*\.?\d+([eE][-+]?\d+)?|inf)", value) else inf
    parts = [(len(part), part) if index % 2 else (0, part) for index, part in enumerate(re.split(r"(\d+)", value))]
    return value == NO_VALUE, size, parts


def baseline_of(lines: Sequence[Tally], chosen: str | None) -> str:
    """The name of one suite's baseline: the chosen arm if the suite has it, or else the first run's own."""
    return max(lines, key=lambda line: (line.arm == chosen, line.cell.baseline)).arm


def pool_by_factor(lines: Sequence[Tally], factor: str) -> list[Tally]:
    """One line for each level of a factor, from one suite's lines."""
    pools = []
    for level, parts in grouped(lines, lambda line: line.cell.factors.get(factor, NO_VALUE)).items():
        stops = [part.cell.stopped_after for part in parts if part.cell.stopped_after]
        cell = replace(
            parts[0].cell,
            arm=f"{factor}={level}",
            factors={factor: level},
            repeats=sum(part.cell.repeats for part in parts),
            stopped_after=min(stops) * len(parts) if stops else None,
            simulated=any(part.cell.simulated for part in parts),
        )
        pools.append(pooled(parts, cell))
    return pools

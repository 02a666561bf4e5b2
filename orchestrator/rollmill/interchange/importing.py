"""Other tools' result files as one run. Every file is checked before anything is written."""

import hashlib
import os
import pickle
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import msgspec

from rollmill.interchange.common import Origin, Result
from rollmill.interchange.reading import read_results
from rollmill.reducer.layout import distinct_endings, grouped
from rollmill.store.manifest import CellRecord, Manifest
from rollmill.store.writer import write_run
from rollmill.sweep.arms import arm_name
from rollmill_envs.digest import digest
from rollmill_envs.errors import InputError
from rollmill_workers.rows import ErrorRow, Row

_Slot = tuple[int, int, int]
"""Which of a task's trials: the file, the repeat that it records, and the results that already had that repeat."""


class _Arm(NamedTuple):
    name: str | None
    """None until all arms are known: a name spells out only the settings in which they differ."""
    settings: tuple[tuple[str, str], ...]
    simulated: bool
    label: str | None = None
    """Stands in the name for a model that is not known."""


@dataclass
class _Cell:
    slots: defaultdict[str, set[_Slot]] = field(default_factory=lambda: defaultdict(set))
    sources: dict[str, None] = field(default_factory=dict)
    baseline: bool = False
    least_tasks: int = 0
    least_repeats: int = 0
    saved_repeats: int = 0

    def add_origin(self, origin: Origin) -> None:
        self.baseline |= origin.baseline
        if plan := origin.plan:
            repeats = plan.stopped_after or plan.repeats
            self.least_tasks, self.least_repeats = max(self.least_tasks, plan.tasks), max(self.least_repeats, repeats)
            self.saved_repeats = max(self.saved_repeats, plan.repeats - repeats)

    @property
    def repeats(self) -> int:
        """Those that should be there."""
        return max(self.least_repeats, *map(len, self.slots.values()))


def import_files(
    paths: Sequence[Path], out: str | os.PathLike[str], *, arm: str | None = None, suite: str | None = None
) -> None:
    """Each model becomes an arm, and further files of one model become further repeats."""
    with TemporaryFile() as scored, TemporaryFile() as failed:
        collection = _Collection(scored, failed, arm, suite)
        names = distinct_endings([str(path.absolute().with_name(path.stem or "_")) for path in paths])
        for index, path in enumerate(paths):
            collection.add_file(index, path, names[index] if names else path.name)
        _refuse_copies(paths, collection.arms_of_file)
        manifest = collection.plan(Path(out).name)
        rows = (Row(**columns) for columns in collection.replay(scored))
        write_run(out, manifest, rows, (ErrorRow(**columns) for columns in collection.replay(failed)))


class _Collection:
    """Results wait on disk until all are read, as only then are arms' names and repeats' numbers known."""

    def __init__(self, scored: IO[bytes], failed: IO[bytes], arm: str | None, suite: str | None) -> None:
        self._scored, self._failed, self._arm, self._suite = scored, failed, arm, suite
        self._cells: defaultdict[tuple[str, _Arm], _Cell] = defaultdict(_Cell)
        self._versions: dict[tuple[str, str], tuple[str, Path]] = {}
        self._reused_from: str | None = None
        self.arms_of_file: list[frozenset[_Arm]] = []

    def add_file(self, index: int, path: Path, fallback_name: str) -> None:
        earlier: Counter[tuple[str, _Arm, str, int]] = Counter()
        for position, result in enumerate(read_results(path)):
            suite = self._suite or (result.origin or result).suite
            arm, columns = self._arm_of(result, fallback_name), _columns(result)
            origin = result.origin
            try:
                msgspec.json.encode((suite, arm, result.task_id, result.source, origin and origin.reused_from))
            except UnicodeError as error:
                raise InputError(f"{path}: the name {error.args[1]!a} is not valid text. Change it.") from error
            if not origin and columns.get("task_hash"):
                self._check_version(suite, result.task_id, columns["task_hash"], path)
            trial = (suite, arm, result.task_id, position if result.repeat is None else result.repeat)
            slot = (index, trial[-1], earlier[trial])
            earlier[trial] += "error" not in columns  # A result after an error is its retry, in the same slot.
            self._cells[suite, arm].slots[result.task_id].add(slot)
            self._cells[suite, arm].sources[result.source] = None
            if origin:
                if origin.forked_from:
                    raise InputError(f"{path}: holds forks of one trial, which are no score of an arm. Leave it out.")
                self._cells[suite, arm].add_origin(origin)
                self._reused_from = self._reused_from or origin.reused_from
            pickle.dump(
                (suite, arm, result.task_id, slot, columns), self._failed if "error" in columns else self._scored
            )
        if not earlier:
            raise InputError(f"{path}: has no results.")
        self.arms_of_file.append(frozenset(arm for _, arm, _, _ in earlier))

    def _arm_of(self, result: Result, fallback_name: str) -> _Arm:
        origin = result.origin
        if self._arm:
            return _Arm(self._arm, (), bool(origin and origin.simulated))
        if origin:
            return _Arm(origin.arm, tuple(origin.factors.items()), origin.simulated)
        label = None if "agent.model" in result.settings else result.label or fallback_name
        return _Arm(None, tuple(result.settings.items()), False, label)

    def _check_version(self, suite: str, task_id: str, task_hash: str, path: Path) -> None:
        known, source = self._versions.setdefault((suite, task_id), (task_hash, path))
        if known != task_hash:
            raise InputError(
                f"{path}: task {task_id} differs from the one in {source}. Import the files as separate runs: "
                "`rollmill report RUN1 RUN2` then compares the tasks that are the same."
            )

    def plan(self, name: str) -> Manifest:
        self._names = _named([arm for _, arm in self._cells])
        self._repeats = {
            (*key, task_id, slot): repeat
            for key, cell in self._cells.items()
            for task_id, slots in cell.slots.items()
            for repeat, slot in enumerate(sorted(slots))
        }
        records = [
            CellRecord(
                suite=suite,
                arm=self._names[arm][0],
                factors=self._names[arm][1],
                tasks=max(cell.least_tasks, len(cell.slots)),
                repeats=cell.repeats + cell.saved_repeats,
                stopped_after=cell.repeats if cell.saved_repeats else None,
                baseline=cell.baseline,
                simulated=arm.simulated,
                notes=[f"Imported from a result file in the format of {source}." for source in cell.sources],
                aside_domains=["simple"] if suite == "automationbench" else [],
            )
            for (suite, arm), cell in self._cells.items()
        ]
        for cells in grouped(records, lambda record: record.suite).values():
            chosen = max(cells, key=lambda cell: cell.baseline)
            for cell in cells:
                cell.baseline = cell is chosen
        versions = {"rollmill": version("rollmill")}
        return Manifest(name=name, kind="import", cells=records, reused_from=self._reused_from, versions=versions)

    def replay(self, spool: IO[bytes]) -> Iterator[dict[str, Any]]:
        end = spool.tell()
        spool.seek(0)
        while spool.tell() < end:
            suite, arm, task_id, slot, columns = pickle.load(spool)
            name, factors = self._names[arm]
            identity = {"suite": suite, "arm": name, "task_id": task_id}
            identity["repeat"] = self._repeats[suite, arm, task_id, slot]
            yield {**columns, **identity, "trial_id": digest(identity), "factors": factors, "simulated": arm.simulated}


def _columns(result: Result) -> dict[str, Any]:
    columns = result.columns
    if result.origin:
        fields = (ErrorRow if "error" in columns else Row).__struct_fields__
        restored = msgspec.structs.asdict(result.origin)
        columns = columns | {"domain": restored["domain"]}
        columns |= {name: value for name, value in restored.items() if name in fields and value is not None}
    return {
        name: value.encode(errors="replace").decode() if isinstance(value, str) else value
        for name, value in columns.items()
    }


def _named(arms: Sequence[_Arm]) -> dict[_Arm, tuple[str, dict[str, str]]]:
    """Each arm's name and factors."""
    unnamed = [dict(arm.settings) for arm in arms if arm.name is None]
    varying = [
        factor
        for factor in dict.fromkeys(factor for settings in unnamed for factor in settings)
        if factor == "agent.model" or len({settings.get(factor) for settings in unnamed}) > 1
    ]
    named: dict[_Arm, tuple[str, dict[str, str]]] = {}
    for arm in dict.fromkeys(arms):
        factors = dict(arm.settings)
        if arm.name is None:
            factors = {factor: factors[factor] for factor in varying if factor in factors}
        name = arm.name or arm_name({"agent.model": arm.label} | factors if arm.label else factors, "")
        if any(name == taken for taken, _ in named.values()):
            raise InputError(f"Two different arms are named {name!r}. Import their files as separate runs.")
        named[arm] = name, factors
    return named


def _refuse_copies(paths: Sequence[Path], arms: Sequence[frozenset[_Arm]]) -> None:
    seen: dict[tuple[bytes, frozenset[_Arm]], Path] = {}
    for path, held in zip(paths, arms, strict=True):
        with path.open("rb") as file:
            key = hashlib.file_digest(file, "sha256").digest(), held
        if key in seen:
            raise InputError(f"{path} has the same content as {seen[key]}, and would count twice. Leave one out.")
        seen[key] = path

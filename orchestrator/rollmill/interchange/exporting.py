"""A run's trials in another tool's format."""

import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, NamedTuple

from rollmill.interchange import automationbench, qitos, tau2_bench, tau_bench, thinkingbox
from rollmill.interchange.common import Planned, Trial
from rollmill.interchange.training import TRAINING_FORMATS, TrainingData
from rollmill.query.images import with_data_urls
from rollmill.query.tables import open_tables, select_list
from rollmill.store.manifest import CellRecord
from rollmill.store.reader import StoredRun
from rollmill.store.results import Table
from rollmill_envs.errors import InputError
from rollmill_envs.hints import check_choice


class Format(NamedTuple):
    write: Callable[..., Iterator[str]]
    """Takes the trials."""
    suffix: str
    evidence: tuple[str, ...]
    """The bulky columns that it needs."""
    one_arm: bool = True
    """Its readers take all of a file for one model's results on one suite."""
    describes_arm: bool = False
    """`write` also takes the manifest and the cell."""


FORMATS = {
    "tau-bench": Format(tau_bench.write, ".json", ("messages", "traceback")),
    "tau2-bench": Format(
        tau2_bench.write, ".json", ("messages", "user_calls", "timeline", "traceback"), describes_arm=True
    ),
    "thinkingbox": Format(thinkingbox.write, ".jsonl", ("messages", "traceback")),
    "automationbench": Format(automationbench.write, ".json", ("messages", "grade")),
    "jsonl": Format(qitos.write, ".jsonl", (), one_arm=False),
}
FORMATS["qitos"] = FORMATS["jsonl"]


class Export:
    def __init__(
        self,
        run: StoredRun,
        to: str,
        *,
        arm: str | None = None,
        suite: str | None = None,
        allow_test_split: bool = False,
    ) -> None:
        check_choice("--to", to, [*FORMATS, *TRAINING_FORMATS])
        self._run, self._to, self._cells = run, to, run.manifest.cells
        for name, wanted in (("suite", suite), ("arm", arm)):
            if wanted is not None:
                check_choice(f"--{name}", wanted, (getattr(cell, name) for cell in self._cells))
                self._cells = [cell for cell in self._cells if getattr(cell, name) == wanted]
        self.training: TrainingData | None = None
        if to in TRAINING_FORMATS:
            self.training = TrainingData(run.manifest, self._cells, allow_test_split)
            self._format = Format(getattr(self.training, to), ".jsonl", ("messages",), one_arm=False)
        else:
            self._format = FORMATS[to]
        self._several_files = self._format.one_arm and len(self._cells) > 1
        self.missing = self.errors = 0
        """Of what has been written: planned trials without a score, and those written as errors."""

    def text(self) -> Iterator[str]:
        if self._several_files:
            choices = "; ".join(f"--suite {cell.suite} --arm {cell.arm}" for cell in self._cells)
            raise InputError(
                f"A {self._to} file holds one arm on one suite. Give --out FOLDER for a file each, or choose: {choices}"
            )
        return self._write(self._trials(), self._cells[0])

    def save(self, out: Path) -> list[Path]:
        """Write one file or, if the format needs several, a folder of them."""
        files = {out: self._cells}
        if self._several_files:
            files = {}
            for number, cell in enumerate(self._cells, 1):
                name = re.sub(r"[^\w.=,]+", "-", f"{cell.suite}-{cell.arm}", flags=re.ASCII)[:120]
                files[out / f"{number}-{name}{self._format.suffix}"] = [cell]
        for path in files:
            if path.exists():
                raise InputError(f"{path} already exists. Remove it, or choose another --out.")
        trials = self._trials()
        try:
            if self._several_files:
                out.mkdir(parents=True, exist_ok=True)
                with TemporaryFile(dir=out) as spool:
                    by_cell = _ByCell(trials, spool)
                    for path, [cell] in files.items():
                        _write_whole(path, self._write(by_cell.trials(cell), cell))
            else:
                _write_whole(out, self._write(trials, self._cells[0]))
        except OSError as error:
            raise InputError(f"Cannot write {out}: {error}") from error
        return list(files)

    def _write(self, trials: Iterable[Trial], cell: CellRecord) -> Iterator[str]:
        arm = (self._run.manifest, cell) if self._format.describes_arm else ()
        return with_data_urls(self._run, self._format.write(trials, *arm))

    def _trials(self) -> Iterator[Trial]:
        """The scored ones, then the latest error of each that has no score."""
        self.missing += sum(cell.planned for cell in self._cells if self._run.manifest.kind != "feed")
        chosen = [index for index, cell in enumerate(self._run.manifest.cells) if cell in self._cells]
        about = list(map(self._about, self._run.manifest.cells))
        with open_tables(self._run) as tables:
            for trial in tables.rows(self._query("trials", "trials"), [chosen]):
                self.missing -= 1
                yield trial | about[trial["cell"]]
            if not self.training:
                for trial in tables.rows(self._query("errors", "latest_errors"), [chosen]):
                    self.errors += 1
                    yield trial | about[trial["cell"]]

    def _about(self, cell: CellRecord) -> Trial:
        """What `run.json` says of its trials, without which an import would misjudge them."""
        manifest = self._run.manifest
        return {
            "baseline": cell.baseline,
            "plan": None if manifest.kind == "feed" else Planned(cell.tasks, cell.repeats, cell.stopped_after),
            "reused_from": manifest.reused_from and Path(manifest.reused_from).name,
            "forked_from": manifest.fork and manifest.fork.trial_id,
        }

    def _query(self, table: Table, view: str) -> str:
        return f"SELECT {select_list(table, self._format.evidence)}, cell FROM numbered.{view} WHERE cell IN ?"


class _ByCell:
    """Arms are interleaved in a run. Their trials wait on disk, so that it is read once and not for each file."""

    def __init__(self, trials: Iterable[Trial], spool: IO[bytes]) -> None:
        self._spool = spool
        self._offsets: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        for trial in trials:
            self._offsets[trial["suite"], trial["arm"]].append(spool.tell())
            pickle.dump(trial, spool)

    def trials(self, cell: CellRecord) -> Iterator[Trial]:
        for offset in self._offsets[cell.suite, cell.arm]:
            self._spool.seek(offset)
            yield pickle.load(self._spool)


def _write_whole(path: Path, pieces: Iterable[str]) -> None:
    """A file that was cut short would read as a smaller run, so it appears only when complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as staging:
        draft = Path(staging, path.name)
        with draft.open("w", encoding="utf-8") as file:
            file.writelines(pieces)
        draft.replace(path)

"""A report on two runs, whose differences are those of each arm from its earlier self."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from rollmill.compare.edits import Edits, Side, earlier_selves, edits_between, in_words
from rollmill.query.tables import Tables
from rollmill.reducer.comparisons import against_earlier_selves
from rollmill.reducer.formats.tables import Column, Section, Table, one_line, some
from rollmill.reducer.layout import label_runs
from rollmill.reducer.records import Comparison, SuiteRemarks
from rollmill.reducer.report import Report
from rollmill.reducer.summaries import mark_frontier, summarise
from rollmill.reducer.tally import Tally
from rollmill.store.identities import read_tasks, stored_identities
from rollmill_envs.errors import InputError

_FLIPS_SHOWN = 10
_MOST_MISSING = 0.1
"""The share of an arm's old tasks that the new run may lack, so that retiring a few does not fail the gate."""


class RunComparison(Report):
    """`print` it, or read `comparisons`, `changes` and `gate_failures`. The old run's arms are named `RUN/ARM`."""

    def __init__(self, old: Tables, new: Tables, allow_missing: bool = False) -> None:
        self._runs = label_runs([old.run, new.run])
        self._old, self._new = self.labels = tuple(self._runs)
        for run in self._runs.values():
            if run.manifest.kind not in ("sweep", "evaluation", "regrade", "import"):
                raise InputError(f"{run.location} was made by `{run.manifest.kind}`; only sweeps can be compared")
        self._earlier: dict[Tally, Tally] = {}
        super().__init__([old, new])
        if not self._earlier:
            had, has = (self._names(self._lines, run) for run in self._runs)
            raise InputError(f"the runs have no arm of a suite in common: {self._old} has {had}; {self._new} has {has}")

        self.comparisons, warnings = against_earlier_selves(self._earlier, self._codes, self._sources)
        tasks = {label: read_tasks(run.folder) or {} for label, run in self._runs.items()}

        def side(line: Tally) -> Side:
            return Side(line, stored_identities(self._runs[line.run].manifest, line.cell, tasks[line.run]))

        self.changes: list[Edits] = [
            edits_between(side(before), side(now), self._codes["task_id"]) for now, before in self._earlier.items()
        ]
        for remarks in self.suites:
            edits = [one for one in self.changes if one.suite == remarks.suite]
            remarks.warnings = list(dict.fromkeys([*remarks.warnings, *warnings[remarks.suite], *in_words(edits)]))
        self.gate_failures = [*self._gate_failures(), *([] if allow_missing else self._missing())]
        """Why `--fail-on worse` fails. Empty if it passes."""

    def _add_suite(self, lines: Sequence[Tally], baseline: str, factor: str | None) -> list[str]:
        old, new = ([line for line in lines if line.run == run] for run in self._runs)
        for line in lines:
            line.arm = line.cell.arm if line.run == self._new else f"{line.run}/{line.cell.arm}"
        earlier = earlier_selves(old, new)
        paired = [line for now in new if now in earlier for line in (earlier[now], now)]
        alone = [line for line in lines if line not in paired]
        self._earlier |= {now: earlier[now] for now in new if now in earlier}
        self._lines += [*paired, *alone]
        mark_frontier(arms := [summarise(line) for line in (*paired, *alone)])
        self.arms += arms
        return [f"Not compared, as only one run has them: {some(line.arm for line in alone)}."] if alone else []

    def _gate_failures(self) -> Iterator[str]:
        """What cannot be told never passes."""
        for label, run in self._runs.items():
            own = [arm for arm in self.arms if arm.run == label]
            if any(arm.provisional for arm in own):
                scored = sum(arm.scored for arm in own)
                planned = sum(cell.planned for cell in run.manifest.cells)
                yield f"{run.location} is unfinished, with {scored:,} of {planned:,} trials scored."
        found = {(one.suite, one.arm): one for one in self.comparisons}
        for now, before in self._earlier.items():
            one, name = found.get((now.suite, now.arm)), f"{now.arm} on {now.suite}"
            if now.cell.simulated != before.cell.simulated:
                yield f"{name} is simulated in only one of the runs."
            elif one is None or one.samples < 2:
                yield f"{name} has too few tasks in common with its earlier self for a test."
            elif one.verdict == "worse":
                yield f"{name} is worse: {one.delta:+.3f} (95% CI {one.ci95[0]:+.3f} to {one.ci95[1]:+.3f})."
            elif one.lost == one.tasks:
                yield f"{name} lost all of its {one.tasks} tasks, though they are too few for a verdict."
        paired = {*self._earlier, *self._earlier.values()}
        gone, come = (self._names([line for line in self._lines if line not in paired], run) for run in self._runs)
        if gone and come:
            yield f"{come} may have replaced {gone}, but neither the names nor the settings match."

    def _missing(self) -> Iterator[str]:
        """What the old run tested and the new one did not may have got worse."""
        advice = "To gate on only what both runs have, use --allow-missing."
        arms: dict[tuple[str, int, int], list[str]] = {}
        for (now, before), edits in zip(self._earlier.items(), self.changes, strict=True):
            lacks, had = len(edits.removed_tasks), len(before.scores.task_id)
            if lacks > _MOST_MISSING * had and not now.provisional:
                arms.setdefault((now.suite, lacks, had), []).append(now.arm)
        for (suite, lacks, had), names in arms.items():
            tasks = f"{lacks:,} of the {had:,} tasks"
            yield f"{self._new} lacks {tasks} that {self._old} has for {some(names)} on {suite}. {advice}"
        if gone := self._names([line for line in self._lines if line not in self._earlier.values()], self._old):
            yield f"{self._new} lacks {gone}, which {self._old} has. {advice}"

    @staticmethod
    def _names(lines: Sequence[Tally], run: str) -> str:
        return some(f"{line.cell.arm} on {line.suite}" for line in lines if line.run == run)

    def section(self, remarks: SuiteRemarks) -> Section:
        section = super().section(remarks)
        own = [one for one in self.comparisons if one.suite == remarks.suite]
        differences = [self._differences(table, own) for table in section.tables if table.kind == "differences"]
        title = one_line(f"Differences in metrics of {self._new} from {self._old}")
        differences += [one._replace(title=title) for one in section.tables if one.kind == "metric-differences"]
        others = [one for one in section.tables if one.kind in ("scores", "metrics", "effort")]
        return section._replace(tables=differences + others, view=f"{self._new} vs {self._old}")

    def _differences(self, table: Table, comparisons: Sequence[Comparison]) -> Table:
        arms, *others = table.columns
        old = Column("old", [f"{one.baseline_rate:.3f}" for one in comparisons])
        new = Column("new", [f"{one.arm_rate:.3f}" for one in comparisons])
        flips = [
            one_line(f"{one.arm} {verb}: {some(tasks, _FLIPS_SHOWN, count)}.")
            for one in comparisons
            for verb, tasks, count in (("lost", one.lost_tasks, one.lost), ("gained", one.gained_tasks, one.gained))
            if count
        ]
        title = one_line(f"Differences of {self._new} from {self._old}")
        return table._replace(title=title, columns=[arms, old, new, *others], footnotes=[*table.footnotes, *flips])

    def to_dict(self) -> dict[str, Any]:
        """What `compare --format json` prints."""
        own = {"changes": self.changes, "gate_failures": self.gate_failures}
        return super().to_dict() | msgspec.json.decode(msgspec.json.encode(own), type=dict[str, Any])

"""A report on one or more runs."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from copy import copy
from itertools import permutations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from msgspec.structs import replace

from rollmill.query.tables import Tables
from rollmill.reducer import layout
from rollmill.reducer.comparisons import Comparer, correct
from rollmill.reducer.estimates import Array
from rollmill.reducer.formats.documents import render
from rollmill.reducer.formats.tables import Section, section_of, sections
from rollmill.reducer.formats.terminal import styled_lines
from rollmill.reducer.layout import grouped
from rollmill.reducer.metrics import scales_of
from rollmill.reducer.records import ArmSummary, Causes, Comparison, Grid, SuiteRemarks
from rollmill.reducer.remarks import remarks_on, run_warnings
from rollmill.reducer.scan import METADATA, MOST_METRICS, NO_VALUE, Scan
from rollmill.reducer.summaries import mark_frontier, ranked, summarise
from rollmill.reducer.tally import Tally
from rollmill_envs.hints import check_choice

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions, RenderResult


class Report:
    """Scores, paired comparisons, cost and failures. `print` it, or read `arms` and `comparisons`.

    `by` is a factor, `metadata.KEY`, or one of domain, group, policy_version, model and repeat.
    """

    def __init__(self, tables: Sequence[Tables], *, baseline: str | None = None, by: str | None = None) -> None:
        runs = [one.run for one in tables]
        labelled = layout.label_runs(runs)
        factors = [factor for run in runs for cell in run.manifest.cells for factor in cell.factors]
        columns = (*layout.TASK_COLUMNS, *layout.TRIAL_COLUMNS)
        if by is not None and not by.startswith(METADATA) and by not in (*columns, *factors):
            by = next((name for name in (f"agent.{by}", f"suite.{by}") if name in factors), by)  # As in arms' names.
            check_choice("by", by, [*columns, f"{METADATA}KEY", *factors])
        if baseline is not None:
            check_choice("baseline", baseline, layout.arm_names(labelled).values())
        self._factor = by if by in factors else None
        column = None if self._factor else by
        scan = Scan(dict(zip(labelled, tables, strict=True)), column)

        self.by = by
        self._codes = scan.codes
        self._sources = layout.sources_of(labelled)
        self._summaries: dict[Tally, ArmSummary] = {}
        self._laid_out: list[tuple[list[Tally], list[str]]] = []
        """Each suite's lines, and the warnings that hold whatever the baseline."""
        for lines in grouped(layout.lay_out(labelled, scan, column), lambda line: line.suite).values():
            scales = scales_of([line.scores for line in lines])
            warnings: list[str] = []
            for line in lines:
                line.scales = scales
            for label, own in grouped(lines, lambda line: line.run).items():
                warnings += run_warnings(label, labelled[label], own, scan.left_out[label])
            if scan.metrics_left_out:
                warnings.append(f"Only the {MOST_METRICS} most common metrics are shown. `rollmill sql` has them all.")
            self._laid_out.append((lines, warnings))
        self._compare(baseline)

    def _compare(self, baseline: str | None) -> None:
        self.arms: list[ArmSummary] = []
        self.comparisons: list[Comparison] = []
        self.main_effects: list[Comparison] = []
        self.suites: list[SuiteRemarks] = []
        self._lines: list[Tally] = []
        for lines, warnings in self._laid_out:
            own = self._add_suite(lines, layout.baseline_of(lines, baseline), self._factor)
            self.suites.append(remarks_on(lines, own + warnings))

    def against(self, baseline: str) -> "Report":
        """The same trials with another baseline, without reading them again."""
        other = copy(self)
        other._compare(baseline)
        return other

    def _add_suite(self, lines: Sequence[Tally], baseline: str, factor: str | None) -> list[str]:
        comparisons, effects, warnings = [], [], []
        for rivals in grouped(lines, lambda line: line.slice).values():
            control = next((line for line in rivals if line.arm == baseline), None)
            if control and not control.forked_from:
                comparer = Comparer(rivals, control, self._codes, self._sources)
                effects += comparer.main_effects()
                comparisons += [] if factor else comparer.arms()
                warnings += comparer.warnings
            if factor and control:
                rivals = layout.pool_by_factor(rivals, factor)
                baseline = f"{factor}={control.cell.factors.get(factor, NO_VALUE)}"
            self._summaries |= {line: summarise(line) for line in rivals if line not in self._summaries}
            arms = [
                replace(self._summaries[line], baseline=line.arm == baseline and not line.forked_from)
                for line in rivals
            ]
            mark_frontier([arm for arm in arms if not arm.forked_from])
            self.arms += arms
            self._lines += rivals
        correct(comparisons)
        correct(effects)
        self.comparisons += [effect for effect in effects if effect.factor == factor] if factor else comparisons
        self.main_effects += effects
        return warnings

    def grid(self, suite: str) -> Grid:
        """Counts for each task and each of the suite's `arms`. Tasks are in the order in which they were stored."""
        columns = [(arm, line) for arm, line in zip(self.arms, self._lines, strict=True) if arm.suite == suite]
        check_choice("suite", suite, [remarks.suite for remarks in self.suites])
        domain = np.full(len(self._codes["task_id"].values), -1, np.int32)
        for _, line in columns:
            domain[line.errors["task_id"]] = line.errors["domain"]
            domain[line.scores.task_id] = line.scores.domain
        tasks = np.flatnonzero(domain >= 0)
        row = np.cumsum(domain >= 0) - 1
        passes, scored, errors = np.zeros((3, len(tasks), len(columns)), np.int32)
        for column, (_, line) in enumerate(columns):
            passes[row[line.scores.task_id], column] = line.scores.passes
            scored[row[line.scores.task_id], column] = line.scores.scored
            np.add.at(errors[:, column], row[line.errors["task_id"]], 1)
        domains = [name or None for name in self._codes["domain"].decode(domain[tasks])]
        task_ids = self._codes["task_id"].decode(tasks)
        return Grid(task_ids, tasks, domains, [arm for arm, _ in columns], passes, scored, errors)

    def edited_tasks(self, suite: str, arms: Collection[str]) -> Array:
        """The codes of the tasks on which some of these arms cannot be compared, as their runs differ on them."""
        lines = [line for line in self._lines if line.suite == suite]
        pairs = permutations((line for line in lines if line.arm in arms), 2)
        found = [
            Comparer(lines, one, self._codes, self._sources).refused(other)
            for one, other in pairs
            if one.run != other.run
        ]
        return np.concatenate([np.empty(0, np.int32), *found])

    def causes(self, suite: str) -> Causes:
        """From every trial: an arm's own `failures` list only its most common."""
        lines = [line for line in self._lines if line.suite == suite]
        columns = ("difference_kinds", "difference_fields", "error_tools")
        return Causes(*(ranked(sum((line.labels[name] for line in lines), Counter[str]())) for name in columns))

    def to_dict(self) -> dict[str, Any]:
        """What `report --format json` prints."""
        parts = {
            "arms": self.arms,
            "comparisons": self.comparisons,
            "main_effects": self.main_effects,
            "suites": self.suites,
            "by": self.by,
            "simulated": any(arm.simulated for arm in self.arms),
            "provisional": any(arm.provisional for arm in self.arms),
        }
        return msgspec.json.decode(msgspec.json.encode(parts), type=dict[str, Any])

    def section(self, remarks: SuiteRemarks) -> Section:
        """One suite's words and tables, which every format but JSON and CSV lays out."""
        return section_of(self, remarks)

    def render(self, format: str = "table", *, table: str | None = None) -> str:
        """The report as table, json, csv, md, latex or html. `table` picks one, such as scores or differences."""
        return render(self, format, table)

    def save_figures(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write each chart as PDF and PNG, and return the files."""
        from rollmill.reducer.figures import save_figures

        return save_figures(self, Path(folder).expanduser())

    def __repr__(self) -> str:
        return self.render()

    def __rich_console__(self, console: "Console", options: "ConsoleOptions") -> "RenderResult":
        from rich.segment import Segment

        for line, style in styled_lines(sections(self), options.max_width):
            yield Segment(line, console.get_style(style or "none"))
            yield Segment.line()

"""The words and rounded numbers of a report, as tables that any text format can lay out."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import floor, log10
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar, get_args

from rollmill.reducer.records import ArmSummary, Causes, Comparison, SuiteRemarks
from rollmill.terminal import counted, plain
from rollmill_envs.errors import InputError
from rollmill_envs.hints import check_choice
from rollmill_workers.trial import anatomy

if TYPE_CHECKING:
    from rollmill.reducer.report import Report

UNKNOWN = "-"
VERDICTS = {"better": "better", "worse": "worse", "indistinguishable": "cannot be told apart"}
SIGNATURES = {
    anatomy.WRONG_UPDATE: "wrong update",
    anatomy.UNREPAIRED_TOOL_ERROR: "tool error",
    anatomy.UNFINISHED: "unfinished",
    anatomy.NO_STATE_CHANGE: "no change",
    anatomy.FAILED_CHECK: "failed check",
}

TableName = Literal["scores", "differences", "effects", "metrics", "metric-differences", "effort", "failures"]
_Line = TypeVar("_Line", ArmSummary, Comparison)


class Column(NamedTuple):
    heading: str
    cells: list[str]
    words: bool = False
    """Names and phrases, which align left and may wrap."""

    @property
    def two_line_heading(self) -> list[str]:
        """A long heading uses both lines, which leaves the room to names."""
        if " " in self.heading and len(self.heading) > max(8, *map(len, self.cells)):
            return self.heading.split(" ", 1)
        return ["", self.heading]


class Table(NamedTuple):
    kind: TableName
    lines: Sequence[ArmSummary | Comparison]
    """What each row describes."""
    title: str
    columns: list[Column]
    footnotes: list[str]

    @property
    def rows(self) -> Iterator[tuple[str, ...]]:
        return zip(*(column.cells for column in self.columns), strict=True)


class Section(NamedTuple):
    """One suite."""

    title: str
    marks: list[str]
    warnings: list[str]
    tables: list[Table]
    notes: list[str]
    view: str
    """What sets this apart from the suite's plain report, such as `by domain`."""

    @property
    def heading(self) -> str:
        return self.title + "".join(f" [{mark}]" for mark in self.marks)


def sections(report: "Report", table: str | None = None) -> list[Section]:
    """With only the table of that name, if one is given."""
    every = [report.section(remarks) for remarks in report.suites]
    if table is None:
        return every
    check_choice("table", table, get_args(TableName))
    if table not in (kinds := dict.fromkeys(one.kind for section in every for one in section.tables)):
        raise InputError(f"this report has no table {table!r}. It has: {', '.join(kinds)}.")
    chosen = (section._replace(tables=[one for one in section.tables if one.kind == table]) for section in every)
    return [section for section in chosen if section.tables]


def slugs(names: Sequence[str]) -> list[str]:
    """Distinct names for files and labels."""
    found: list[str] = []
    for name in names:
        slug = re.sub(r"[^a-z0-9]+", "-", name.lower())[:60].strip("-") or "unnamed"
        found.append(next(one for n in range(1, len(names) + 1) if (one := slug + f"-{n}" * (n > 1)) not in found))
    return found


def stems(sections: Sequence[Section]) -> list[str]:
    """What each section's labels and files begin with, so that several views of a suite can stand in one paper."""
    suites = slugs([section.title for section in sections])
    return [
        f"{suite}-{slugs([one.view])[0]}" if one.view else suite for suite, one in zip(suites, sections, strict=True)
    ]


def section_of(report: "Report", remarks: SuiteRemarks) -> Section:
    arms = [arm for arm in report.arms if arm.suite == remarks.suite]
    comparisons = [found for found in report.comparisons if found.suite == remarks.suite]
    effects = [found for found in report.main_effects if found.suite == remarks.suite]
    tables = [_scores(arms, report.by)]
    if comparisons:
        tables.append(
            _differences("differences", f"Differences from {one_line(comparisons[0].baseline)}", comparisons, report.by)
        )
    if len({effect.factor for effect in effects}) > 1 and not any(found.factor for found in comparisons):
        usual = ", ".join(dict.fromkeys(one_line(effect.baseline) for effect in effects))
        tables.append(_differences("effects", f"Main effects, against {usual}", effects, report.by))
    tables += [table for table in (_metrics(arms, report.by), _metric_differences(comparisons, report.by)) if table]
    failures = _failures(arms, report.by, report.causes(remarks.suite))
    tables += [table for table in (_effort(arms, report.by), failures) if table]
    marks = ["SIMULATED"] * any(arm.simulated for arm in arms) + ["PROVISIONAL"] * any(arm.provisional for arm in arms)
    marks += ["STOPPED EARLY"] * any(arm.stopped_after for arm in arms)
    marks += ["REUSED"] * any(arm.reused_from for arm in arms) + ["FORKS"] * any(arm.forked_from for arm in arms)
    warnings, notes = ([one_line(text) for text in texts] for texts in (remarks.warnings, remarks.notes))
    view = ["forks"] * ("FORKS" in marks) + [f"by {report.by}"] * bool(report.by)
    return Section(one_line(remarks.suite), marks, warnings, tables, notes, " ".join(view))


def _columns(lines: Sequence[_Line], cells: dict[str, Callable[[_Line], str]]) -> list[Column]:
    """Without those that have nothing to show."""
    columns = [Column(heading, [cell(line) for line in lines]) for heading, cell in cells.items()]
    return [column for column in columns if set(column.cells) != {UNKNOWN}]


def _names(lines: Sequence[ArmSummary | Comparison], by: str | None) -> list[Column]:
    arms = Column("arm", [one_line(line.arm) for line in lines], words=True)
    if by is None or lines[0].slice is None:
        return [arms]
    return [Column(by, [one_line(line.slice or "") for line in lines], words=True), arms]


def _scores(arms: Sequence[ArmSummary], by: str | None) -> Table:
    repeats = 1 if arms[0].forked_from else max(arm.repeats for arm in arms)
    missing = any(arm.scored < arm.planned for arm in arms)
    restarted = any(arm.restarted for arm in arms)

    def at(curve: str, k: int) -> Callable[[ArmSummary], str]:
        def cell(arm: ArmSummary) -> str:
            value = getattr(arm, curve).get(k)
            return number(value, ".3f") + "*" * (value is not None and arm.tasks_at_k[k] < arm.tasks)

        return cell

    cells: dict[str, Callable[[ArmSummary], str]] = {
        "scored": lambda arm: f"{arm.scored}/{arm.planned}",
        "stopped after": lambda arm: number(arm.stopped_after),
        "errors": lambda arm: str(arm.errors or UNKNOWN),
        "pass@1": lambda arm: number(arm.pass_rate, ".3f"),
        "95% CI": lambda arm: f"{arm.ci95[0]:.3f}-{arm.ci95[1]:.3f}" if arm.ci95 else UNKNOWN,
        "floor": lambda arm: number(arm.pass_rate_floor if missing or restarted else None, ".3f"),
        **{f"pass^{k}": at("pass_hat_k", k) for k in _shown_sizes(repeats)},
        **({f"pass@{repeats}": at("pass_at_k", repeats)} if repeats > 1 else {}),
    }
    if any(arm.mean_reward != arm.pass_rate for arm in arms):
        cells["reward"] = lambda arm: number(arm.mean_reward, ".3f")
    columns, footnotes = _columns(arms, cells), []
    if missing or restarted:
        also = ", and every restarted one," * restarted
        footnotes.append(f"floor: pass@1 if every trial without a score{also} had failed.")
    if any(cell.endswith("*") for column in columns for cell in column.cells):
        footnotes.append("* Only over the tasks that have that many results.")
    title = "Forks" if arms[0].forked_from else "Scores"
    if arms[0].slice is None and not arms[0].forked_from and any(arm.tasks for arm in arms):
        tasks, samples = max((arm.tasks, arm.samples) for arm in arms)
        grouping = f" in {counted(samples, 'group')}" if samples < tasks else ""
        alike = len({(arm.tasks, arm.repeats) for arm in arms}) == 1
        title += f" on {'up to ' * (not alike)}{counted(tasks, 'task')}{grouping}, {counted(repeats, 'repeat')}"
    return Table("scores", arms, title, _names(arms, by) + columns, footnotes)


def _shown_sizes(repeats: int) -> list[int]:
    if repeats <= 5:
        return list(range(2, repeats + 1))
    steps = (2, 5, 10) if repeats % 5 == 0 else (2, 4, 8)
    return [*[k for k in steps if k < repeats][-2:], repeats]


def _differences(
    kind: Literal["differences", "effects"], title: str, comparisons: Sequence[Comparison], by: str | None
) -> Table:
    cells: dict[str, Callable[[Comparison], str]] = {
        "delta": lambda found: f"{found.delta:+.3f}",
        "95% CI": lambda found: f"{found.ci95[0]:+.3f} to {found.ci95[1]:+.3f}",
        "p (Holm)": lambda found: _p_value(found.p_adjusted),
        "flips": lambda found: f"+{found.gained} -{found.lost}",
    }
    verdicts = [VERDICTS[found.verdict] + " so far" * found.provisional for found in comparisons]
    columns = [*_names(comparisons, by), *_columns(comparisons, cells), Column("verdict", verdicts, words=True)]
    footnote = _paired_on([found.tasks for found in comparisons])
    detectable = [found.detectable for found in comparisons if found.detectable is not None]
    if detectable:
        footnote += f" The smallest difference that could be reliably detected is {_span(detectable, '.3f')}."
    return Table(kind, comparisons, title, columns, [footnote])


def _by_metric(lines: Sequence[_Line], by: str | None) -> tuple[list[_Line], list[str], list[Column]]:
    """A row for each metric and each line that has it: their lines, their metrics, and the columns that name them."""
    every = sorted({name for line in lines for name in line.metrics})
    having: list[_Line] = [line for name in every for line in lines if name in line.metrics]
    names = [name for name in every for line in lines if name in line.metrics]
    columns = [Column("metric", list(map(one_line, names)), words=True), *_names(having, by)] if names else []
    return having, names, columns


def _metrics(arms: Sequence[ArmSummary], by: str | None) -> Table | None:
    rows, names, columns = _by_metric(arms, by)
    found = [arm.metrics[name] for arm, name in zip(rows, names, strict=True)]
    sizes = _sizes(names, [(one.mean, *(one.ci95 or ())) for one in found])
    columns.append(Column("mean", [_figure(one.mean, size) for one, size in zip(found, sizes, strict=True)]))
    columns.append(Column("95% CI", [_ends(one.ci95, size) for one, size in zip(found, sizes, strict=True)]))
    footnotes = []
    if any(one.scored < arm.scored for arm, one in zip(rows, found, strict=True)):
        columns.append(Column("trials", [f"{one.scored}/{arm.scored}" for arm, one in zip(rows, found, strict=True)]))
        footnotes.append("trials: those that have the metric. Its mean says nothing of the others.")
    return Table("metrics", rows, "Metrics", columns, footnotes) if rows else None


def _metric_differences(comparisons: Sequence[Comparison], by: str | None) -> Table | None:
    rows, names, columns = _by_metric(comparisons, by)
    if not rows:
        return None
    found = [comparison.metrics[name] for comparison, name in zip(rows, names, strict=True)]
    sized = list(zip(found, _sizes(names, [(one.delta, *(one.ci95 or ())) for one in found]), strict=True))
    columns.append(Column("delta", [_figure(one.delta, size, "+") for one, size in sized]))
    columns.append(Column("95% CI", [_ends(one.ci95, size, "+") for one, size in sized]))
    columns.append(Column("p (Holm)", [_p_value(one.p_adjusted) for one in found]))
    title = f"Differences in metrics from {one_line(rows[0].baseline)}"
    return Table("metric-differences", rows, title, columns, [_paired_on([one.tasks for one in found])])


def _paired_on(tasks: Sequence[int]) -> str:
    span = _span(tasks, ",")
    return f"Paired on {span} task{'s' * (span != '1')}."


def _sizes(names: Sequence[str], numbers: Sequence[Sequence[float]]) -> list[float]:
    """For each row, the largest number of its metric, so that a metric has the same decimals throughout."""
    largest: dict[str, float] = {}
    for name, row in zip(names, numbers, strict=True):
        largest[name] = max(largest.get(name, 0), *map(abs, row))
    return [largest[name] for name in names]


def _figure(value: float, size: float, sign: str = "") -> str:
    if size and not 1e-4 <= size < 1e9:
        return f"{value:{sign}.2e}"
    return f"{value:{sign},.{max(0, 2 - floor(log10(size or 0.1)))}f}"


def _ends(interval: tuple[float, float] | None, size: float, sign: str = "") -> str:
    return " to ".join(_figure(end, size, sign) for end in interval) if interval else UNKNOWN


def _p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def _effort(arms: Sequence[ArmSummary], by: str | None) -> Table | None:
    def tokens(arm: ArmSummary) -> str:
        known = arm.mean_input_tokens is not None or arm.mean_output_tokens is not None
        return f"{_rounded(arm.mean_input_tokens)}/{_rounded(arm.mean_output_tokens)}" if known else UNKNOWN

    def starred(usd: float | None, arm: ArmSummary) -> str:
        return money(usd) + "*" * (bool(arm.pareto) and len(arms) > 1)

    unequal = len({arm.scored for arm in arms if arm.priced}) > 1
    cells: dict[str, Callable[[ArmSummary], str]] = {
        "steps": lambda arm: number(arm.mean_steps, ".1f"),
        "tokens in/out": tokens,
        "median s": lambda arm: number(arm.median_duration_s, ".1f"),
        "recovery": lambda arm: number(arm.recovery_rate, ".3f"),
        "cost": lambda arm: UNKNOWN if unequal else starred(arm.cost_usd, arm),
        "per trial": lambda arm: starred(arm.cost_per_trial, arm) if unequal else UNKNOWN,
        "per success": lambda arm: money(arm.cost_per_success),
        "reliable tasks": lambda arm: number(arm.all_pass_tasks if arm.repeats > 1 and arm.scored else None, "d"),
        "per reliable": lambda arm: money(arm.cost_per_reliable_task if arm.repeats > 1 else None),
    }
    if arms[0].forked_from:
        del cells["reliable tasks"], cells["per reliable"]
    columns, footnotes = _columns(arms, cells), []
    if any(cell.endswith("*") for column in columns for cell in column.cells):
        footnotes.append("* On the Pareto frontier: no other arm is both as cheap and as accurate.")
    if unequal and None not in (totals := [arm.cost_usd for arm in arms if arm.scored]):
        footnotes.append(
            f"Costs are per trial, as the numbers of trials differ. The total is {money(sum(filter(None, totals)))}."
        )
    if any(arm.faulted for arm in arms):
        footnotes.append("recovery: the share of trials that passed, of those that met an injected fault.")
    return Table("effort", arms, "Effort and cost", _names(arms, by) + columns, footnotes) if columns else None


def _failures(arms: Sequence[ArmSummary], by: str | None, causes: Causes) -> Table | None:
    if not any(arm.failures.signatures for arm in arms):
        return None

    def share(count: int, arm: ArmSummary) -> str:
        return f"{count / arm.failures.count:.0%}" if count else UNKNOWN

    def signed(signature: str) -> Callable[[ArmSummary], str]:
        return lambda arm: share(arm.failures.signatures.get(signature, 0), arm)

    cells: dict[str, Callable[[ArmSummary], str]] = {
        "failed": lambda arm: str(arm.failures.count),
        **{heading: signed(signature) for signature, heading in SIGNATURES.items()},
        "silent": lambda arm: share(arm.failures.silent, arm),
    }
    footnotes = ["silent: ended cleanly, yet left a wrong state."] * any(arm.failures.silent for arm in arms)
    for label, counts in zip(("State differences", "Fields", "Tools left in error"), causes, strict=True):
        if commonest := list(counts.items())[:4]:
            footnotes.append(f"{label}: {', '.join(f'{one_line(name)} ({n:,})' for name, n in commonest)}.")
    return Table("failures", arms, "Why trials failed", _names(arms, by) + _columns(arms, cells), footnotes)


def number(value: float | None, spec: str = ",") -> str:
    return UNKNOWN if value is None else format(value, spec)


def _rounded(count: float | None) -> str:
    return f"{count / 1000:.0f}k" if count is not None and count >= 10_000 else number(count, ".0f")


def money(usd: float | None) -> str:
    if usd is None:
        return UNKNOWN
    places = 2 if usd >= 1 or usd == 0 else 3 if usd >= 0.1 else 4 if usd >= 0.001 else 6
    return f"${usd:,.{places}f}"


def _span(values: Sequence[float], spec: str) -> str:
    return " to ".join(dict.fromkeys([format(min(values), spec), format(max(values), spec)]))


def some(names: Iterable[str], shown: int = 4, total: int | None = None) -> str:
    """The first few names, and how many more there are."""
    every = list(names)
    more = (total or len(every)) - shown
    return ", ".join(every[:shown]) + f" and {more:,} more" * (more > 0)


def one_line(text: str) -> str:
    """Text that can neither steer a terminal nor break a table's row."""
    return plain(text).replace("\n", r"\n").replace("\t", r"\t")

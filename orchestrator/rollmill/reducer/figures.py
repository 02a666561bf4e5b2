"""A report's charts as PDF and PNG files, as wide as a paper's text."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, PercentFormatter

from rollmill.reducer.formats.tables import SIGNATURES, VERDICTS, Section, Table, one_line, sections, slugs, stems
from rollmill.reducer.html.charts import intervals, plots
from rollmill.reducer.html.charts.intervals import Interval
from rollmill.reducer.html.charts.svg import ACCENT, INK, MUTED, PAPER, STYLE
from rollmill.reducer.records import ArmSummary, Comparison
from rollmill_envs.errors import InputError

if TYPE_CHECKING:
    from rollmill.reducer.report import Report

_WIDTH_IN = 5.5
_LINE_IN = 0.135
_MOST_LINES = 200
_NAME_CHARS = 34
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#444444", "#882255")
"""Mostly Okabe and Ito's, which readers with colour blindness can tell apart."""
_PRINT = {
    "font.size": 8,
    "figure.titlesize": 8,
    "figure.facecolor": PAPER,
    "axes.labelcolor": INK,
    "xaxis.labellocation": "right",  # centred, a label would run off the figure beside long names
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    **{f"{axis}tick.labelcolor": INK for axis in "xy"},
}


def save_figures(report: "Report", folder: Path) -> list[Path]:
    every, paths = sections(report), []
    if any(len(section.tables[0].lines) > _MOST_LINES for section in every):
        raise InputError(f"a figure has room for {_MOST_LINES} lines, and this report has more. Use a coarser --by.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with style.context(["default", STYLE, _PRINT]):
            for section, slug in zip(every, stems(every), strict=True):
                title = section.heading + (f", by {one_line(report.by)}" if report.by else "")
                for name, figure in _figures(section):
                    figure.suptitle(textwrap.fill(title, 80), color=MUTED, x=0.01, ha="left")
                    paths += [folder / f"{slug}-{name}.{suffix}" for suffix in ("pdf", "png")]
                    figure.savefig(paths[-2], metadata={"CreationDate": None})
                    figure.savefig(paths[-1], dpi=300)
    except OSError as error:
        raise InputError(f"cannot write figures to {folder}: {error}") from error
    return paths


def _figures(section: Section) -> Iterator[tuple[str, Figure]]:
    arms = [line for line in section.tables[0].lines if isinstance(line, ArmSummary)]
    if not any(arm.scored for arm in arms):
        return
    figure, axes = _rows(arms)
    _draw_intervals(axes, list(map(intervals.of_pass_rate, arms)))
    axes.set(xlabel="pass@1, with its 95% interval", xlim=(0, 1))
    yield "scores", figure
    for table in section.tables:
        if table.kind in ("differences", "effects"):
            yield table.kind, _differences(table)
        elif table.kind == "failures":
            yield table.kind, _failures(arms)
    names = sorted({name for arm in arms for name in arm.metrics})
    for name, slug in zip(names, slugs(names), strict=True):
        figure, axes = _rows(arms)
        found = [arm.metrics.get(name) for arm in arms]
        _draw_intervals(axes, [Interval(one.mean, one.ci95, "o", ACCENT, ACCENT) if one else None for one in found])
        axes.set_xlabel(textwrap.fill(f"{one_line(name)}: mean, with its 95% interval", 80))
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if max(axes.get_xlim()) >= 1e4 else "{x:.10g}")
        axes.locator_params("x", nbins=4)
        yield f"metric-{slug}", figure
    if arms[0].forked_from:
        return
    colours = _COLOURS if len(arms) <= len(_COLOURS) else None
    for name, symbol, meaning in (
        ("pass_at_k", "pass@", "at least one try passes"),
        ("pass_hat_k", "pass^", "all pass"),
    ):
        figure, axes = _numbered(arms, colours)
        if plots.draw_curves(axes, arms, name, symbol, colours):
            axes.set_ylabel(f"{symbol}k: {meaning}")
            yield name.replace("_", "-"), figure
    figure, axes = _numbered(arms, None)
    if plots.draw_cost(axes, arms):
        axes.set(ylabel="pass@1", xlabel=f"{axes.get_xlabel()}; filled arms are on the Pareto frontier")
        yield "cost", figure


def _figure(height_in: float) -> tuple[Figure, Axes]:
    figure = Figure((_WIDTH_IN, height_in), dpi=72, layout="constrained")
    return figure, figure.add_subplot()


def _name(line: ArmSummary | Comparison, width: int) -> str:
    """Wrapped, after commas where there are any."""
    name = one_line(line.arm if line.slice is None else f"{line.slice}: {line.arm}")
    name += " (baseline)" * (isinstance(line, ArmSummary) and line.baseline)
    return textwrap.fill(re.sub(r",(?=\S)", ", ", name), width, break_on_hyphens=False)


def _rows(lines: Sequence[ArmSummary | Comparison], more_in: float = 0) -> tuple[Figure, Axes]:
    """With a named row for each line, from the top."""
    names = [_name(line, _NAME_CHARS) for line in lines]
    row_in = _LINE_IN * max(name.count("\n") + 1 for name in names) + 0.08
    figure, axes = _figure(0.85 + more_in + row_in * len(lines))
    axes.set_yticks(range(len(lines)), names)
    axes.set_ylim(len(lines) - 0.5, -0.5)
    axes.grid(False, axis="y")
    return figure, axes


def _numbered(arms: Sequence[ArmSummary], colours: Sequence[str] | None) -> tuple[Figure, Axes]:
    """With a key to the arms' numbers underneath."""
    names = [f"{number}  {_name(arm, 72)}" for number, arm in enumerate(arms, 1)]
    columns = 2 if max(map(len, names)) <= _NAME_CHARS else 1
    figure, axes = _figure(2.9 + (_LINE_IN + 0.02) * sum(name.count("\n") + 1 for name in names) / columns)
    if len(arms) > 1:
        keys = [Line2D([], [], color=colours[at] if colours else "none") for at in range(len(arms))]
        figure.legend(keys, names, loc="outside lower left", ncols=columns, handlelength=1.5 * bool(colours))
    else:
        axes.set_title(_name(arms[0], 72).removesuffix(" (baseline)"), fontsize=8)
    figure.draw_without_rendering()  # labels are placed by the size that the axes then have
    return figure, axes


def _draw_intervals(axes: Axes, found: Sequence[Interval | None]) -> None:
    for row, interval in enumerate(found):
        if interval:
            intervals.draw(axes, interval, row, size=5)


def _differences(table: Table) -> Figure:
    comparisons = [line for line in table.lines if isinstance(line, Comparison)]
    figure, axes = _rows(comparisons, 0.3)
    axes.axvline(0, color=MUTED, lw=1)
    _draw_intervals(axes, list(map(intervals.of_difference, comparisons)))
    against = ", ".join(dict.fromkeys(one_line(found.baseline) for found in comparisons))
    axes.set_xlabel(textwrap.fill(f"difference in pass@1 from {against}, with its 95% interval", 80))
    marks = {name: mark for name, mark in intervals.VERDICTS.items() if any(c.verdict == name for c in comparisons)}
    keys = [Line2D([], [], ls="", marker=marker, color=edge, mfc=fill, ms=5) for marker, edge, fill in marks.values()]
    figure.legend(keys, [VERDICTS[name] for name in marks], loc="outside lower right", ncols=len(keys))
    return figure


def _failures(arms: Sequence[ArmSummary]) -> Figure:
    figure, axes = _rows(arms, 0.3)
    left = np.zeros(len(arms))
    for (signature, words), colour in zip(SIGNATURES.items(), _COLOURS, strict=False):
        shares = np.array([arm.failures.signatures.get(signature, 0) / max(arm.scored, 1) for arm in arms])
        if shares.any():
            axes.barh(range(len(arms)), shares, 0.6, left, color=colour, label=words)
            left += shares
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("failed trials, as a share of those scored")
    figure.legend(loc="outside lower right", ncols=len(SIGNATURES), handlelength=1, columnspacing=1.2)
    return figure

"""Interval plots cut into strips, so that each lies in its own row of a table."""

from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from rollmill.reducer.html.charts.svg import ACCENT, BAD, GOOD, MUTED, PAPER, RULE, canvas, drawing, inline
from rollmill.reducer.records import ArmSummary, Comparison

VERDICTS = {"better": ("^", GOOD, GOOD), "worse": ("v", BAD, BAD), "indistinguishable": ("o", MUTED, PAPER)}


class Strips(NamedTuple):
    scale: Markup
    rows: list[Markup]


class Interval(NamedTuple):
    value: float
    ends: tuple[float, float] | None
    marker: str
    colour: str
    fill: str


def of_pass_rate(arm: ArmSummary) -> Interval | None:
    return None if arm.pass_rate is None else Interval(arm.pass_rate, arm.ci95, "o", ACCENT, ACCENT)


def of_difference(found: Comparison) -> Interval:
    return Interval(found.delta, found.ci95, *VERDICTS[found.verdict])


def draw(axes: Axes, interval: Interval, height: float, size: float, gid: str | None = None) -> None:
    value, ends, marker, colour, fill = interval
    axes.plot(ends or (value, value), [height, height], color=colour, lw=size * 2 / 7, clip_on=False, gid=gid)
    axes.plot(value, height, marker, color=colour, mfc=fill, ms=size, mew=size * 1.5 / 7, clip_on=False, gid=gid)


def pass_rates(arms: Sequence[ArmSummary]) -> Strips:
    return _strips(list(map(of_pass_rate, arms)), [0, 0.25, 0.5, 0.75, 1], "g", 240)


def forest(comparisons: Sequence[Comparison]) -> Strips:
    ends = [0, *(end for found in comparisons for end in found.ci95)]
    ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(min(*ends, -0.01), max(*ends, 0.01))
    return _strips(list(map(of_difference, comparisons)), [round(tick, 6) for tick in ticks], "+g", 320)


def _strips(intervals: Sequence[Interval | None], ticks: Sequence[float], spec: str, width: int) -> Strips:
    """All are drawn on one line, and then parted."""
    with canvas(width, 20, (18, 0, 18, 0)) as axes:
        axes.set(xlim=(ticks[0], ticks[-1]), ylim=(-1, 1))
        axes.set_axis_off()
        for tick in ticks:
            colour = MUTED if tick == 0 and ticks[0] < 0 else RULE
            axes.plot([tick, tick], [-9, 9], color=colour, lw=1, clip_on=False, gid="guide:")
            label = format(tick, spec) if tick else "0"
            axes.text(tick, -0.4, label, ha="center", color=MUTED, gid="scale:")
        for row, interval in enumerate(intervals):
            if interval:
                draw(axes, interval, 0, 7, f"{row}:")
        root = drawing(axes)
    marks: dict[str, list[Element]] = {}
    for group in root.iterfind(".//g[@data-mark]"):
        marks.setdefault(group.attrib.pop("data-mark"), []).append(group)

    def strip(*keys: str) -> Markup:
        part = Element("svg", root.attrib)
        part.extend(group for key in keys for group in marks.get(key, []))
        return inline(part)

    return Strips(strip("scale"), [strip("guide", str(row)) for row in range(len(intervals))])

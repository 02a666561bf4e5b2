"""Whole charts. An arm is known by its number in the tables, never by a colour alone."""

from collections.abc import Sequence

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from rollmill.reducer.estimates import Array
from rollmill.reducer.formats.tables import money
from rollmill.reducer.html.charts.svg import ACCENT, INK, MUTED, PAPER, RULE, canvas, drawing, inline
from rollmill.reducer.records import ArmSummary

_SIZE = (384, 290)
_WIDE = (600, 240)
_MOST_LABELS = 18
_LABEL_GAP = 0.052
"""The height of a label, as a share of the axis."""


def cost_against_score(arms: Sequence[ArmSummary]) -> Markup | None:
    with canvas(*_SIZE, (42, 42, 14, 10)) as axes:
        tips = draw_cost(axes, arms)
        return inline(drawing(axes), "Pass rate against cost per trial, for each arm", tips) if tips else None


def draw_cost(axes: Axes, arms: Sequence[ArmSummary]) -> dict[str, str]:
    """Return what each numbered mark stands for, which is nothing if there is too little to draw."""
    points = [
        (number, arm, arm.cost_per_trial, arm.pass_rate)
        for number, arm in enumerate(arms, 1)
        if arm.cost_per_trial is not None and arm.pass_rate is not None
    ]
    if len(points) < 2:
        return {}
    costs = [cost for _, _, cost, _ in points]
    logarithmic = 0 < min(costs) * 8 < max(costs)
    if logarithmic:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if max(costs) < 300 * min(costs) else (1,)))
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda usd, _: f"${np.format_float_positional(usd, 9, trim='-')}"))
    axes.set_xlabel("cost per trial" + " (log scale)" * logarithmic)
    if arms[0].slice is None:
        frontier = np.array(sorted((cost, rate) for _, arm, cost, rate in points if arm.pareto))
        axes.plot(*frontier.T, color=ACCENT, lw=1.2, ls="--", drawstyle="steps-post")
    spots = np.array([(cost, rate) for _, _, cost, rate in points])
    axes.update_datalim(spots)
    axes.margins(0.09)
    _fit_rates(axes, spots[:, 1].tolist())
    axes.get_xlim()  # Settles the scale, which placing the labels needs.
    pixels = axes.transData.transform(spots)
    places = axes.transData.inverted().transform(_beside(pixels))
    for (number, arm, cost, rate), (x, y) in zip(points, places, strict=True):
        edge, fill, ink = (ACCENT, ACCENT, ACCENT) if arm.pareto else (MUTED, PAPER, INK)
        gid = f"{number}:"
        axes.plot(
            cost,
            rate,
            "o",
            ms=7,
            mew=1.3,
            color=edge,
            mfc=fill,
            clip_on=False,
            gid=gid,
            zorder=3 + bool(arm.pareto),
        )
        if len(points) <= 2 * _MOST_LABELS or arm.pareto:
            axes.text(x, y, str(number), color=ink, ha="center", va="center_baseline", gid=gid, zorder=5)
    return {str(n): f"{arm.arm}: {rate:.3f} at {money(cost)} a trial" for n, arm, cost, rate in points}


def curves(arms: Sequence[ArmSummary], name: str, symbol: str) -> Markup | None:
    """`name` is pass_at_k or pass_hat_k."""
    with canvas(*_SIZE, (42, 42, 40, 10)) as axes:
        tips = draw_curves(axes, arms, name, symbol)
        return inline(drawing(axes), f"{symbol}k against k, for each arm", tips) if tips else None


def draw_curves(
    axes: Axes, arms: Sequence[ArmSummary], name: str, symbol: str, colours: Sequence[str] | None = None
) -> dict[str, str]:
    """Return the same as `draw_cost`."""
    lines = [
        (number, arm, np.array(known))
        for number, arm in enumerate(arms, 1)
        if (known := [(k, value) for k, value in getattr(arm, name).items() if value is not None])
    ]
    if not any(len(points) > 1 for *_, points in lines):
        return {}
    last = max(points[-1, 0] for *_, points in lines)
    axes.set(xlim=(1, last), xlabel="k, the number of tries")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    low, high = _fit_rates(axes, [value for *_, points in lines for value in points[:, 1]])
    # Of curves that end together, the one that ran higher gets the higher label.
    ends = np.array([points[-1, 1] + 1e-6 * points[:, 1].mean() for *_, points in lines])
    heights, lengths = (ends - low) / (high - low), np.array([points[-1, 0] for *_, points in lines])
    for length in set(lengths):
        heights[lengths == length] = _apart(heights[lengths == length])
    for (number, arm, points), height in zip(lines, heights, strict=True):
        colour, width = (ACCENT, 2.4) if arm.baseline else (MUTED, 1.2)
        colour = colours[number - 1] if colours else colour
        gid, height = f"{number}:", low + height * (high - low)
        axes.plot(*points.T, color=colour, lw=width, clip_on=False, gid=gid, zorder=3 + arm.baseline)
        if points[-1, 0] < last:  # it has no more repeats, and may have just the one
            axes.plot(*points[-1], "o", color=colour, ms=4, clip_on=False, gid=gid, zorder=5)
        if len(arms) > 1 and (len(lines) <= _MOST_LABELS or arm.baseline):
            height = height if len(lines) <= _MOST_LABELS else points[-1, 1]
            beyond = points[-1, 0] + (last - 1) * (0.05 if points[-1, 0] == last else 0.012)
            axes.plot([points[-1, 0], beyond], [points[-1, 1], height], color=RULE, lw=1, clip_on=False, gid=gid)
            label = f"\N{NO-BREAK SPACE}{number}"
            axes.text(beyond, height, label, color=ACCENT if arm.baseline else INK, va="center_baseline", gid=gid)
    return {str(n): f"{arm.arm}: {symbol}{points[-1, 0]:.0f} is {points[-1, 1]:.3f}" for n, arm, points in lines}


def reward_by_version(versions: Sequence[int], rewards: Sequence[float]) -> Markup:
    with canvas(*_WIDE, (42, 42, 14, 10)) as axes:
        axes.plot(versions, rewards, "o-" if len(versions) <= 60 else "-", color=ACCENT, lw=1.6, ms=4, clip_on=False)
        axes.set_xlabel("policy version")
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        _fit_rates(axes, rewards)
        return inline(drawing(axes), "Mean reward against policy version")


def throughput(ends: Array) -> Markup:
    """`ends` are seconds since the first trial started."""
    counts, edges = np.histogram(ends, int(np.clip(len(ends) // 8, 1, 60)), (0, max(ends.max(), 1e-3)))
    unit, seconds = next(pair for pair in (("hours", 3600), ("minutes", 60), ("seconds", 0)) if edges[-1] > 3 * pair[1])
    with canvas(*_WIDE, (56, 42, 14, 10)) as axes:
        rates, times = counts / edges[1] * 60, edges / (seconds or 1)
        axes.stairs(rates, times, color=ACCENT, fill=True, alpha=0.15)
        axes.stairs(rates, times, baseline=None, color=ACCENT, lw=1.6)
        axes.set(xlabel=f"{unit} since the first trial started", xlim=(0, times[-1]))
        axes.yaxis.set_major_locator(MaxNLocator(4))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda rate, _: f"{rate:,.6g}"))
        return inline(drawing(axes), "Trials scored a minute, over time")


def _fit_rates(axes: Axes, rates: Sequence[float]) -> tuple[float, float]:
    low, high = max(0, np.floor(min(rates) * 20 - 0.3) / 20), min(1, np.ceil(max(rates) * 20 + 0.3) / 20)
    axes.set_ylim(low, high)
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    return low, high


def _apart(heights: Array) -> Array:
    """Heights from 0 to 1, moved so that their labels do not overlap."""
    order = np.argsort(heights, kind="stable")
    stack = np.arange(len(heights)) * _LABEL_GAP
    rising = np.maximum.accumulate(heights[order] - stack)
    falling = np.minimum.accumulate((heights[order] - stack)[::-1])[::-1]
    moved = np.empty_like(heights)
    moved[order] = np.clip((rising + falling) / 2, 0, 1 - stack[-1]) + stack
    return moved


def _beside(points: Array) -> Array:
    """A place for each point's label, in pixels: the first around it that is clear, or else the clearest."""
    around = np.array([(-13, 0), (0, 12), (13, 0), (0, -12), (-11, 9), (11, 9), (11, -9), (-11, -9)])
    taken = points
    for point in points:
        room = np.linalg.norm((point + around)[:, None] - taken, axis=2).min(1)
        taken = np.vstack([taken, point + around[np.minimum(room, 11.9).argmax()]])
    return taken[len(points) :]

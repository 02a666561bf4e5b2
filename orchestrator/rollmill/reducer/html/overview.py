"""One suite's tables and charts, for the viewer and for the HTML report."""

from typing import TYPE_CHECKING, NamedTuple

from markupsafe import Markup

from rollmill.reducer.formats.tables import Section
from rollmill.reducer.html.charts import intervals, plots
from rollmill.reducer.layout import grouped
from rollmill.reducer.records import ArmSummary, Causes, Comparison

if TYPE_CHECKING:
    from rollmill.reducer.report import Report


class Overview(NamedTuple):
    suite: str
    section: Section
    arms: list[ArmSummary]
    numbers: dict[tuple[str, str | None], int]
    """By arm and slice."""
    strips: dict[str, intervals.Strips]
    """By the kind of table."""
    charts: dict[str, Markup | None]
    causes: Causes
    best: set[tuple[str, str | None]]
    """By arm and slice: those with the highest pass rate, unless all are level."""
    names: dict[str, str]
    """Where links need another name for an arm."""


def overview_of(report: "Report", suite: str, arms: list[ArmSummary] | None = None) -> Overview:
    """Arms are numbered in the order of `arms`, if that is given."""
    section = report.section(next(remarks for remarks in report.suites if remarks.suite == suite))
    own = [arm for arm in report.arms if arm.suite == suite]
    strips = {"scores": intervals.pass_rates(own)} if any(arm.scored for arm in own) else {}
    for table in section.tables:
        if table.kind in ("differences", "effects"):
            strips[table.kind] = intervals.forest([line for line in table.lines if isinstance(line, Comparison)])
    arms = arms or own
    charts = {
        "cost": plots.cost_against_score(arms),
        "pass_at_k": plots.curves(arms, "pass_at_k", "pass@"),
        "pass_hat_k": plots.curves(arms, "pass_hat_k", "pass^"),
    }
    numbers = {(arm.arm, arm.slice): number for number, arm in enumerate(arms, 1)}
    return Overview(suite, section, arms, numbers, strips, charts, report.causes(suite), _best(arms), {})


def _best(arms: list[ArmSummary]) -> set[tuple[str, str | None]]:
    best = set()
    for rivals in grouped((arm for arm in arms if arm.scored and not arm.forked_from), lambda arm: arm.slice).values():
        rates = {(arm.arm, arm.slice): round(arm.pass_rate or 0, 12) for arm in rivals}
        low, high = min(rates.values()), max(rates.values())
        best |= {key for key, rate in rates.items() if low < rate == high}
    return best

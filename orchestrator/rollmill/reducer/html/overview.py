"""One suite's tables and charts, for the viewer and for the HTML report."""

from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from markupsafe import Markup

from rollmill.reducer.formats.tables import Section, sections
from rollmill.reducer.html.charts import intervals, plots
from rollmill.reducer.records import ArmSummary, Comparison

if TYPE_CHECKING:
    from rollmill.reducer.report import Report

_MOST_CAUSES = 8


class Overview(NamedTuple):
    suite: str
    section: Section
    arms: list[ArmSummary]
    numbers: dict[tuple[str, str | None], int]
    """By arm and slice."""
    strips: dict[str, intervals.Strips]
    """By the kind of table."""
    charts: dict[str, Markup | None]
    causes: dict[str, list[tuple[str, int]]]


def overviews(report: "Report", only: str | None = None) -> list[Overview]:
    return [
        _overview(remarks.suite, section, [arm for arm in report.arms if arm.suite == remarks.suite])
        for remarks, section in zip(report.suites, sections(report), strict=True)
        if only in (None, remarks.suite)
    ]


def _overview(suite: str, section: Section, arms: list[ArmSummary]) -> Overview:
    strips = {"scores": intervals.pass_rates(arms)} if any(arm.scored for arm in arms) else {}
    for table in section.tables:
        if table.kind in ("differences", "effects"):
            strips[table.kind] = intervals.forest([line for line in table.lines if isinstance(line, Comparison)])
    charts = {
        "cost": plots.cost_against_score(arms),
        "pass_at_k": plots.curves(arms, "pass_at_k", "pass@"),
        "pass_hat_k": plots.curves(arms, "pass_hat_k", "pass^"),
    }
    causes = {
        part: sum((Counter(getattr(arm.failures, part)) for arm in arms), Counter[str]()).most_common(_MOST_CAUSES)
        for part in ("differences", "fields", "tools")
    }
    numbers = {(arm.arm, arm.slice): number for number, arm in enumerate(arms, 1)}
    return Overview(suite, section, arms, numbers, strips, charts, causes)

"""One line's scores, effort, cost and failures."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from rollmill.reducer.estimates import curves, rate_interval, spread, variances_of, widened
from rollmill.reducer.metrics import metric_means
from rollmill.reducer.records import ArmSummary, Failures
from rollmill.reducer.tally import Tally, families, restart_bounds

MOST_COMMON = 10


def summarise(tally: Tally) -> ArmSummary:
    """The report sets `baseline` and `pareto`, which depend on the other lines."""
    scores, scored = tally.scores, len(tally.trials)
    passes, most_results = int(tally.trials["passed"].sum()), int(scores.scored.max(initial=0))
    repeats = most_results if tally.open_ended else max(tally.cell.repeats, most_results)
    rates = spread(scores.rates, families(scores.task_id, scores.group)) if len(scores.task_id) else None
    rates = rates and widened(rates, variances_of(scores.rates), tally.stop)
    if rates and tally.forked_from:  # the question is about this one trial, of which each fork is a sample
        rates = rates._replace(balanced_samples=scored)
    all_pass = int((scores.passes == (scores.scored if tally.open_ended else repeats)).sum())
    durations = tally.trials["duration_s"][np.isfinite(tally.trials["duration_s"])]
    median, p95 = np.quantile(durations, [0.5, 0.95]).round(6).tolist() if len(durations) else (None, None)
    cost = tally.total("cost_usd")
    pass_rate, restarted = rates.mean if rates else None, int(tally.trials["restarted"].sum())
    return ArmSummary(
        suite=tally.suite,
        arm=tally.arm,
        factors=tally.cell.factors,
        slice=tally.slice,
        run=tally.run,
        baseline=False,
        simulated=tally.cell.simulated,
        provisional=tally.provisional,
        reused_from=tally.reused_from,
        forked_from=tally.forked_from,
        tasks=len(scores.task_id),
        samples=rates.samples if rates else 0,
        repeats=repeats,
        stopped_after=tally.cell.stopped_after,
        saved=tally.saved,
        planned=tally.planned,
        scored=scored,
        errors=len(tally.errors),
        restarted=restarted,
        passes=passes,
        pass_rate=pass_rate,
        ci95=rate_interval(rates, int(scores.scored.sum())) if rates else None,
        pass_rate_floor=_floor(tally),
        pass_rate_if_restarts_failed=restart_bounds(tally.trials)[0] if restarted else pass_rate,
        mean_reward=scores.mean_reward,
        metrics=metric_means(scores, tally.scales, bool(tally.forked_from), tally.stop),
        **curves(scores.scored, scores.passes, repeats)._asdict(),
        all_pass_tasks=None if tally.stop else all_pass,
        faulted=tally.known["recovered"],
        recovery_rate=tally.mean("recovered"),
        mean_steps=tally.mean("steps"),
        mean_tool_calls=tally.mean("tool_calls"),
        mean_input_tokens=tally.mean("input_tokens"),
        mean_output_tokens=tally.mean("output_tokens"),
        mean_duration_s=tally.mean("duration_s"),
        median_duration_s=median,
        p95_duration_s=p95,
        priced=tally.known["cost_usd"],
        cost_usd=cost,
        cost_per_trial=tally.mean("cost_usd"),
        cost_per_success=_ratio(cost, passes),
        cost_per_reliable_task=_ratio(cost, all_pass),
        user_cost_usd=tally.sums["user_cost_usd"] if tally.known["user_cost_usd"] else None,
        judge_cost_usd=tally.sums["judge_cost_usd"] if tally.known["judge_cost_usd"] else None,
        models=ranked(tally.labels["model"]),
        stop_reasons=ranked(tally.labels["stop_reason"]),
        error_kinds=ranked(tally.labels["error_kind"]),
        tool_exceptions=_tool_exceptions(tally),
        failures=Failures(
            count=scored - passes,
            signatures=ranked(tally.labels["failure"]),
            differences=ranked(tally.labels["difference_kinds"]),
            silent=round(tally.sums["silent"]),
            fields=ranked(tally.labels["difference_fields"], MOST_COMMON),
            tools=ranked(tally.labels["error_tools"], MOST_COMMON),
        ),
    )


def mark_frontier(arms: Sequence[ArmSummary]) -> None:
    """Set `pareto` on arms that are rivals: true unless another is as cheap and as good, and beats it in one."""
    points = [
        (round(arm.cost_per_trial, 12), -round(arm.pass_rate, 12), arm)
        for arm in arms
        if arm.cost_per_trial is not None and arm.pass_rate is not None
    ]
    best = (0.0, 1.0)
    for cost, loss, arm in sorted(points, key=lambda point: point[:2]):
        best = (cost, loss) if loss < best[1] else best
        arm.pareto = (cost, loss) == best


def _floor(tally: Tally) -> float | None:
    passed = tally.trials["passed"] & ~tally.trials["restarted"]
    if not tally.open_ended:
        return _ratio(int(passed.sum()), tally.planned)
    _, task = np.unique(np.concatenate([tally.trials["task_id"], tally.errors["task_id"]]), return_inverse=True)
    passed = np.concatenate([passed, tally.errors["passed"]])
    return float(np.mean(np.bincount(task, passed) / np.bincount(task))) if len(task) else None


def _tool_exceptions(tally: Tally) -> dict[str, dict[str, int]] | None:
    by_tool: dict[str, dict[str, int]] = {}
    for label, count in ranked(tally.labels["tool_exceptions"]).items():
        tool, _, kind = label.rpartition(": ")
        by_tool.setdefault(tool, {})[kind] = count
    return by_tool if tally.known["tool_exceptions"] else None


def _ratio(total: float | None, count: int) -> float | None:
    return total / count if total is not None and count else None


def ranked(counts: Counter[str], limit: int | None = None) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:limit])

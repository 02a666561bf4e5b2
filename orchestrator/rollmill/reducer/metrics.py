"""Means, intervals and paired differences of the metrics that graders name. Tasks are the sample, as for pass rates."""

from collections.abc import Mapping, Sequence
from math import copysign, sqrt

import numpy as np

from rollmill.reducer.distributions import t_quantile, t_tails
from rollmill.reducer.estimates import (
    ALPHA,
    Array,
    EarlyStop,
    Spread,
    holm,
    missed_share,
    paired_test,
    rate_interval,
    sign_test,
    spread,
    widened,
)
from rollmill.reducer.records import Comparison, Metric, MetricDifference
from rollmill.reducer.tally import Scale, TaskScores, families

_ROUNDING = 1e-13


def scales_of(lines: Sequence[TaskScores]) -> dict[str, Scale]:
    """One line cannot tell what kind a metric is: a count may happen to be 1 throughout."""
    scales = {}
    for name in {name for line in lines for name in line.metrics}:
        parts = [line.metrics[name].values for line in lines if name in line.metrics]
        low, high = float(min(map(np.min, parts))), float(max(map(np.max, parts)))
        if all(((part == 0) | (part == 1)).all() for part in parts):
            scales[name] = Scale(0, 1, True)
        else:
            scales[name] = Scale(low, high, False) if low < high else Scale(min(low, 0), max(high, 0), False)
    return scales


def metric_means(
    scores: TaskScores, scales: Mapping[str, Scale], of_one_trial: bool, stop: EarlyStop | None = None
) -> dict[str, Metric]:
    """`of_one_trial`: these are forks, which have no tasks to sample."""
    found = {}
    for name, metric in scores.metrics.items():
        known = ~np.isnan(metric.means)
        values = metric.values if of_one_trial else metric.means[known]
        mean = spread(values, None if of_one_trial else families(scores.task_id[known], scores.group[known]))
        mean = widened(mean, metric.variances[known], stop)
        scale = scales[name]
        ci95 = rate_interval(mean, len(metric.values)) if scale.is_rate else _interval(mean, values, scale)
        found[name] = Metric(mean.mean, ci95, int(known.sum()), len(metric.values))
    return found


def metric_differences(
    pairs: Sequence[tuple[TaskScores, TaskScores]],
    task_id: Array,
    group: Array,
    scales: Mapping[str, Scale],
    stop: EarlyStop | None,
) -> dict[str, MetricDifference]:
    """On those of these tasks for which both sides of some pair have the metric."""
    found = {}
    for name in dict.fromkeys(name for ours, theirs in pairs for name in ours.metrics if name in theirs.metrics):
        having = [pair for pair in pairs if all(name in side.metrics for side in pair)]
        moments = np.array([[_on_tasks(side, name, task_id) for side in pair] for pair in having])
        means, variances = moments[:, :, 0], moments[:, :, 1]
        both = ~np.isnan(means).any(axis=1, keepdims=True)
        if not (known := both.any(axis=(0, 1))).any():
            continue
        count = both.sum(axis=0)[:, known]
        (arm, baseline), within = (np.where(both, one, 0).sum(axis=0)[:, known] / count for one in (means, variances))
        samples = families(task_id[known], group[known])
        if scales[name].is_rate:
            test = paired_test(arm, baseline, samples, stop)
            found[name] = MetricDifference(test.delta, test.ci95, len(arm), test.p_value)
        else:
            difference = widened(spread(arm - baseline, samples), within.sum(axis=0), stop)
            found[name] = _t_test(difference, len(arm), scales[name], _ROUNDING * float(np.abs(arm).mean()))
    return found


def correct_metrics(family: Sequence[Comparison]) -> None:
    differences = [one for comparison in family for one in comparison.metrics.values()]
    for one, adjusted in zip(differences, holm([one.p_value for one in differences]), strict=True):
        one.p_adjusted = adjusted


def _on_tasks(scores: TaskScores, name: str, task_id: Array) -> Array:
    """Their means, and their variances."""
    metric = scores.metrics[name]
    at = np.searchsorted(scores.task_id, task_id).clip(max=len(scores.task_id) - 1)
    return np.where(scores.task_id[at] == task_id, [metric.means[at], metric.variances[at]], np.nan)


def _interval(found: Spread, values: Array, scale: Scale) -> tuple[float, float] | None:
    """Student's, with Johnson's correction on the side of the long tail, which counts and durations have."""
    if found.samples < 2:
        return None
    if sqrt(found.variance) <= _ROUNDING * abs(found.mean):
        missed = missed_share(found.samples)  # such tasks may lie anywhere on the scale
        below, above = max(found.mean - scale.low, 0), max(scale.high - found.mean, 0)
        return found.mean - missed * below, found.mean + missed * above
    critical, deviation = t_quantile(1 - ALPHA / 2, found.freedom), float(values.std())
    skew = float(np.mean(((values - found.mean) / deviation) ** 3)) if deviation else 0.0
    shift, error = skew * (2 * critical**2 + 1) / (6 * sqrt(found.balanced_samples)), sqrt(found.variance)
    return found.mean + (min(shift, 0) - critical) * error, found.mean + (max(shift, 0) + critical) * error


def _t_test(found: Spread, tasks: int, scale: Scale, rounding: float) -> MetricDifference:
    delta, error = found.mean if abs(found.mean) > rounding else 0.0, sqrt(found.variance)
    if found.samples < 2:
        return MetricDifference(delta, None, tasks, 1.0)
    if error <= max(rounding, _ROUNDING * abs(delta)):  # every sample differs by the same amount
        width = scale.high - scale.low
        p_value, *ends = sign_test(min(abs(delta) / width, 1), found.samples)
        low, high = sorted(copysign(width, delta) * end for end in ends)
        return MetricDifference(delta, (low, high), tasks, p_value)
    reach = t_quantile(1 - ALPHA / 2, found.freedom) * error
    return MetricDifference(delta, (delta - reach, delta + reach), tasks, t_tails(delta / error, found.freedom))

"""Means, intervals and paired differences of the metrics that graders name. Tasks are the sample, as for pass rates."""

from collections.abc import Sequence
from math import sqrt

import numpy as np

from rollmill.reducer.distributions import t_quantile, t_tails
from rollmill.reducer.estimates import (
    ALPHA,
    Array,
    EarlyStop,
    Spread,
    holm,
    paired_test,
    rate_interval,
    spread,
    widened,
)
from rollmill.reducer.records import Comparison, Metric, MetricDifference
from rollmill.reducer.tally import TaskScores, families


def metric_means(scores: TaskScores, of_one_trial: bool, stop: EarlyStop | None = None) -> dict[str, Metric]:
    """`of_one_trial`: these are forks, which have no tasks to sample."""
    found = {}
    for name, metric in scores.metrics.items():
        known = ~np.isnan(metric.means)
        values = metric.values if of_one_trial else metric.means[known]
        mean = spread(values, None if of_one_trial else families(scores.task_id[known], scores.group[known]))
        mean = widened(mean, metric.variances[known], stop)
        ci95 = rate_interval(mean, len(metric.values)) if metric.is_rate else _skewed_interval(mean, values)
        found[name] = Metric(mean.mean, ci95, int(known.sum()), len(metric.values))
    return found


def metric_differences(
    pairs: Sequence[tuple[TaskScores, TaskScores]], task_id: Array, group: Array, stop: EarlyStop | None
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
        if all(side.metrics[name].is_rate for pair in having for side in pair):
            test = paired_test(arm, baseline, samples, stop)
            found[name] = MetricDifference(test.delta, test.ci95, len(arm), test.p_value)
        else:
            found[name] = _t_test(widened(spread(arm - baseline, samples), within.sum(axis=0), stop), len(arm))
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


def _skewed_interval(found: Spread, values: Array) -> tuple[float, float] | None:
    """Student's, with Johnson's correction on the side of the long tail, which counts and durations have."""
    if found.samples < 2:
        return None
    critical, deviation = t_quantile(1 - ALPHA / 2, found.freedom), float(values.std())
    skew = float(np.mean(((values - found.mean) / deviation) ** 3)) if deviation else 0.0
    shift, error = skew * (2 * critical**2 + 1) / (6 * sqrt(found.balanced_samples)), sqrt(found.variance)
    return found.mean + (min(shift, 0) - critical) * error, found.mean + (max(shift, 0) + critical) * error


def _t_test(found: Spread, tasks: int) -> MetricDifference:
    delta, error = found.mean, sqrt(found.variance)
    if found.samples < 2:
        return MetricDifference(delta, None, tasks, 1.0)
    if error <= 1e-12 * abs(delta):  # every sample differs by the same amount, so this is the sign test
        p_value = 0.5 ** (found.samples - 1) if delta else 1.0
        return MetricDifference(delta, (delta, delta) if p_value < ALPHA or not delta else None, tasks, p_value)
    reach = t_quantile(1 - ALPHA / 2, found.freedom) * error
    return MetricDifference(delta, (delta - reach, delta + reach), tasks, t_tails(delta / error, found.freedom))

"""Estimators, intervals and tests on per-task values. Nothing here knows about runs."""

from bisect import bisect_left
from collections.abc import Sequence
from math import copysign, inf, sqrt
from typing import Any, NamedTuple

import numpy as np

from rollmill.reducer.distributions import beta_quantile, t_quantile, t_tails

Array = np.ndarray[Any, np.dtype[Any]]

ALPHA = 0.05
POWER = 0.8
_Z = 1.959963984540054
_STEPS = 10**6
_WIDENING = 0.5
"""Calibrated with the rule in `stopping`."""


class EarlyStop(NamedTuple):
    repeats: int
    ceiling: int


class Spread(NamedTuple):
    """A mean over tasks and its scatter over independent samples: a task, or a family of tasks."""

    mean: float
    samples: int
    balanced_samples: float
    """As many equal-sized samples would carry the same information."""
    variance: float
    """Of the mean."""

    def variance_with_strays(self, squared_distance: float) -> float:
        """The variance if the sample had also held strays, this far from the mean in all."""
        return self.variance + squared_distance / (self.balanced_samples * (self.samples - 1))

    @property
    def freedom(self) -> int:
        return max(1, round(self.balanced_samples) - 1)


def spread(values: Array, families: Array | None) -> Spread:
    mean, tasks = float(values.mean()), len(values)
    residuals, balanced = values - mean, float(tasks)
    if families is not None:
        _, family, sizes = np.unique(families, return_inverse=True, return_counts=True)
        # A large family pulls the mean towards itself, which hides part of its residual.
        residuals = np.bincount(family, residuals) / np.sqrt(np.maximum(1 - sizes / tasks, 1e-12))
        balanced = tasks**2 / float(np.square(sizes).sum())
    elif tasks > 1:
        residuals /= sqrt(1 - 1 / tasks)
    return Spread(mean, len(residuals), balanced, float(np.square(residuals).sum()) / tasks**2)


def variances_of(*rates: Array) -> Array:
    """For each task, the variance among its passes and failures, added up over the sides."""
    return np.asarray(sum(side * (1 - side) for side in rates))


def widened(found: Spread, variances: Array, stop: EarlyStop | None) -> Spread:
    """A stop chosen by the results favours lucky ones, so part of the noise that it left within tasks counts twice."""
    if stop is None:
        return found
    scatter = float(variances.mean()) / len(variances)
    noise = min(scatter / (stop.repeats - 1) if stop.repeats > 1 else inf, found.variance)
    return found._replace(variance=found.variance + _WIDENING * (1 - stop.repeats / stop.ceiling) * noise)


def rate_interval(rates: Spread, trials: int) -> tuple[float, float]:
    """Clopper and Pearson's interval at the effective sample size, after Korn and Graubard."""
    p, size = rates.mean, rates.balanced_samples
    if rates.samples > 1:
        # A small sample can miss a whole kind of task, such as the tenth that always pass.
        strays = max(_extremity(p), min(1, 20 / size) ** 2)
        variance = rates.variance_with_strays(strays * max(p, 1 - p) ** 2)
        effective = min(p * (1 - p) / variance, trials) if variance else trials
        size = max(size, effective * (_Z / t_quantile(1 - ALPHA / 2, rates.freedom)) ** 2)
    passes, failures = p * size, (1 - p) * size
    return (
        beta_quantile(ALPHA / 2, passes, failures + 1) if p > 0 else 0.0,
        1 - beta_quantile(ALPHA / 2, failures, passes + 1) if p < 1 else 1.0,
    )


def _extremity(rate: float) -> float:
    """1 at a rate of 0 or 1, where a few unsampled tasks could outweigh all the others, and near 0 at mid-range."""
    return (1 - 2 * rate) ** 4


class PairedTest(NamedTuple):
    delta: float
    samples: int
    ci95: tuple[float, float]
    p_value: float
    detectable: float | None


def paired_test(arm: Array, baseline: Array, families: Array | None, stop: EarlyStop | None = None) -> PairedTest:
    """One test of per-task differences: the p-value is its answer for zero, and the interval is what it accepts."""
    differences = arm - baseline
    found = widened(spread(differences, families), variances_of(arm, baseline), stop)
    delta = round(found.mean, 15) + 0.0
    if found.samples < 2:
        return PairedTest(delta, found.samples, (-1.0, 1.0), 1.0, None)
    critical = t_quantile(1 - ALPHA / 2, found.freedom)
    if found.variance > 1e-24:
        sparseness = _sparseness(differences)
        strays = 2 * max(sparseness, *(_extremity(float(side.mean())) ** 2 for side in (arm, baseline)))
        p_value, near, far = _score_test(abs(delta), found, strays)
    else:
        sparseness = 1.0
        p_value, near, far = sign_test(abs(delta), found.samples)
    detectable = (critical + t_quantile(POWER, found.freedom)) * sqrt(found.variance_with_strays(2 * sparseness))
    return PairedTest(delta, found.samples, (near, far) if delta >= 0 else (-far, -near), p_value, min(detectable, 1.0))


def _sparseness(differences: Array) -> float:
    """1 if all are ties, and near 0 unless most are."""
    return float(np.mean(np.abs(differences) < 1e-12)) ** 8


def detectable_drop(
    arm: Array, baseline: Array, families: Array | None, stop: EarlyStop | None, repeats: float, comparisons: int
) -> float | None:
    """The drop that is found with `POWER` among that many comparisons, if it turns passes into failures at random.

    Such a drop adds scatter of its own. Between two runs that agree on nearly every task, that is all the scatter.
    """
    found = widened(spread(arm - baseline, families), variances_of(arm, baseline), stop)
    rate = float(baseline.mean())
    if found.samples < 2 or not rate:
        return None
    critical, spare = t_quantile(1 - ALPHA / 2 / comparisons, found.freedom), t_quantile(POWER, found.freedom)
    sparseness = _sparseness(arm - baseline) if found.variance > 1e-24 else 1.0
    # Runs that tie share their luck, as on a seeded server. They have no noise to lose, and whole tasks may flip.
    passes_again = sparseness + (1 - sparseness) * float(np.mean(arm * baseline)) / rate
    by_chance = max(1 / repeats, sparseness)

    def is_found(drop: float) -> bool:
        within = drop * (2 * passes_again - 1) * by_chance / len(arm)
        between = drop**2 * (passes_again / rate * (1 - by_chance) - 1) / found.balanced_samples
        added = max(within + between, 1e-24)
        # Scatter that grows with the observed drop partly steadies the test's statistic.
        steadiness = 1 - added / (found.variance + added) / 3
        return drop >= (critical + spare * steadiness) * sqrt(found.variance + added)

    return bisect_left(range(_STEPS), True, 1, key=lambda step: is_found(step / _STEPS)) / _STEPS


def _score_test(size: float, found: Spread, strays: float) -> tuple[float, float, float]:
    """The p-value of zero, and the first true difference on either side of `size` that the test rejects.

    It is a t-test whose variance depends on the difference d under test, as in Wilson's interval. Tasks that flip
    outright scatter by |d|(1 - |d|). That is added with the weight `strays`, less what the estimate's own flips
    account for if they go the same way. At zero nothing is added, so there it is the paired t-test.
    """
    critical = t_quantile(1 - ALPHA / 2, found.freedom)
    weight = critical**2 * strays / found.balanced_samples

    def end(direction: int) -> float:
        plain = size + direction * critical * sqrt(found.variance)
        scatter = size * (1 - size) if plain > 0 else 0.0
        if abs(plain) * (1 - abs(plain)) <= scatter:
            return plain
        # Solve (d - size)^2 = critical^2 * variance + weight * (|d| - d^2 - scatter).
        middle = (size + copysign(weight, plain) / 2) / (1 + weight)
        constant = (size**2 - critical**2 * found.variance + weight * scatter) / (1 + weight)
        return middle + direction * sqrt(max(middle**2 - constant, 0.0))

    return t_tails(size / sqrt(found.variance), found.freedom), max(end(-1), -1.0), min(end(1), 1.0)


def sign_test(size: float, samples: int) -> tuple[float, float, float]:
    """The same where every sample differs by `size`: how large a share of other tasks can all of them have missed?

    Zero needs half of the tasks to differ the other way.
    """
    missed = missed_share(samples)
    if not size:
        return 1.0, -missed, missed
    return 0.5 ** (samples - 1), (1 - 2 * missed) * (size if missed < 0.5 else 1), size + missed * (1 - size)


def missed_share(samples: int) -> float:
    """The largest share of tasks of which that many samples may plausibly hold none."""
    return float(1 - (ALPHA / 2) ** (1 / samples))


def holm(p_values: Sequence[float]) -> list[float]:
    adjusted, floor = [1.0] * len(p_values), 0.0
    for rank, position in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        floor = adjusted[position] = min(1.0, max(floor, (len(p_values) - rank) * p_values[position]))
    return adjusted


class Curves(NamedTuple):
    pass_at_k: dict[int, float | None]
    pass_hat_k: dict[int, float | None]
    thinkingbox_pass_hat_k: dict[int, float | None]
    tasks_at_k: dict[int, int]


def curves(scored: Array, passes: Array, repeats: int) -> Curves:
    """Each is a mean over the tasks that have at least k results, and None where no task has."""
    width = int(scored.max(initial=0)) + 1
    outcomes, tasks = np.unique(scored.astype(np.int64) * width + passes, return_counts=True)
    n, c = np.divmod(outcomes, width)
    log_factorial = np.concatenate([[0.0], np.cumsum(np.log(np.arange(1, width)))])

    def all_drawn_from(some: Array, total: Array, k: int) -> Array:
        """C(some, k) / C(total, k)."""
        logs = log_factorial[some] - log_factorial[np.maximum(some - k, 0)]
        return np.where(some >= k, np.exp(logs - (log_factorial[total] - log_factorial[total - k])), 0.0)

    result = Curves({}, {}, {}, {})
    for k in _sizes(repeats):
        enough = n >= k
        n, c, tasks = n[enough], c[enough], tasks[enough]
        count = result.tasks_at_k[k] = int(tasks.sum())
        for curve, values in (
            (result.pass_at_k, 1 - all_drawn_from(n - c, n, k)),
            (result.pass_hat_k, all_drawn_from(c, n, k)),
            (result.thinkingbox_pass_hat_k, (c / n) ** k),
        ):
            curve[k] = round(float((values * tasks).sum()) / count, 12) if count else None
    return result


def _sizes(repeats: int) -> list[int]:
    rounder = (50, 64, 100, 128, 200, 256, 500, 512, 1000, 1024)
    return sorted({*range(1, min(repeats, 32) + 1), *(k for k in rounder if k < repeats), max(repeats, 1)})

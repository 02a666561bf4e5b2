"""Seeded sweeps whose true rates are known, and how the report's intervals and tests fare on them."""

import numpy as np
from scipy import stats

from rollmill.reducer.estimates import paired_test, rate_interval, spread

SHAPES = ("alike", "varied", "split", "rare")


def task_rates(random, shape, mean, size):
    """Each task's own chance of passing. `rare` puts most of the rarer outcome in a few certain tasks."""
    if shape == "alike":
        return np.full(size, mean)
    if shape == "rare":
        edge = min(mean, 1 - mean)
        certain = min(0.8 * edge, 0.1)
        rates = np.where(random.random(size) < certain, 1, (edge - certain) / (1 - certain))
        return rates if mean <= 0.5 else 1 - rates
    weight = {"varied": 3, "split": 0.4}[shape]
    return random.beta(mean * weight, (1 - mean) * weight, size)


def intervals(shape, mean, tasks, repeats, sweeps):
    """Coverage, and mean width over that of a t interval on task means."""
    random = np.random.default_rng([tasks, repeats, int(mean * 1000), sweeps])
    rates = random.binomial(repeats, task_rates(random, shape, mean, (sweeps, tasks))) / repeats
    low, high = np.array([rate_interval(spread(sweep, None), tasks * repeats) for sweep in rates]).T
    t_width = 2 * stats.t.ppf(0.975, tasks - 1) * stats.sem(rates, axis=1)
    return np.mean((low <= mean) & (mean <= high)), np.mean(high - low) / np.mean(t_width)


def comparisons(shape, mean, tasks, repeats, sweeps, gain):
    """The shares called different by us and by a paired t-test, and the interval's coverage and relative width.

    The better arm turns `gain` of each task's failures into passes.
    """
    random = np.random.default_rng([tasks, repeats, int(mean * 1000), sweeps])
    chances = task_rates(random, shape, mean, (sweeps, tasks))
    baseline, arm = (random.binomial(repeats, chances + share * (1 - chances)) / repeats for share in (0, gain))
    found = [paired_test(*pair, None) for pair in zip(arm, baseline, strict=True)]
    truth = gain * (1 - mean)
    critical, error = stats.t.ppf(0.975, tasks - 1), stats.sem(arm - baseline, axis=1)
    return (
        np.mean([test.p_value < 0.05 for test in found]),
        np.mean(np.abs((arm - baseline).mean(axis=1)) > critical * error),
        np.mean([test.ci95[0] <= truth <= test.ci95[1] for test in found]),
        np.mean([np.ptp(test.ci95) for test in found]) / np.mean(2 * critical * error),
    )

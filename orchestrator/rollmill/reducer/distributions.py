"""The beta and t distributions. Importing scipy's takes as long as all the rest of a small report."""

from functools import lru_cache
from math import exp, lgamma, log, log1p, sqrt


def beta_cdf(x: float, a: float, b: float) -> float:
    if not 0 < x < 1:
        return float(x >= 1)
    if x > (a + 1) / (a + b + 2):  # The continued fraction converges quickly only below this point.
        return 1 - _beta_pdf(x, a, b) * x * (1 - x) / b * _continued_fraction(1 - x, b, a)
    return _beta_pdf(x, a, b) * x * (1 - x) / a * _continued_fraction(x, a, b)


def beta_quantile(q: float, a: float, b: float) -> float:
    """Newton's method, which bisects whenever a step would leave the bracket."""
    low, high, x = 0.0, 1.0, a / (a + b)
    for _ in range(200):
        excess = beta_cdf(x, a, b) - q
        low, high = (low, x) if excess > 0 else (x, high)
        if abs(excess) < 1e-9 or high - low < 1e-14:
            break
        slope = _beta_pdf(x, a, b)
        x = x - excess / slope if slope and low < x - excess / slope < high else (low + high) / 2
    return x


def t_tails(t: float, freedom: int) -> float:
    """The chance of a value further from zero than `t`."""
    return beta_cdf(freedom / (freedom + t * t), freedom / 2, 0.5)


@lru_cache(maxsize=1024)
def t_quantile(q: float, freedom: int) -> float:
    """For `q` above a half."""
    x = beta_quantile(2 * q - 1, 0.5, freedom / 2)
    return sqrt(freedom * x / (1 - x))


def _beta_pdf(x: float, a: float, b: float) -> float:
    return exp(lgamma(a + b) - lgamma(a) - lgamma(b) + (a - 1) * log(x) + (b - 1) * log1p(-x))


def _continued_fraction(x: float, a: float, b: float) -> float:
    """The incomplete beta function's, by Lentz's method."""
    upper, lower = 1.0, 1 / (1 - (a + b) * x / (a + 1))
    value = lower
    for m in range(1, 100_000):
        even = m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m))
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        for term in (even, odd):
            lower = 1 / (1 + term * lower or 1e-300)
            upper = 1 + term / upper or 1e-300
            value *= upper * lower
        if abs(upper * lower - 1) < 1e-13:
            break
    return value

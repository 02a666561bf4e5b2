"""The worst case of each statistical promise over a grid of known truths: python -m tests.perf.calibration.

The worst of many noisy figures is mostly noise, so the grid is screened and its worst cases are measured again.
"""

from functools import cache
from itertools import product

from tests.support.known_truth import SHAPES, comparisons, intervals

GRID = list(product(SHAPES, (0.01, 0.05, 0.2, 0.3, 0.5, 0.9), (20, 30, 50, 500), (1, 4, 20)))
MID_RANGE = [case for case in GRID if 0.2 <= case[1] <= 0.8 and case[2] >= 50]
SCREENING, CONFIRMING, SUSPECTS = 600, 10_000, 6


@cache
def rate(case, sweeps):
    return intervals(*case, sweeps)


def equal(case, sweeps):
    return comparisons(*case, sweeps, gain=0)


@cache
def unequal(case, sweeps):
    return comparisons(*case, sweeps, gain=1.5 / (case[2] * case[3]) ** 0.5)


PROMISES = [
    ("coverage of a rate", min, GRID, lambda *run: rate(*run)[0]),
    ("mid-range width over a t interval's", max, MID_RANGE, lambda *run: rate(*run)[1]),
    ("equal arms called different", max, GRID, lambda *run: equal(*run)[0]),
    ("power less a paired t-test's", min, GRID, lambda *run: unequal(*run)[0] - unequal(*run)[1]),
    ("coverage of a difference", min, GRID, lambda *run: unequal(*run)[2]),
    ("mid-range width of a difference over a t interval's", max, MID_RANGE, lambda *run: unequal(*run)[3]),
]


def main():
    for name, worst, cases, measure in PROMISES:
        screened = sorted(((measure(case, SCREENING), case) for case in cases), reverse=worst is max)
        value, case = worst((measure(case, CONFIRMING), case) for _, case in screened[:SUSPECTS])
        print(f"{name}: {value:.3f} at (shape, rate, tasks, repeats) = {case}")


if __name__ == "__main__":
    main()

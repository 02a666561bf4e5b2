"""How often `fork --bisect` names a planted fatal reply, and for how many calls: python -m tests.perf.bisection

The search is the product's. A seeded draw stands in for each fork, which makes one call for each reply it did not keep.
The count of forks includes the first, which keeps them all.
"""

import argparse
from random import Random
from typing import NamedTuple

from rollmill.cli.fork import REPEATS
from rollmill.runtime.bisection import Search


class Measured(NamedTuple):
    right: float
    wrong: float
    forks: float
    calls: float
    calls_of_every_step: float
    """Of one fork at each step."""


def measure(cases, before=0.8, after=0.0, lengths=(5, 40), seed=0):
    random, totals = Random(seed), [0] * len(Measured._fields)
    for _ in range(cases):
        replies = random.randint(*lengths)
        fatal, search, calls = random.randint(1, replies), Search(replies, REPEATS), 0
        while (step := search.next_step()) is not None:
            search.add(step, random.random() < (before if step < fatal else after))
            calls += replies - step
        wrong = search.reply not in (fatal, None)
        case = search.reply == fatal, wrong, 1 + int(search.forks.sum()), calls, replies * (replies + 1) // 2
        totals = [total + one for total, one in zip(totals, case, strict=True)]
    return Measured(*(total / cases for total in totals))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=2000)
    cases = parser.parse_args().cases
    print(
        f"steps  passes before, after   right  wrong  forks  calls  share of 2, and of {REPEATS}, forks at every step"
    )
    truths = [(0.8, 0.0, lengths) for lengths in ((5, 40), (5, 5), (10, 10), (20, 20), (40, 40))]
    truths += [
        (*rates, (5, 40))
        for rates in ((1.0, 0.0), (0.5, 0.0), (0.25, 0.0), (0.1, 0.0), (0.8, 0.2), (0.5, 0.1), (0.0, 0.0))
    ]
    for before, after, lengths in truths:
        found = measure(cases, before, after, lengths)
        share = found.calls / found.calls_of_every_step
        print(
            f"{lengths[0]:2}-{lengths[1]:<2}  {before:13.2f}  {after:5.2f}  {found.right:6.1%} {found.wrong:6.1%}"
            f"  {found.forks:5.1f}  {found.calls:5.0f}  {share / 2:10.1%}  {share / REPEATS:8.1%}"
        )


if __name__ == "__main__":
    main()

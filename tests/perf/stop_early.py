"""What `stop_early` saves and costs on known truths: python -m tests.perf.stop_early [SWEEPS SEED REPEATS...].

Each line has that many sweeps of 100 to 500 tasks. Figures are in percent, with their standard errors.
"""

import sys

import numpy as np

from tests.support.known_sweeps import CLEAR, DETECTABLE, EQUAL, SMALL, Result, World, figure, sweep

MIXED = [EQUAL, EQUAL, SMALL, DETECTABLE, CLEAR, CLEAR, CLEAR]
SWEEPS = {
    "mostly clear": [EQUAL, DETECTABLE, *[CLEAR] * 5],
    "mixed": MIXED,
    "mostly equal": [*[EQUAL] * 5, DETECTABLE, DETECTABLE],
}
OTHERS = {
    "8 equal arms": ([EQUAL] * 7, {}, 0),
    "2 equal arms": ([EQUAL], {}, 0),
    "2 arms, detectable": ([DETECTABLE], {}, 0),
    "mixed, groups of 5": (MIXED, {"interplay": True, "group_size": 5}, 0),
    "mixed, errors in 2% of failures": (MIXED, {"interplay": True}, 0.02),
}


def show(name, results):
    figures = [figure(results, field) for field in Result._fields[1:]]
    cells = [f"{100 * one[0]:.1f} ± {100 * one[1]:.1f}" if one else "-" for one in figures]
    used = 100 * np.median([result.used for result in results])
    print(f"{name:42}{used:6.1f}", *(f"{cell:>12}" for cell in cells), flush=True)


def main(sweeps=600, seed=1, *ceilings):
    for repeats in ceilings or (20, 8):
        headings = ("same verdict", "false", "delta in CI", "rate in CI", "power lost")
        print(f"{f'{repeats} repeats':42}median", *(f"{heading:>12}" for heading in headings))

        def measure(name, kinds, world, errors=0, repeats=repeats):
            worlds = (World.draw([seed, repeats, at, *name.encode()], **world) for at in range(sweeps))
            show(name, results := [sweep(one, kinds, repeats, errors) for one in worlds])
            return results

        every = []
        for name, kinds in SWEEPS.items():
            for interplay in (True, False):
                every += measure(
                    f"{name}, {'own' if interplay else 'same'} hard tasks", kinds, {"interplay": interplay}
                )
        show("all of these", every)
        for name, case in OTHERS.items():
            measure(name, *case)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

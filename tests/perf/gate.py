"""How often `compare --fail-on worse` fails on known truths: python -m tests.perf.gate [PAIRS] [SEED].

Each figure is of that many pairs of runs, with 100 to 500 tasks and 1, 4 or 8 repeats. They are in percent.
"""

import sys

import numpy as np

from tests.support.known_sweeps import World, gate


def failing(pairs, seed, arms, group_size=1, **options):
    worlds = (World.draw([seed, arms, at], interplay=True, group_size=group_size) for at in range(pairs))
    share = np.mean([gate(world, arms, world.random.choice([1, 4, 8]), **options) for world in worlds])
    return f"{100 * share:.1f} ± {100 * np.sqrt(share * (1 - share) / pairs):.1f}"


def main(pairs=600, seed=0):
    print(f"{'':24}{'no change':>12}{'planted drop':>14}")
    cases = {f"{arms} arms": {"arms": arms} for arms in (1, 2, 8, 32)}
    cases |= {
        "8 arms, groups of 5": {"arms": 8, "group_size": 5},
        "8 arms, stop_early": {"arms": 8, "stop_early": True},
    }
    cases["8 arms, temperature 0"] = {"arms": 8, "certain": True}
    for name, case in cases.items():
        print(f"{name:24}{failing(pairs, seed, **case):>12}{failing(pairs, seed, **case, drop=True):>14}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

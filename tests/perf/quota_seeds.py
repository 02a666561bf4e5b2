"""The quota tests that run on a fake clock, on many seeds: python -m tests.perf.quota_seeds [SEEDS [NAME...]]

A NAME is part of a test's name or of its module's.
"""

import gc
import logging
import sys
import traceback
from itertools import product

import structlog

from tests.orchestrator.quota import test_budget, test_discovery, test_limits
from tests.support import quota_simulation
from tests.workers.quota import test_retries


def cases(test):
    """The keyword arguments of each of a test's parametrized cases."""
    axes = []
    for names, values in (mark.args for mark in getattr(test, "pytestmark", ())):
        single = isinstance(names, str)
        axes.append([{names: value} if single else dict(zip(names, value, strict=True)) for value in values])
    return [{name: value for part in parts for name, value in part.items()} for parts in product(*axes)]


def failures(test, case, seeds):
    for seed in range(seeds):
        quota_simulation.SEED = seed
        try:
            test(**case)
        except AssertionError as error:
            yield f"seed {seed}: {traceback.extract_tb(error.__traceback__)[-1].line} {error}"


def main(seeds="100", *wanted):
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    gc.set_threshold(100_000)
    failed = 0
    for module in (test_discovery, test_limits, test_retries, test_budget):
        for name, test in vars(module).items():
            chosen = any(part in f"{module.__name__}.{name}" for part in wanted or [""])
            if chosen and name.startswith("test_") and hasattr(test, "__wrapped__"):
                for case in cases(test):
                    found = list(failures(test, case, int(seeds)))
                    failed += len(found)
                    print(
                        f"{len(found):3} of {seeds} fail: {name} {case or ''}", *found[:5], sep="\n      ", flush=True
                    )
    return failed


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))

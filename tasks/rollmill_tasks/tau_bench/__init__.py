"""tau-bench (sierra-research/tau-bench, MIT): our own runtime over upstream's data."""

import sys
from collections.abc import Collection
from typing import Literal

from rollmill_envs.errors import InputError
from rollmill_tasks.tau_bench.benchmark import TauBench
from rollmill_tasks.tau_bench.data.layout import SPLITS, data_folder, has_data
from rollmill_tasks.tau_bench.users import USERS


def suite(
    domain: Literal["retail", "airline"] = "retail",
    split: Literal["test", "dev", "train"] = "test",
    user_strategy: Literal["llm", "react", "verify", "reflection"] = "llm",
) -> TauBench:
    """Load one split of one domain, first getting the data if this machine lacks it."""
    _require("domain", domain, SPLITS)
    _require(f"{domain} split", split, SPLITS[domain])
    _require("user_strategy", user_strategy, USERS)
    folder = data_folder()
    if not has_data(folder, domain, (split,)):
        from rollmill_tasks.tau_bench.data.install import install

        print(f"Getting tau-bench's data (8 MB) into {folder}", file=sys.stderr)
        install(folder)
    return TauBench(folder, domain, split, user_strategy)


def _require(option: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"tau-bench has no {option} {value!r}. Choose from: {', '.join(choices)}.")

import os
from pathlib import Path

import pytest

from rollmill_tasks.tau_bench.data.convert import convert
from tests.support.tau_fixture import checkout_files, write_files


@pytest.fixture(scope="session")
def small_data_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("data")
    write_files(home / "tau-bench", convert(checkout_files()))
    return home


@pytest.fixture
def small_data(small_data_home, monkeypatch):
    monkeypatch.setenv("ROLLMILL_DATA", str(small_data_home))


@pytest.fixture(scope="session")
def upstream_checkout():
    if not os.environ.get("TAU_BENCH_CHECKOUT"):
        pytest.skip("needs TAU_BENCH_CHECKOUT, a checkout of sierra-research/tau-bench")
    return Path(os.environ["TAU_BENCH_CHECKOUT"])

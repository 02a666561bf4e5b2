import os
from pathlib import Path

import pytest

from rollmill_tasks.tau2_bench import benchmark, files
from tests.support.tau_fixture import pin_of, write_files
from tests.tasks.tau2_bench.made_up import checkout_files


@pytest.fixture
def made_up(tmp_path, monkeypatch):
    """The made-up checkout, pinned in place of upstream's."""
    content = checkout_files()
    pinned = pin_of(content)
    for module in (files, benchmark):
        monkeypatch.setattr(module, "pin", lambda: pinned)
    monkeypatch.setenv("ROLLMILL_DATA", str(tmp_path / "home"))
    return write_files(tmp_path / "checkout", content)


@pytest.fixture(scope="session")
def checkout():
    if not os.environ.get("TAU2_BENCH_CHECKOUT"):
        pytest.skip("needs TAU2_BENCH_CHECKOUT")
    return Path(os.environ["TAU2_BENCH_CHECKOUT"])


@pytest.fixture(scope="session")
def upstream_python(checkout):
    if not os.environ.get("TAU2_BENCH_PYTHON"):
        pytest.skip("needs TAU2_BENCH_CHECKOUT, and TAU2_BENCH_PYTHON with it installed")
    return os.environ["TAU2_BENCH_PYTHON"]

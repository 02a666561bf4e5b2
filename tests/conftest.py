import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.skips import SkipCheck

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    if (expected := os.environ.get("ROLLMILL_EXPECTED_SKIPS")) is not None:
        config.pluginmanager.register(SkipCheck(expected.splitlines()))


@pytest.fixture(scope="session")
def benchmark_data():
    """Return a function that gives one benchmark's folder under $ROLLMILL_DATA, or skips the test."""

    def folder(name):
        root = os.environ.get("ROLLMILL_DATA")
        if not root or not (Path(root) / name).is_dir():
            pytest.skip(f"needs {name} under $ROLLMILL_DATA")
        return Path(root) / name

    return folder


@pytest.fixture
def scratch_home(tmp_path_factory, monkeypatch):
    """The temporary folder, which the test must leave without a trial's files."""
    home = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(home))
    monkeypatch.setenv("TMPDIR", str(home))
    yield home
    assert not list(home.glob("rollmill-scratch-*"))

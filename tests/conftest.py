import gc
import os
import signal
import socket
import tempfile
import threading
from pathlib import Path

import pytest
from hypothesis import settings

from rollmill_envs import secret_filter
from tests.support.skips import SkipCheck

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore the tests' Ctrl-C
    if (expected := os.environ.get("ROLLMILL_EXPECTED_SKIPS")) is not None:
        config.pluginmanager.register(SkipCheck(expected.splitlines()))


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that the tests import
    gc.set_threshold(100_000)  # as the command line does, which some tests run in this process


@pytest.fixture(autouse=True)
def own_secrets():
    """A process hides a secret for good, and one test's may be a word in another's message."""
    before = secret_filter._filter
    yield
    secret_filter._filter = before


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
def steady(monkeypatch):
    """Saves the replay check from starting processes that would only agree with it."""

    async def agreeing(job, leases):
        yield []

    monkeypatch.setattr("rollmill.runtime.check.replay_afresh", agreeing)


@pytest.fixture
def hanging(monkeypatch):
    """An event before which `run.tool_timeout` does not count, so that a short limit strikes nothing else."""
    from rollmill_workers.trial.watch import Watch

    begun, overdue = threading.Event(), Watch.overdue
    monkeypatch.setattr(Watch, "overdue", lambda watch: begun.is_set() and overdue(watch))
    return begun


@pytest.fixture
def dead_url():
    """It refuses connections, and no other test can take its port."""
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}/v1"


@pytest.fixture
def scratch_home(tmp_path_factory, monkeypatch):
    """The temporary folder, which the test must leave without a trial's files."""
    home = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(home))
    monkeypatch.setenv("TMPDIR", str(home))
    yield home
    assert not list(home.glob("rollmill-scratch-*"))

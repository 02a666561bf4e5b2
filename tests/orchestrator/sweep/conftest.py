from functools import partial

import pytest

from tests.support.sweeps import plan_of


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sweeps")


@pytest.fixture
def plan(folder):
    return partial(plan_of, folder)

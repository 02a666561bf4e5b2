import pytest

from tests.support.played_runs import play


@pytest.fixture(scope="session")
def played(tmp_path_factory):
    return play(tmp_path_factory.mktemp("played"))

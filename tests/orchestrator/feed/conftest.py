import pytest

from tests.support.counter import serving
from tests.support.token_server import TokenServer


@pytest.fixture
def server():
    with serving(TokenServer()) as served:
        yield served


@pytest.fixture
def updated():
    with serving(TokenServer()) as served:
        yield served

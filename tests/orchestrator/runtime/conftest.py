import pytest

from tests.support.counter import Model, serving


@pytest.fixture
def model():
    with serving(Model()) as served:
        yield served

import pytest

from rollmill_envs import secret_filter


@pytest.fixture(autouse=True)
def no_earlier_secrets(monkeypatch):
    monkeypatch.setattr(secret_filter, "_filter", secret_filter._Filter({}))

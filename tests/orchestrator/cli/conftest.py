from typing import NamedTuple

import pytest

from tests.support.command import cli_here


class Ended(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments):
        ended = cli_here(*arguments)
        return Ended(ended.returncode, ended.stdout, ended.stderr)

    return invoke

"""The command line in this process, which spares an interpreter's start."""

import signal
import sys
from typing import NamedTuple

import pytest
import structlog

from rollmill.cli import main


class Ended(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    structlog.reset_defaults()  # as in a new process, whatever an earlier test has set up
    monkeypatch.chdir(tmp_path)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def invoke(*arguments):
        monkeypatch.setattr(sys, "argv", ["rollmill", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return Ended(ending.value.code, *capsys.readouterr())

    yield invoke
    for number, handler in handlers.items():
        signal.signal(number, handler)

"""The command line in this process, which spares an interpreter's start. It imports a suite's file only once."""

import io
import signal
import sys
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from subprocess import CompletedProcess
from unittest.mock import patch

import pytest
import structlog

from rollmill.cli import main


def cli_here(*arguments, cwd="."):
    streams = [io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2)]
    structlog.reset_defaults()  # as in a new process, whatever an earlier test has set up
    with ExitStack() as undo, chdir(cwd), redirect_stdout(streams[0]), redirect_stderr(streams[1]):
        undo.callback(structlog.reset_defaults)
        for number in (signal.SIGINT, signal.SIGTERM):
            undo.callback(signal.signal, number, signal.getsignal(number))
        with patch.object(sys, "argv", ["rollmill", *map(str, arguments)]), pytest.raises(SystemExit) as ending:
            main()
    return CompletedProcess(arguments, ending.value.code, *(stream.buffer.getvalue().decode() for stream in streams))

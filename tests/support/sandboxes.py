"""Sandboxes for tests: a small root, a model that types commands, and what a run may have left behind."""

import re
import shutil
import subprocess
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil

from rollmill_envs.sandbox.trial import TrialSandbox
from tests.support.function_model import FunctionModel, turn

EXAMPLE = Path(__file__).parents[2] / "examples/repair_repo"
FIX = "sed -i 's/total = int/total += int/' durations.py"


@asynccontextmanager
async def opened(settings):
    sandbox = TrialSandbox(settings)
    try:
        yield sandbox
    finally:
        await sandbox.close()
        settings.backend.tidy()


def small_root(folder):
    """A few of this machine's programs, with their libraries."""
    programs = [f"/bin/{name}" for name in ("sh", "cat", "rm")]
    libraries = re.findall(r"/\S+(?= \()", subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout)
    for file in {*programs, *libraries}:
        (target := folder / file.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)
    return folder


def typist(commands):
    """`commands(body)` gives a trial's commands. The model runs one a turn, and then says that it is done."""

    def answer(body):
        left = commands(body)[turn(body) :]
        return [("bash", {"command": left[0]})] if left else "Done."

    return FunctionModel(answer)


def prompt_of(body):
    return next(message["content"] for message in body["messages"] if message["role"] == "user")


def processes_naming(word):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] * (word in " ".join(process.cmdline()))
    return found

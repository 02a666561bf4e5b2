"""`rollmill init`."""

import os
import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from rollmill.terminal import as_argument, plain
from rollmill_envs.errors import InputError

_FILES = ("sweep.yaml", "suite.py")


def command(folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where to write them.")] = Path()) -> None:
    """Write a starter sweep.yaml and suite.py. Nothing is overwritten."""
    for name in _FILES:
        if os.path.lexists(folder / name):
            raise InputError(f"{folder / name} exists already. Name another folder: rollmill init FOLDER")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            (folder / name).write_bytes((files("rollmill_tasks") / "starter" / name).read_bytes())
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}.") from None
    sweep = shlex.quote(as_argument(str(folder / "sweep.yaml")))
    print(plain(f"Wrote {folder / 'sweep.yaml'} and {folder / 'suite.py'}. Next:\n  rollmill run {sweep} --simulate"))

"""What every row needs: a folder, and ways to measure a command, a sweep or a server."""

import asyncio
import json
import os
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rollmill.simulator import Behaviour
from rollmill.simulator.server import Simulator
from rollmill.store.reader import StoredRun
from rollmill_tasks.loader import resolve_ref, suite_options
from tests.perf import harness

LIVE = 256
LEAVE_FIGURES = """
import atexit, os
@atexit.register
def leave_figures():
    with open({file!r}, "w") as file, open("/proc/self/status") as status:
        print(sum(os.times()[:4]), status.read(), file=file)
"""


class Row(NamedTuple):
    size: int
    unit: str
    measure: Callable
    """From a `Bench` and a size to a `harness.Usage`. It checks that the work was really done."""


class Unavailable(Exception):
    """A row needs something that this machine lacks."""


def path_from(variable, inside=""):
    if not os.environ.get(variable) or not (path := Path(os.environ[variable], inside)).exists():
        raise Unavailable(f"needs {inside or 'a checkout'} in ${variable}")
    return path.absolute()


def expect(what, found, wanted):
    if found != wanted:
        raise RuntimeError(f"{found} {what}, not {wanted}")


def sweep_for(suite, base_url, *, repeats=1, endpoint=None, run=None, **rest):
    sweep = harness.sweep_for(suite, base_url, repeats=repeats, concurrency=LIVE, workers=0)
    sweep["endpoints"]["mock"] |= endpoint or {}
    sweep["run"] |= run or {}
    return sweep | rest


def simulating(suite, **behaviour):
    options = {key: value for key, value in suite.items() if key in suite_options(suite["use"])}
    return Simulator([resolve_ref(suite["use"], options)], Behaviour(**behaviour)).listen()


class Bench:
    def __init__(self, root, row, size):
        self.inputs = root / "inputs"
        """Shared by all rows."""
        self.folder = root / f"{row}-{size}"
        self.out, self.printed = self.folder / "out", self.folder / "stdout"
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)

    def save(self, name, content):
        (self.folder / name).write_text(json.dumps(content))
        return self.folder / name

    async def python(self, code, *arguments):
        """Samples would miss a short peak and short-lived children, so the process also leaves the kernel's figures."""
        status = self.folder / "status"
        prelude = LEAVE_FIGURES.format(file=str(status))
        with self.printed.open("w") as stdout:
            usage = await harness.measure([sys.executable, "-c", f"{prelude}\n{code}", *arguments], stdout=stdout)
        cpu_s, peak_kib = re.match(r"(?s)(\S+).*VmHWM:\s*(\d+)", status.read_text()).groups()
        return replace(usage, cpu_s=max(float(cpu_s), usage.cpu_s), peak_rss=max(int(peak_kib) << 10, usage.peak_rss))

    async def rollmill(self, *arguments):
        return await self.python(harness.ROLLMILL[-1], *arguments)

    async def run(self, sweep, *options, trials, passes=None, out=None):
        usage = await self.rollmill("run", self.save("sweep.json", sweep), "--out", out or self.out, *options)
        self.check(trials, passes, out)
        return usage

    def said(self, text):
        if text not in self.printed.read_text():
            raise RuntimeError(f"{text!r} is not in {self.printed.read_text()[-3000:]}")

    def check(self, trials, passes=None, run=None):
        passed = StoredRun(run or self.out).trials.to_table(columns=["passed"])["passed"].to_pylist()
        expect("trials were scored", len(passed), trials)
        if passes is not None:
            expect("trials passed", sum(passed), passes)

    async def serve(self, arguments, client):
        """Measure a server from its start to its end, while `client(url)` uses it."""

        async def use():
            while not (url := self.printed.read_text()).endswith("\n"):
                await asyncio.sleep(0.1)
            await client(url.strip())
            harness.descendants()[0].terminate()

        async with asyncio.TaskGroup() as tasks:
            usage = tasks.create_task(self.rollmill(*arguments, "--port", 0))
            tasks.create_task(use())
        return usage.result()

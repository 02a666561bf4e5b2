"""Measuring a command's CPU time and memory over all of its processes. Linux only.

Ray's workers are reaped without their usage reaching any parent, so every descendant is sampled while it lives. Mock
endpoints run in this process, which is never counted. A cost per trial is the slope between two run sizes, in which
start-up cancels out.
"""

import asyncio
import ctypes
import json
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from rollmill.simulator.server import Simulator
from rollmill.store.reader import StoredRun

ROOT = Path(__file__).parents[2]
ROLLMILL = (sys.executable, "-c", "from rollmill.cli import main; main()")

_PR_SET_CHILD_SUBREAPER = 36
_SAMPLE_S = 0.05
_SAMPLES_PER_SCAN = 5
_MAX_RSS = 8 << 30
_SETTLE_S = 5
"""Until Ray's spare process has gone. In only the smaller of two runs, its 80 MB would flatter their slope."""


class Hold:
    """Keeps trials at one model call until all of them are there, and notes the memory in use then."""

    def __init__(self, trials):
        self._missing = trials
        self._released = asyncio.Event()
        self.rss = None

    async def wait(self):
        self._missing -= 1
        if not self._missing:
            await asyncio.sleep(_SETTLE_S)
            self.rss = total_rss(descendants())
            self._released.set()
        await self._released.wait()


@dataclass(frozen=True)
class Usage:
    cpu_s: float
    wall_s: float
    peak_rss: int
    cpu_by_process: dict[str, float]


@dataclass(frozen=True)
class Block:
    """So many repeats of a suite make so many trials, of which so many pass."""

    repeats: int
    trials: int
    passes: int


def descendants():
    return psutil.Process().children(recursive=True)


def total_rss(processes):
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


async def measure(command, *, timeout=900, stdout=None, max_rss=_MAX_RSS):
    """Run a command that must succeed. One at a time: every descendant of this process counts as its own."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    cpu, names, peak, started = {}, {}, 0, time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen([str(word) for word in command], cwd=ROOT, stdout=stdout or log, stderr=log)
        main, samples = psutil.Process(child.pid), 0
        try:
            while True:
                # Until it is reaped, an ended process still tells its final CPU time.
                ended = main.status() == psutil.STATUS_ZOMBIE
                if ended or samples % _SAMPLES_PER_SCAN == 0:
                    family = descendants()
                    peak = max(peak, total_rss(family))
                for process in family:
                    with suppress(psutil.Error), process.oneshot():
                        cpu[process] = sum(process.cpu_times()[:2])
                        names[process] = "main" if process == main else process.name()
                if ended or peak > max_rss or time.monotonic() - started > timeout:
                    break
                samples += 1
                await asyncio.sleep(_SAMPLE_S)
        finally:
            wall_s = time.monotonic() - started
            child.kill()
            child.wait()
            _end_descendants()
        if child.returncode:
            log.seek(0)
            raise RuntimeError(f"{command} ended with {child.returncode} after {wall_s:.0f} s:\n{log.read()[-3000:]}")
    by_process = {name: sum(cpu[each] for each in cpu if names[each] == name) for name in set(names.values())}
    return Usage(sum(cpu.values()), wall_s, peak, by_process)


def _end_descendants():
    left = descendants()
    for process in left:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(left, timeout=5)


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="rollmill-perf-") as folder:
        yield Path(folder)


def sweep_for(suite, base_url, *, repeats, concurrency, workers=1):
    return {
        "suites": [suite],
        "repeats": repeats,
        "endpoints": {"mock": {"base_url": base_url}},
        "models": {"mock": {"endpoint": "mock", "name": "mock"}},
        "agent": {"model": "mock"},
        "run": {"concurrency": concurrency, "workers": workers},
    }


async def measure_sweep(sweep, *, passes, **limits):
    """Measure `rollmill run`, and check that this many trials passed, so that the work was really done."""
    with scratch() as folder:
        (folder / "sweep.json").write_text(json.dumps(sweep))
        usage = await measure([*ROLLMILL, "run", folder / "sweep.json", "--out", folder / "run"], **limits)
        passed = sum(StoredRun(folder / "run").trials.to_table(columns=["passed"])["passed"].to_pylist())
    if passed != passes:
        raise RuntimeError(f"{passed} trials passed, not {passes}")
    return usage


class HoldingSimulator(Simulator):
    """Holds each trial at the agent's last call, when its transcript is longest, if given a `hold`."""

    def __init__(self, suites, behaviour, last_turn):
        super().__init__(suites, behaviour)
        self.last_turn, self.hold = last_turn, None

    async def think(self, request):
        if self.hold and request.trial.role == "agent" and request.turn == self.last_turn(request.trial):
            await self.hold.wait()
        await super().think(request)


async def slope(cost, small, large):
    """What one more trial costs, given a coroutine function from a number of trials to their total cost."""
    low = await cost(small)
    return (await cost(large) - low) / (large - small)


async def simulated_costs(simulator, suite, block, *, cpu_sizes, live_sizes, live=100):
    """CPU seconds a trial, and bytes a live trial. Sizes are numbers of trials, in whole blocks."""
    async with simulator.listen() as base_url:

        async def run(trials, concurrency):
            blocks = trials // block.trials
            sweep = sweep_for(suite, base_url, repeats=blocks * block.repeats, concurrency=concurrency)
            return await measure_sweep(sweep, passes=blocks * block.passes)

        async def cpu(trials):
            return (await run(trials, live)).cpu_s

        async def memory(trials):
            simulator.hold = Hold(trials)
            await run(trials, trials)
            return simulator.hold.rss

        return await slope(cpu, *cpu_sizes), await slope(memory, *live_sizes)


def verdict(label, value, unit, limit):
    """Print a figure beside its target, and return whether it is within it."""
    print(f"{label:<44}{value:>9.2f} {unit:<4} at most {limit:<8.4g}{'ok' if value <= limit else 'MISSED'}", flush=True)
    return value <= limit

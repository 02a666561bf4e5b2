"""Commands that replay stored trials: `resume`, `regrade`, `run --reuse` and `fork`."""

import json
import shutil
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from rollmill.store.reader import StoredRun
from tests.perf.features import warehouse
from tests.perf.features.agents import function
from tests.perf.features.bench import Row, expect, simulating, sweep_for
from tests.perf.features.running import warehouse_sweep
from tests.perf.features.stored import BLOCK, MATRIX, OFFICE, played


async def resume(bench, trials):
    """One more repeat for a finished run."""
    shutil.copytree(await played(bench, trials), bench.out)
    async with simulating(OFFICE) as url:
        changes = ["--set", f"repeats={trials // BLOCK + 1}", "--set", f"endpoints.mock.base_url={url}"]
        usage = await bench.rollmill("resume", bench.out, *changes)
    bench.check(trials + BLOCK)
    return usage


async def regrade(bench, trials):
    usage = await bench.rollmill("regrade", await played(bench, trials), "--out", bench.out)
    bench.check(trials)
    return usage


async def resume_edited(bench, trials):
    """The suite's source has changed, so every stored trial is replayed."""
    source = Path(shutil.copy(warehouse.__file__, bench.folder))
    async with warehouse_sweep(repeats=trials // 10, suite={"use": str(source)}) as sweep:
        await bench.run(sweep, trials=trials)
        source.write_text(source.read_text() + "\nUNUSED = 1\n")
        usage = await bench.rollmill("resume", bench.out, "--set", f"repeats={trials // 10 + 1}")
    bench.check(trials + 10)
    return usage


async def reuse(bench, trials):
    old = await played(bench, trials)
    async with simulating(OFFICE) as url:
        sweep = sweep_for(OFFICE, url, repeats=trials // BLOCK, matrix=MATRIX)
        return await bench.run(sweep, "--reuse", old, trials=trials)


@asynccontextmanager
async def two_trials(bench, turns, strategy=None):
    """A run with a pass and a failure of one task, the id of the failure, and the sweep while its model listens."""
    location = bench.inputs / f"two-trials-{strategy}-{turns}"
    agent, matrix = strategy and function(strategy), {"agent.model": ["careful", "careless"]}
    async with warehouse_sweep(tasks=1, turns=turns, agent=agent, matrix=matrix) as sweep:
        if not location.exists():
            await bench.run(sweep, trials=2, passes=1, out=location)
        rows = StoredRun(location).trials.to_table(columns=["trial_id", "passed"]).to_pylist()
        yield location, next(row["trial_id"] for row in rows if not row["passed"]), sweep


async def reuse_long(bench, turns, strategy=None):
    async with two_trials(bench, turns, strategy) as (old, _, sweep):
        return await bench.run(sweep, "--reuse", old, trials=2, passes=1)


async def fork(bench, turns, *options):
    async with two_trials(bench, turns) as (old, failed, sweep):
        url = sweep["endpoints"]["mock"]["base_url"]
        changes = ["--set", "agent.model=careful", "--set", f"endpoints.mock.base_url={url}"]
        return await bench.rollmill("fork", old, failed, "--out", bench.out, *changes, *options)


async def fork_at(bench, forks=2, turns=4):
    usage = await fork(bench, turns, "--at", turns // 2, "--repeats", forks)
    bench.check(forks, passes=forks)
    return usage


async def bisect(bench, turns):
    usage = await fork(bench, turns, "--bisect", "--format", "json")
    expect("is the step", json.loads(bench.printed.read_text())["step"], turns // 2 + 1)
    return usage


ROWS = {
    "resume": Row(100, "trials", resume),
    "resume-edited": Row(100, "trials", resume_edited),
    "regrade": Row(100, "trials", regrade),
    "reuse": Row(100, "trials", reuse),
    "reuse-long-episode": Row(50, "turns", reuse_long),
    "reuse-concurrent": Row(30, "turns", partial(reuse_long, strategy="concurrent")),
    "fork": Row(100, "forks", fork_at),
    "fork-long-episode": Row(50, "turns", lambda bench, turns: fork_at(bench, turns=turns)),
    "bisect": Row(10, "turns", bisect),
}

"""Looking into a running sweep, and what happens when it asks for more than the machine has."""

import json
import re
import sys
from contextlib import suppress

import pytest

import rollmill
from tests.support.counter import cli, outcomes, start, wait_until, write_sweep

ASYNC_TOOL = "import asyncio\nasync def add"


def with_async_tool(sweep):
    suite = sweep.with_name("counter.py")
    suite.write_text(suite.read_text().replace("def add", ASYNC_TOOL))
    return sweep


def slowest(out):
    with suppress(FileNotFoundError):
        return {trial["task_id"]: trial for trial in json.loads((out / "progress.json").read_bytes())["slowest"]}
    return {}


def test_status_says_what_trials_wait_for_and_cancel_ends_one(tmp_path, model):
    tool = "await asyncio.sleep(600 * (task == 't0'))"
    sweep = with_async_tool(write_sweep(tmp_path, model, tasks=3, tool=tool, endpoint={"limits": {"max_in_flight": 1}}))
    model.hold = lambda task, turn: turn == 1
    out = tmp_path / "run"
    driver = start("run", sweep, "--out", out)
    try:
        reasons = {"tool add", "the agent's model", "the agent's quota"}
        wait_until(lambda: model.held and {trial["waiting_for"] for trial in slowest(out).values()} == reasons)
        listing = cli("status", out, "--live").stdout
        assert all(reason in listing for reason in reasons)
        [stuck] = re.findall(r"^(\w+) .* t0 +tool add +\d+$", listing, re.M)
        assert "no live trial" in cli("cancel", out, "f" * 20).stderr
        assert cli("cancel", out, stuck).stdout.startswith(f"Cancelled {stuck}")
        model.hold = lambda task, turn: False
        assert driver.wait(60) == 3
    finally:
        driver.kill()
    [error] = rollmill.open(out).errors.to_table().to_pylist()
    assert (error["task_id"], error["kind"], len(outcomes(out))) == ("t0", "cancelled", 2)


def test_too_few_descriptors_slow_a_run_down(tmp_path, model):
    tool = "with open(os.devnull), open(os.devnull): await asyncio.sleep(0.1)"
    sweep = with_async_tool(write_sweep(tmp_path, model, tasks=300, tool=tool, run={"concurrency": 5000}))
    prelude = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (160, 160))"
    result = cli("run", sweep, "--out", tmp_path / "run", prelude=prelude)
    assert result.returncode == 0, result.stderr
    assert "short of file descriptors (ulimit -n is 160)" in result.stderr
    assert len(outcomes(tmp_path / "run")) == 300


SMALL_MACHINE = """
import types, psutil
total = 1000 << 20
psutil.virtual_memory = lambda: types.SimpleNamespace(total=total, available=total - psutil.Process().memory_info().rss)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")
def test_hungry_trials_are_admitted_as_memory_allows(tmp_path, model):
    tool = "if db['totals']['all']['sum'] == amount: held = b'x' * (10 << 20); await asyncio.sleep(1)"
    # Not ru_maxrss, which starts from the peak of the process that ran this one.
    tool += "\n    return next(line for line in Path('/proc/self/status').read_text().split('\\n') if 'VmHWM' in line)"
    sweep = with_async_tool(write_sweep(tmp_path, model, tasks=200, tool=tool, run={"concurrency": 5000}))
    result = cli("run", sweep, "--out", tmp_path / "run", prelude=SMALL_MACHINE)
    assert result.returncode == 0, result.stderr
    assert "short of memory" in result.stderr
    peaks_kib = re.findall(r"VmHWM\D+(\d+) kB", " ".join(row["messages"] for row in outcomes(tmp_path / "run")))
    assert 400 < max(map(int, peaks_kib)) >> 10 < 1000  # all at once would take 2,000 MiB

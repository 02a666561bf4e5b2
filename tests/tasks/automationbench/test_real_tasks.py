"""The real benchmark against recorded results, in-process and through Ray and HTTP."""

import asyncio
import json
import os
import subprocess
import sys

import pytest

import rollmill
from rollmill_envs.digest import digest
from rollmill_envs.protocol import Ending, TrialContext
from rollmill_tasks.automationbench import suite
from rollmill_tasks.automationbench.location import find_package
from tests.support.automationbench_calls import CallMaker

pytestmark = pytest.mark.timeout(1800)


def test_doing_nothing_twice_on_every_task(real_checkout, benchmark_data, tmp_path):
    records = json.loads((benchmark_data("automationbench") / "expected.json").read_text())
    expected = {record["task"]: record for record in records}
    sweep = {
        "suites": [{"use": "automationbench", "path": str(real_checkout), "domains": ["all", "simple"]}],
        "agent": {"model": "any"},
        "repeats": 2,
    }
    rows = rollmill.run(sweep, out=tmp_path / "run", simulate=True).trials.to_table().to_pylist()
    assert sorted(row["task_id"] for row in rows) == sorted([*expected] * 2)
    assert len(rows) == 1600
    for row in rows:
        record = expected[row["task_id"]]
        assert row["reward"] == pytest.approx(record["noop_partial_credit"], abs=1e-6), row["task_id"]
        assert (row["passed"], row["tool_calls"]) == (record["noop_pass"], 0)
        assert len(json.loads(row["grade"])["checks"]) == record["n_assertions"]


def play_every_task(checkout, interleaved):
    """A digest of what each trial saw and scored."""

    async def play(bench, toolset, task_id):
        environment, seen = bench.open(task_id, TrialContext(7)), []
        for name, arguments in CallMaker(find_package(checkout), task_id, 1).calls(toolset, 12):
            await asyncio.sleep(0)
            if arguments.endswith("}") and arguments.count("{") == arguments.count("}"):
                seen.append(await environment.call(name, json.loads(arguments)))
        return f"{toolset} {task_id}", digest([seen, await environment.grade(Ending("finished", []))])

    async def play_all():
        benches = {toolset: suite(checkout, "all,simple", toolset) for toolset in ("api", "zapier", "limited_zapier")}
        trials = [play(bench, toolset, task_id) for toolset, bench in benches.items() for task_id in bench.task_ids]
        return await asyncio.gather(*trials) if interleaved else [await trial for trial in reversed(trials)]

    return dict(asyncio.run(play_all()))


def test_trials_replay_interleaved_and_in_another_process(real_checkout):
    command = [sys.executable, "-m", "tests.tasks.automationbench.test_real_tasks", str(real_checkout)]
    alone = subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": "1"}, stdout=subprocess.PIPE, check=True)
    assert play_every_task(real_checkout, interleaved=True) == json.loads(alone.stdout)


if __name__ == "__main__":
    from pathlib import Path

    print(json.dumps(play_every_task(Path(sys.argv[1]), interleaved=False)))

"""GPT-4o's recorded airline conversations, over HTTP and through Ray, give upstream's published row."""

import asyncio
import gzip
import json
import re
import subprocess
from itertools import permutations

import pytest

from rollmill.results import Run
from rollmill.simulator import Behaviour, serve
from rollmill.viewer.evidence.alignment import line_up
from rollmill.viewer.evidence.conversation import turns_of
from rollmill_tasks.loader import SuiteRef
from tests.perf.harness import ROLLMILL, sweep_for
from tests.support import loop_agent
from tests.support.site import first_different_call


def rollmill(*arguments):
    return subprocess.run([*ROLLMILL, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("strategy", ["tool-calling", loop_agent.__file__], ids=["built-in", "own"])
async def test_the_recorded_rewards_and_the_published_row_reproduce(benchmark_data, tmp_path, strategy):
    replay = benchmark_data("tau-bench") / "airline_gpt4o_replay.jsonl.gz"
    if not replay.is_file():
        pytest.skip(f"needs {replay.name} beside tau-bench's data")
    sweep_file, out = tmp_path / "sweep.json", tmp_path / "run"
    async with serve([SuiteRef("tau-bench", {"domain": "airline"})], Behaviour(replay=replay)) as base_url:
        sweep = sweep_for({"use": "tau-bench", "domain": "airline"}, base_url, repeats=4, concurrency=64, workers=2)
        sweep["agent"]["strategy"] = strategy
        sweep_file.write_text(json.dumps(sweep))
        await asyncio.to_thread(rollmill, "run", sweep_file, "--out", out)

    recorded = [json.loads(line) for line in gzip.decompress(replay.read_bytes()).splitlines()]
    rows = Run(out).trials.to_table(columns=["task_id", "repeat", "reward", "steps"]).to_pylist()
    assert len(rows) == 200
    assert {(row["task_id"], row["repeat"]): (row["reward"], row["steps"]) for row in rows} == {
        (str(each["task_index"]), each["trial"]): (each["recorded_reward"], each["steps"]) for each in recorded
    }
    table = rollmill("report", out)
    assert re.search(r"0\.420\D.*0\.273\D.*0\.220\D.*0\.200", table), table
    assert "simulated" in table.lower()

    if strategy == "tool-calling":  # The viewer marks the right call in every pair of a task's trials.
        stored = {
            (row["task_id"], row["repeat"]): (row, turns_of(row)) for row in Run(out).trials.to_table().to_pylist()
        }
        for task in map(str, range(50)):
            for pair in permutations([stored[task, repeat] for repeat in range(4)], 2):
                rows, turns = zip(*pair, strict=True)
                marked = next(filter(None, (line.different_call for line in line_up(turns))), None)
                assert marked == first_different_call(*rows), task

"""The real benchmark against recorded results, in-process and through Ray and HTTP."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from itertools import groupby
from operator import itemgetter

import pytest

import rollmill
from rollmill.simulator import Behaviour, serve
from rollmill_envs.digest import digest
from rollmill_envs.protocol import Ending, TrialContext
from rollmill_tasks.automationbench import suite
from rollmill_tasks.automationbench.location import find_package
from rollmill_tasks.loader import resolve_ref
from tests.perf.harness import sweep_for
from tests.support.automationbench_calls import CallMaker

pytestmark = pytest.mark.timeout(1800)


async def run_against(behaviour, checkout, out, options, domains="all,simple", **settings):
    """Run, or resume, through Ray against the simulated model, and return the rows."""
    ref = resolve_ref("automationbench", {"path": checkout, "domains": domains})
    async with serve([ref], behaviour) as base_url:
        sweep = sweep_for({"use": "automationbench", **ref.options, **options}, base_url, workers=2, **settings)
        run = await rollmill.run_async(sweep, out=out, quiet=True)
    return run.trials.to_table().to_pylist()


def write_recordings(path, turns_by_task):
    """Conversations for the simulated model to replay. A turn is a list of (name, arguments as JSON text)."""
    with path.open("w") as file:
        for task_id, turns in turns_by_task.items():
            calls = [
                [
                    {"id": f"{step}.{n}", "function": {"name": name, "arguments": text}}
                    for n, (name, text) in enumerate(turn)
                ]
                for step, turn in enumerate(turns)
            ]
            messages = [{"role": "assistant", "content": None, "tool_calls": turn} for turn in calls]
            print(
                json.dumps({"task_id": task_id, "messages": [*messages, {"role": "assistant", "content": "Done."}]}),
                file=file,
            )
    return path


def with_tasks(checkout, tasks, folder):
    """The checkout's code with the recorded tasks. They are 1.0.6's, and one has lost an assertion since 1.0.5."""
    package = shutil.copytree(find_package(checkout), folder / "automationbench", ignore=lambda *_: ["domains"])
    rows = [{"prompt": task["responses_create_params"]["input"], "info": json.dumps(task["info"])} for task in tasks]
    (package / "domains").mkdir()
    (package / "domains/__init__.py").write_text(f"DOMAINS = {{'sales': lambda: {rows!r}}}")
    return folder


async def test_recorded_rollouts_replay_to_their_rewards(real_checkout, benchmark_data, tmp_path):
    folder = benchmark_data("automationbench") / "nemo_gym_examples"
    tasks, rollouts = (
        [json.loads(line) for line in (folder / name).read_text().splitlines()]
        for name in ("example.jsonl", "example_rollouts.jsonl")
    )
    by_task = {tasks[rollout["_ng_task_index"]]["info"]["task_name"]: rollout for rollout in rollouts}
    turns = {
        task_id: [
            [(item["name"], item["arguments"]) for item in items]
            for kind, items in groupby(rollout["response"]["output"], itemgetter("type"))
            if kind == "function_call"
        ]
        for task_id, rollout in by_task.items()
    }
    behaviour = Behaviour(replay=write_recordings(tmp_path / "replay.jsonl", turns))
    checkout = with_tasks(real_checkout, tasks, tmp_path)
    rows = await run_against(behaviour, checkout, tmp_path / "run", {}, "sales", repeats=2, concurrency=10)
    assert len(rows) == 10
    for row in rows:
        # The recording's reward is the share of goals met, or 0 if a guardrail broke.
        checks = json.loads(row["grade"])["checks"]
        goals = [check["passed"] for check in checks if check["kind"] == "goal"]
        held = all(check["passed"] for check in checks if check["kind"] == "guardrail")
        assert held * sum(goals) / len(goals) == row["reward"] == by_task[row["task_id"]]["reward"]
        assert row["tool_calls"] == sum(map(len, turns[row["task_id"]]))


async def test_doing_nothing_twice_on_every_task(real_checkout, benchmark_data, tmp_path):
    records = json.loads((benchmark_data("automationbench") / "expected.json").read_text())
    expected = {record["task"]: record for record in records}
    rows = await run_against(
        Behaviour(do_nothing=True), real_checkout, tmp_path / "run", {}, repeats=2, concurrency=200
    )
    assert sorted(row["task_id"] for row in rows) == sorted([*expected] * 2)
    assert len(rows) == 1600
    for row in rows:
        record = expected[row["task_id"]]
        assert row["reward"] == pytest.approx(record["noop_partial_credit"], abs=1e-6), row["task_id"]
        assert (row["passed"], row["tool_calls"]) == (record["noop_pass"], 0)
        assert len(json.loads(row["grade"])["checks"]) == record["n_assertions"]


async def test_resumed_trials_end_as_uninterrupted_ones_do(real_checkout, tmp_path):
    ids = suite(real_checkout).task_ids[::10]
    package = find_package(real_checkout)
    turns = {task: [[call] for call in CallMaker(package, task, 2).calls("limited_zapier", 40)] for task in ids}
    replay = write_recordings(tmp_path / "replay.jsonl", turns)

    async def run(out, **behaviour):
        options = {"tasks": list(ids), "toolset": "limited_zapier"}
        behaviour = Behaviour(replay=replay, **behaviour)
        rows = await run_against(behaviour, real_checkout, tmp_path / out, options, repeats=1, concurrency=len(ids))
        assert not any(row["restarts"] for row in rows)
        return {row["task_id"]: (row["reward"], row["grade"], row["messages"]) for row in rows}

    whole = await run("whole")
    assert len(whole) == len(ids)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run("cut", latency=1), 35)
    # A trial that began again would now show this other first call.
    write_recordings(replay, {task: [[("other", "{}")], *calls[1:]] for task, calls in turns.items()})
    assert await run("cut") == whole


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

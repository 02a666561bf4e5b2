"""All 507 tasks, over HTTP and through Ray, against upstream's verdicts. docs/thinkingbox.md has the command."""

import asyncio
import json
import os
import signal
import subprocess
from collections import defaultdict
from hashlib import sha256
from pathlib import Path

import pytest

from rollmill.results import Run
from rollmill.simulator import Behaviour
from rollmill.simulator.server import Simulator
from rollmill_tasks.loader import load_suite, resolve_ref
from tests.perf.harness import ROLLMILL, sweep_for
from tests.tasks.thinkingbox.mutations import KINDS, recordings

CHECKOUT = os.environ.get("THINKINGBOX_DATA")
UPSTREAM_PYTHON = os.environ.get("THINKINGBOX_PYTHON")
OPTIONS = {"path": CHECKOUT, "framework": os.environ.get("THINKINGBOX_FRAMEWORK")}

pytestmark = [
    pytest.mark.skipif(not CHECKOUT, reason="needs a checkout of thinkingbox-data in $THINKINGBOX_DATA"),
    pytest.mark.timeout(3600),
]


class Watching(Simulator):
    """Keeps each trial's first request, and all that the user and the judge were asked."""

    def __init__(self, behaviour):
        super().__init__([resolve_ref("thinkingbox", OPTIONS)], behaviour)
        self.first_requests, self.asked = {}, defaultdict(list)

    async def think(self, request):
        trial, body = request.trial, request.body
        messages = [{"role": message.role, "content": message.content} for message in body.messages]
        if trial.role != "agent":
            self.asked[trial.task_id, trial.repeat, trial.role].append(messages)
        elif not (request.turn or trial.repeat):
            self.first_requests[trial.task_id] = json.loads(request.content)
        await super().think(request)


async def run(simulator, folder, repeats, interrupt_after_calls=None):
    """The rows by task and repeat. An interrupted run is killed outright, and then resumed."""
    async with simulator.listen() as base_url:
        sweep = sweep_for({"use": "thinkingbox", **OPTIONS}, base_url, repeats=repeats, concurrency=500, workers=2)
        (folder / "sweep.json").write_text(json.dumps(sweep))
        command = [*ROLLMILL, "run", folder / "sweep.json", "--out", folder / "run"]
        if interrupt_after_calls:
            process = await asyncio.create_subprocess_exec(*command)
            while simulator.stats.calls < interrupt_after_calls and process.returncode is None:
                await asyncio.sleep(0.05)
            process.kill()
            assert await process.wait() == -signal.SIGKILL
        assert await (await asyncio.create_subprocess_exec(*command)).wait() == 0
    rows = Run(folder / "run").trials.to_table().to_pylist()
    assert len(rows) == 507 * repeats
    return {(row["task_id"], row["repeat"]): row for row in rows}


def state_hash(row):
    return json.loads(row["grade"])["checks"][0]["detail"]


async def test_golden_calls_pass(tmp_path):
    rows = await run(Watching(Behaviour(mistakes=0)), tmp_path, 1)
    assert all(row["passed"] and not row["tool_errors"] for row in rows.values())


async def test_doing_nothing_gives_upstreams_verdicts(benchmark_data, tmp_path):
    expected = json.loads((benchmark_data("thinkingbox") / "expected.json").read_text())
    rows = await run(Watching(Behaviour(do_nothing=True)), tmp_path, 1)
    assert {task_id: (row["domain"], row["passed"]) for (task_id, _), row in rows.items()} == {
        task_id: (task["domain"], task["noop_passes"]) for task_id, task in expected.items()
    }


@pytest.fixture(scope="module")
def mutated(tmp_path_factory):
    """The mutated conversations' file, and what upstream's own code makes of each."""
    if not UPSTREAM_PYTHON:
        pytest.skip("needs a Python with upstream installed in $THINKINGBOX_PYTHON")
    folder = tmp_path_factory.mktemp("mutated")
    replay, results = folder / "replay.jsonl", folder / "upstream.jsonl"
    suite = load_suite(resolve_ref("thinkingbox", OPTIONS))
    replay.write_text("".join(json.dumps(each) + "\n" for each in recordings(suite)))
    subprocess.run([UPSTREAM_PYTHON, Path(__file__).with_name("oracle.py"), CHECKOUT, replay, results], check=True)
    return replay, {
        (each["task_id"], each["trial"]): each for each in map(json.loads, results.read_text().splitlines())
    }


async def test_mutated_conversations_go_as_they_do_upstream(mutated, tmp_path):
    replay, upstream = mutated
    simulator = Watching(Behaviour(replay=replay))
    rows = await run(simulator, tmp_path, len(KINDS))
    assert 0.2 < sum(row["passed"] for row in rows.values()) / len(rows) < 0.8
    for key, row in rows.items():
        theirs = upstream[key]
        assert (row["passed"], row["stop_reason"]) == (theirs["passed"], theirs["stop_reason"]), key
        assert state_hash(row) == theirs["hash"], key
        assert row["passed"] or json.loads(row["grade"])["differences"], key
        seen = [message["content"] for message in json.loads(row["messages"]) if message["role"] in ("tool", "user")]
        seen = seen[:-1] if row["stop_reason"] == "end_turn_tool" else seen  # No model is shown that last result.
        assert [sha256(text.encode()).hexdigest() for text in seen] == theirs["observations"], key
        for role in ("user", "judge"):
            assert simulator.asked[*key, role] == theirs[role], key
        if first := theirs["first_request"]:
            ours = simulator.first_requests[key[0]]
            assert json.dumps(ours["tools"]) == json.dumps(first["tools"]), key
            assert ours["messages"] == first["messages"], key
            assert (ours["temperature"], ours["parallel_tool_calls"]) == (1, first["parallel_tool_calls"])
            assert ours.get("max_completion_tokens", ours.get("max_tokens")) == first["max_completion_tokens"]


async def test_a_killed_and_resumed_run_gives_the_same_verdicts(mutated, tmp_path):
    replay, upstream = mutated
    rows = await run(Watching(Behaviour(replay=replay, latency=0.05)), tmp_path, 2, interrupt_after_calls=3000)
    for key, row in rows.items():
        assert (row["passed"], state_hash(row), row["restarts"]) == (upstream[key]["passed"], upstream[key]["hash"], 0)

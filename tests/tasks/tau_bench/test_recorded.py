"""Against results that upstream's own code produced."""

import gzip
import json
from hashlib import sha256

import pytest

from rollmill_envs.protocol import Ending, TrialContext
from rollmill_tasks.tau_bench import suite


@pytest.fixture
def records(benchmark_data):
    def read(name):
        path = benchmark_data("tau-bench") / name
        with (gzip.open if name.endswith(".gz") else open)(path, "rt", encoding="utf-8") as lines:
            return [json.loads(line) for line in lines]

    return read


@pytest.mark.parametrize(
    ("domain", "split", "count"),
    [("airline", "test", 50), ("retail", "test", 115), ("retail", "dev", 20), ("retail", "train", 500)],
)
def test_solutions_and_doing_nothing(records, domain, split, count):
    expectations = records(f"expected_{domain}_{split}.jsonl")
    bench = suite(domain, split)
    assert len(bench.task_ids) == len(expectations) == count
    for task_id, expected in zip(bench.task_ids, expectations, strict=True):
        episode = bench.episode(task_id)
        assert episode.reward() == expected["noop_reward"]
        task = bench.describe(task_id)
        observations = [episode.step(call.name, call.arguments) for call in task.solution]
        errors = [{"action": index, "text": seen.text} for index, seen in enumerate(observations) if seen.error]
        episode.step("respond", {"content": task.answer})
        assert episode.reward() == 1
        assert errors == expected["golden_errors"]
        assert bool(episode.grade().expected) == expected["changes_db"]
        assert episode.upstream_hash() == expected["gold_hash"]


@pytest.mark.parametrize("domain", ["airline", "retail"])
def test_differential_episodes(records, domain):
    recordings = records(f"differential_{domain}.jsonl.gz")
    assert len(recordings) > 400
    for recorded in recordings:
        episode = suite(domain).episode(0)
        for call in recorded["calls"]:
            seen = episode.step(call["name"], call["kwargs"])
            assert seen.error == (call["kind"] != "ok"), call
            if call["kind"] == "crash":
                assert seen.stop == "tool_crash"
            elif call["kind"] == "exception":  # The wording is Python's, and varies with its version.
                assert seen.text.startswith("Error: ")
            else:
                assert sha256(seen.text.encode()).hexdigest() == call["obs_sha256"], (call, seen)
        assert episode.upstream_hash() == recorded["final_hash"], recorded["episode"]


class RecordedUser:
    def __init__(self, messages):
        self.lines = (message["content"] for message in messages if message["role"] == "user")

    async def complete(self, messages):
        return next(self.lines)


async def test_gpt4o_conversations_replay_to_their_rewards(records):
    recordings = records("airline_gpt4o_replay.jsonl.gz")
    assert len(recordings) == 200
    bench = suite("airline")
    for recorded in recordings:
        messages = recorded["messages"]
        renamed = {mismatch["message_index"]: mismatch["current"] for mismatch in recorded["observation_mismatches"]}
        environment = bench.open(str(recorded["task_index"]), TrialContext(0, RecordedUser(messages)))
        assert (await environment.reset())[1] == messages[:1]
        for index in range(1, len(messages), 2):
            if messages[index].get("tool_calls"):
                function = messages[index]["tool_calls"][0]["function"]
                seen = await environment.call(function["name"], json.loads(function["arguments"]))
            else:
                seen = await environment.respond(messages[index]["content"])
            assert seen.text == renamed.get(index + 1, messages[index + 1]["content"])
        assert (seen.stop or "max_steps") == recorded["termination"]
        grade = await environment.grade(Ending(recorded["termination"], messages))
        assert grade.reward == recorded["recorded_reward"]
        assert environment.database.upstream_hash() == recorded["final_hash"]

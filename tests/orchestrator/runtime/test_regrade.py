import asyncio
import json
import os

import pytest

import rollmill
from rollmill import Suite, Task, call
from rollmill.runtime import audit
from rollmill.runtime.runner import prepare
from rollmill.sweep.load import load_sweep
from rollmill_envs.errors import InputError
from tests.support.command import cli_here
from tests.support.counter import cli, write_sweep

pytestmark = pytest.mark.filterwarnings("ignore::rollmill.api.IncompleteRunWarning")


def columns(run, *names):
    return rollmill.open(run).trials.to_table(columns=["task_id", "repeat", *names]).sort_by(ORDER).to_pylist()


ORDER = [("task_id", "ascending"), ("repeat", "ascending")]
MARK = "if task == 't1': db['marked'] = True"


def test_a_new_grader_scores_stored_trials_and_those_that_the_old_one_crashed_on(tmp_path, model, monkeypatch):
    monkeypatch.setenv("KEY", "only-for-the-first-run")
    settings = {"tool": MARK, "repeats": 2, "endpoint": {"api_key_env": "KEY"}}
    sweep = write_sweep(tmp_path, model, options="grade=lambda db: 1 / ('marked' not in db)", **settings)
    first, second = tmp_path / "first", tmp_path / "second"
    assert rollmill.run(sweep, out=first, quiet=True).trials.count_rows() == 10
    monkeypatch.delenv("KEY")
    calls = model.total

    write_sweep(tmp_path, model, options="grade=lambda db: False, ignore=['marked']", **settings)
    assert cli("regrade", first, "--out", second, "--set", "suite.limit=3").returncode == 0
    assert cli("resume", second, "--set", "suite.limit=6").returncode == 0
    assert model.total == calls
    assert [row["passed"] for row in columns(second, "passed")] == [False] * 12
    kept = ["messages", "input_tokens", "steps", "started_at", "duration_s", "timeline"]
    assert [row for row in columns(second, *kept) if row["task_id"] != "t1"] == columns(first, *kept)
    assert {row["input_tokens"] for row in columns(second, "input_tokens")} == {400}


def test_a_trial_whose_observations_differ_is_refused_and_counted(tmp_path, model):
    rollmill.run(write_sweep(tmp_path, model), out=tmp_path / "first", quiet=True)
    write_sweep(tmp_path, model, tool="if task == 't1': return 'something else'")
    regraded = cli("regrade", tmp_path / "first", "--out", tmp_path / "second")
    assert (regraded.returncode, "5 of 6" in regraded.stderr) == (3, True)
    (error,) = rollmill.open(tmp_path / "second").errors.to_table().to_pylist()
    assert (error["task_id"], error["kind"], "is now 'something else'" in error["error"]) == ("t1", "diverged", True)

    refused = cli_here("regrade", tmp_path / "first", "--out", tmp_path / "third", "--set", "agent.temperature=1")
    assert (refused.returncode, "agent.temperature must stay" in refused.stderr) == (2, True)


async def regrade(sweep, original, out, **overrides):
    launch = prepare(load_sweep(sweep, overrides), out, regrades=rollmill.open(original))
    return await launch.run(None, asyncio.Event(), quiet=True)


async def test_a_regrade_belongs_to_one_run_and_one_grader_and_keeps_what_the_agent_was_told(tmp_path, model):
    first, other, second, third = (tmp_path / name for name in ("first", "other", "second", "third"))
    for out in (first, other):
        rollmill.run(write_sweep(tmp_path / "a", model, options="system='Old.'"), out=out, quiet=True)
    strict = write_sweep(tmp_path / "b", model, options="system='New.', grade=lambda db: False")
    assert (await regrade(strict, first, second, **{"suite.limit": 3})).complete
    for source in (other, second):
        with pytest.raises(InputError, match="the regrade of another run"):
            await regrade(strict, source, second)
    moved = first.rename(tmp_path / "moved")
    assert (await regrade(strict, moved, second)).complete

    plain = write_sweep(tmp_path / "c", model, options="system='New.'")
    with pytest.raises(InputError, match=r"the code of suite counter changed, .* the verdict"):
        await regrade(plain, moved, second)
    assert (await regrade(plain, second, third)).complete
    kept = ["reward", "messages", "started_at"]
    assert columns(third, *kept) == columns(moved, *kept)


async def test_a_regrade_cannot_pass_simulated_trials_off_as_real(tmp_path, model):
    sweep = write_sweep(tmp_path, model, tasks=1)
    await rollmill.run_async(sweep, out=tmp_path / "first", simulate=True, quiet=True)
    with pytest.raises(InputError, match="was simulated"):
        await regrade(sweep, tmp_path / "first", tmp_path / "second")


def test_conversations_with_a_simulated_user_regrade_to_the_same_verdicts(tmp_path, benchmark_data):
    benchmark_data("tau-bench")
    suite = {"use": "tau-bench:airline", "limit": 12, "user_strategy": "verify"}
    sweep = {"suites": [suite], "agent": {"model": "m"}, "run": {"workers": 0}}
    sweep["matrix"] = {"agent.strategy": ["tool-calling", "react"]}
    rollmill.run(load_sweep(sweep), out=tmp_path / "first", simulate=True, quiet=True)
    assert cli("regrade", tmp_path / "first", "--out", tmp_path / "second").returncode == 0
    first, second = (columns(tmp_path / run, "trial_id", "reward", "messages") for run in ("first", "second"))
    assert sorted(map(str, first)) == sorted(map(str, second))


def test_audit_finds_unsolvable_and_free_tasks(tmp_path):
    (tmp_path / "suite.py").write_text(
        """
from rollmill import Suite, Task, call

def put(db, value: int):
    "Store a value."
    print("storing")
    db["t"]["k"]["v"] = value

def suite(wanted: int = 1):
    return Suite("s", state={"t": {"k": {"v": 0}}}, tools=[put], tasks=[
        Task(id="fair", prompt="?", solution=[call("put", value=1)]),
        Task(id="free", prompt="?", solution=[call("put", value=0)]),
        Task(id="unsolvable", prompt="?", solution=[call("put", value=1)], grade=lambda db: wanted == 1),
        Task(id="open", prompt="?", grade=lambda db: 0.5),
    ])
"""
    )
    tasks = json.loads(cli_here("audit", tmp_path / "suite.py", "--set", "wanted=2", "--format", "json").stdout)[
        "tasks"
    ]
    assert [(task["task_id"], task["solution_passes"], task["noop_passes"]) for task in tasks] == [
        ("fair", True, False),
        ("free", True, True),
        ("unsolvable", False, False),
        ("open", None, False),
    ]
    assert tasks[3]["noop_reward"] == 0.5


async def test_audit_shows_graders_the_calls_and_outlasts_a_tool_that_hangs(monkeypatch):
    async def look(db, hang: bool):
        """Look."""
        await asyncio.sleep(1000 * hang)

    def looked(db, messages):
        return any(message.get("tool_calls") for message in messages)

    tasks = [Task(id=str(hang), prompt="?", solution=[call("look", hang=hang)], grade=looked) for hang in (False, True)]
    suite = Suite("s", tools=[look], tasks=tasks)
    assert await audit.audit_task(suite, "False") == audit.TaskAudit("False", True, False, 0)
    monkeypatch.setattr(audit, "_PLAY_S", 0.05)
    assert "did not end" in (await audit.audit_task(suite, "True")).error


def test_audit_finds_the_airline_tasks_that_pass_by_doing_nothing(benchmark_data):
    benchmark_data("tau-bench")
    printed = cli_here("audit", "tau-bench:airline").stdout
    assert "of which 50 pass" in printed and "19 of 50 pass by doing nothing" in printed


@pytest.mark.timeout(3600)
def test_audit_finds_the_one_thinkingbox_task_that_passes_by_doing_nothing():
    path, framework = os.environ.get("THINKINGBOX_DATA"), os.environ.get("THINKINGBOX_FRAMEWORK")
    if not (path and framework):
        pytest.skip("needs ThinkingBox's checkouts in $THINKINGBOX_DATA and $THINKINGBOX_FRAMEWORK")
    printed = cli("audit", "thinkingbox", "--set", f"path={path}", "--set", f"framework={framework}").stdout
    assert "of which 507 pass" in printed and "\n1 of 507 pass by doing nothing" in printed

import asyncio
import json
import shutil
import signal

import pytest

import rollmill
from rollmill.query.status import read_status
from rollmill_envs.errors import InputError
from tests.support.command import cli_here
from tests.support.counter import STEPS, cli, outcomes, start, until, wait_for_the_journal, wait_until, write_sweep

pytestmark = pytest.mark.filterwarnings("ignore::rollmill.api.IncompleteRunWarning")


def run(sweep, out, **overrides):
    return rollmill.run(sweep, out=out, overrides=overrides, quiet=True)


def counts(out):
    (arm,) = read_status(rollmill.open(out)).arms
    return arm.done, arm.failed, arm.left


async def interrupt(sweep, out, model, held):
    """Stop a run once `held` trials wait for their third reply."""
    model.hold = lambda task, turn: turn == 2
    running = asyncio.create_task(rollmill.run_async(sweep, out=out, quiet=True))
    await until(lambda: model.held == held)
    running.cancel()
    await asyncio.wait([running])
    model.hold = lambda task, turn: False


def test_a_finished_run_has_one_shard_no_journal_and_nothing_to_redo(tmp_path, model):
    sweep, out = write_sweep(tmp_path, model, repeats=4), tmp_path / "run"
    for _ in range(2):
        assert run(sweep, out).complete
        assert model.total == 24 * STEPS
    assert len(list((out / "trials").iterdir())) == 1
    assert not [path for path in (out / "journal").rglob("*") if path.is_file()]
    assert {row["reward"] for row in outcomes(out)} == {0, 1}
    assert set(model.calls.values()) == {1}, "each repeat has seeds of its own"


def test_only_the_failed_trial_is_retried_from_its_journal_and_its_attempt_stays_on_record(tmp_path, model):
    sweep, out = write_sweep(tmp_path, model, tasks=3), tmp_path / "run"
    model.status = lambda task, turn: 504 if (task, turn) == ("t1", 2) else 200
    assert not run(sweep, out).complete
    assert counts(out) == (2, 1, 0)
    model.status, before = lambda task, turn: 200, model.total
    result = run(sweep, out)
    assert model.total - before == 2
    assert counts(out) == (3, 0, 0)
    assert result.errors.to_table(columns=["task_id", "kind"]).to_pylist() == [
        {"task_id": "t1", "kind": "agent_endpoint"}
    ]
    assert [(arm.scored, arm.errors) for arm in result.report().arms] == [(3, 0)]
    run(sweep, tmp_path / "clean")
    assert outcomes(out) == outcomes(tmp_path / "clean")


async def test_an_interrupted_trial_repeats_only_the_call_in_flight(tmp_path, model):
    sweep, out = write_sweep(tmp_path, model), tmp_path / "run"
    await interrupt(sweep, out, model, held=6)
    result = await rollmill.run_async(sweep, out=out, quiet=True)
    assert {turn for (_, _, turn), count in model.calls.items() if count > 1} == {2}
    assert result.trials.to_table()["restarts"].to_pylist() == [0] * 6


@pytest.mark.parametrize("suite", [{"tool": "return uuid.uuid4().hex"}, {"options": "replayable=False"}])
async def test_a_trial_that_cannot_replay_restarts_and_is_counted(tmp_path, model, suite):
    sweep, out = write_sweep(tmp_path, model, **suite), tmp_path / "run"
    await interrupt(sweep, out, model, held=6)
    await interrupt(sweep, out, model, held=12)
    result = await rollmill.run_async(sweep, out=out, quiet=True)
    assert {count for (_, _, turn), count in model.calls.items() if turn == 0} == {3}
    assert result.trials.to_table(columns=["restarts", "steps"]).to_pylist() == [{"restarts": 2, "steps": STEPS}] * 6


def test_growing_a_moved_run_does_only_the_new_trials(tmp_path, model):
    run(write_sweep(tmp_path / "a", model, tasks=2), tmp_path / "first")
    out = shutil.move(tmp_path / "first", tmp_path / "moved")
    matrix = {"agent.temperature": [None, 0.5]}
    grown = write_sweep(tmp_path / "b", model, tasks=3, repeats=2, matrix=matrix, run={"concurrency": 2})
    result = run(grown, out, **{"endpoints.local.limits.rpm": 600_000, "endpoints.local.base_url": model.url + "/"})
    assert model.total == 12 * STEPS
    assert [arm.scored for arm in result.report().arms] == [6, 6]
    assert len({row["trial_id"] for row in outcomes(out)}) == 12


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"agent": {"model": "other"}}, "agent.model was 'm' and is now 'other'"),
        ({"agent": {"model": "m", "temperature": 1}}, "agent.temperature was unset"),
        (
            {"tool": "db['totals']['all']['touched'] = True"},
            "the code of suite counter changed, and trial .* the result of add",
        ),
        ({"options": "grade=lambda db: 0.5"}, "rollmill regrade"),
        ({"seed": 1}, "seed was 0 and is now 1"),
    ],
)
def test_a_change_of_meaning_is_refused_with_its_name(tmp_path, model, steady, change, named):
    out = tmp_path / "run"
    run(write_sweep(tmp_path / "a", model, tasks=2), out)
    stored = (out / "run.json").read_bytes()
    with pytest.raises(InputError, match=named):
        run(write_sweep(tmp_path / "b", model, **{"tasks": 2} | change), out)
    assert (model.total, (out / "run.json").read_bytes()) == (2 * STEPS, stored)


def test_a_changed_task_is_named(tmp_path, model, steady):
    run(write_sweep(tmp_path / "a", model), tmp_path / "run")
    sweep, suite = write_sweep(tmp_path / "b", model), tmp_path / "b" / "counter.py"
    suite.write_text(suite.read_text().replace('prompt=f"t{n}"', 'prompt=f"t{n}" + "!" * (n == 4)'))
    with pytest.raises(InputError, match="the prompt of task 't4'"):
        run(sweep, tmp_path / "run")


def test_an_explicit_null_is_no_change(tmp_path, model):
    run(write_sweep(tmp_path, model), tmp_path / "run")
    assert run(write_sweep(tmp_path, model, agent={"model": "m", "temperature": None}), tmp_path / "run").complete
    assert model.total == 6 * STEPS


def test_a_run_that_got_nothing_takes_a_corrected_sweep(tmp_path, model):
    model.status = lambda task, turn: 404
    run(write_sweep(tmp_path, model, agent={"model": "mistyped"}), tmp_path / "run")
    model.status = lambda task, turn: 200
    result = run(write_sweep(tmp_path, model), tmp_path / "run")
    assert (result.complete, result.errors.count_rows()) == (True, 0)


def test_results_survive_a_kill_and_a_failed_resume_and_a_dead_lock_does_not_block(tmp_path, model):
    sweep, out = write_sweep(tmp_path, model, tasks=10), tmp_path / "run"
    model.hold = lambda task, turn: task in ("t8", "t9") and turn == 2
    with start("run", sweep, "--out", out) as first:
        wait_until(lambda: model.held == 2 and counts(out) == (8, 0, 2))
        assert f"Running: process {first.pid}" in cli("status", out).stdout
        second = cli_here("resume", out)
        assert (second.returncode, f"in use by process {first.pid}" in second.stderr) == (2, True)
        wait_for_the_journal(out, model)
        first.kill()
    assert not list((out / "trials").iterdir()), "the results are in the journal alone"
    assert json.loads(cli_here("report", out, "--format", "json").stdout)["arms"][0]["scored"] == 8
    assert "no process is on this run" in cli_here("status", out).stdout

    dying = "import os, rollmill.runtime.launch as launch; launch.open_fleet = lambda *_: os._exit(9)"
    assert cli("resume", out, prelude=dying).returncode == 9
    model.hold, before = lambda task, turn: False, model.total
    assert cli_here("resume", out).returncode == 0
    assert (model.total - before, len(outcomes(out))) == (4, 10)


def test_sigterm_saves_and_says_how_to_resume(tmp_path, model):
    sweep, out = write_sweep(tmp_path, model), tmp_path / "my run"
    model.hold = lambda task, turn: turn == 2
    process = start("run", sweep, "--out", out)
    wait_until(lambda: model.held == 6)
    process.send_signal(signal.SIGTERM)
    assert f"rollmill resume '{out}'" in process.communicate()[1]
    assert process.returncode == 3
    model.hold = lambda task, turn: False
    run(sweep, out)
    assert model.total == 6 * STEPS + 6


def test_a_key_reaches_no_file_and_is_read_afresh(tmp_path, model, monkeypatch):
    tool = "if task == 't0' and 'first' in os.environ['KEY']: raise ConnectionError(os.environ['KEY'])"
    sweep, out = write_sweep(tmp_path, model, tool=tool, endpoint={"api_key_env": "KEY"}), tmp_path / "run"
    monkeypatch.setenv("KEY", "marker-first-0123456789")
    errors = run(sweep, out).errors.to_table().to_pylist()
    assert [error["error"].endswith("[hidden:KEY]") for error in errors] == [True]
    assert "marker" not in str(errors)
    assert not [path for path in out.rglob("*") if path.is_file() and b"marker" in path.read_bytes()]
    monkeypatch.setenv("KEY", "marker-second-0123456789")
    assert run(sweep, out).complete


@pytest.mark.parametrize(
    ("suite", "kind"),
    [
        ({"tool": "if task == 't2': raise SystemExit"}, "environment"),
        ({"tool": "if task == 't2': db['x'] = 1", "options": "grade=lambda db: 1 / ('x' not in db)"}, "grader"),
    ],
)
def test_one_trials_failure_is_an_error_and_never_a_score(tmp_path, model, suite, kind):
    result = run(write_sweep(tmp_path, model, tasks=10, **suite), tmp_path / "run")
    assert result.errors.to_table(columns=["task_id", "kind"]).to_pylist() == [{"task_id": "t2", "kind": kind}]
    assert result.trials.count_rows() == 9


def test_a_tool_that_blocks_does_not_time_its_neighbours_out(tmp_path, model):
    model.latency = 0.1
    tool = "if task == 't0' and db['totals']['all']['sum'] > 2: time.sleep(2)"
    sweep = write_sweep(tmp_path, model, tasks=8, tool=tool, endpoint={"timeouts": {"idle": 1}})
    assert run(sweep, tmp_path / "run").complete


def test_a_tool_past_its_time_is_an_error(tmp_path, model, hanging):
    tool = "while task == 't1' and not Path(__file__).with_name('over').exists(): time.sleep(0.01)"
    model.status = lambda task, turn: (task == "t1" and hanging.set()) or 200
    sweep = write_sweep(tmp_path, model, tasks=2, tool=tool, run={"tool_timeout": 0.1, "concurrency": 1})
    try:
        result = run(sweep, tmp_path / "run")
    finally:
        (tmp_path / "over").touch()
    assert ["run.tool_timeout" in error for error in result.errors.to_table()["error"].to_pylist()] == [True]

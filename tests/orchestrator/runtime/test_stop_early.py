import json
import random
import shutil
from collections import Counter

import pytest
import typer

import rollmill
from rollmill.cli import regrade, resume
from rollmill.query.status import read_status
from rollmill.runtime.schedule import Schedule
from rollmill.runtime.stop_early import StopEarly
from rollmill.store.recovery import Done
from rollmill.sweep.load import load_sweep
from rollmill.sweep.planner import make_plan
from tests.support.counter import cli, serving
from tests.support.function_model import rows, run
from tests.support.quiz import Quizzed, quiz_sweep
from tests.support.synthetic_runs import error, row

ARMS = {"base": "30", "good": "100", "near": "48"}
TASKS, REPEATS = 24, 8


@pytest.fixture
def model():
    with serving(Quizzed()) as served:
        yield served


@pytest.fixture
def sweep(tmp_path, model):
    return quiz_sweep(tmp_path, model, ARMS, repeats=REPEATS, stop_early=True)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with serving(Quizzed()) as model:
        folder = tmp_path_factory.mktemp("undisturbed")
        return run(quiz_sweep(folder, model, ARMS, repeats=REPEATS, stop_early=True), folder / "run")


def stops(result):
    return {cell.arm: cell.stopped_after for cell in result.manifest.cells}


def outcomes(result):
    return [(one["arm"], one["task_id"], one["repeat"], one["passed"]) for one in rows(result)]


def assert_whole(result):
    """Every arm holds exactly its first repeats of every task, and none outlasts the baseline."""
    counts = Counter((one["suite"], one["arm"], one["repeat"]) for one in rows(result))
    cells = result.manifest.cells
    assert counts == {(c.suite, c.arm, repeat): c.tasks for c in cells for repeat in range(c.planned_repeats)}
    assert all(a.planned_repeats >= b.planned_repeats for a in cells if a.baseline for b in cells if a.suite == b.suite)
    assert result.complete


def test_a_stopped_run_is_finished_stays_so_and_can_be_lifted(tmp_path, model, sweep, capsys):
    result = run(sweep, tmp_path / "run")
    assert_whole(result)
    stopped = stops(result)
    assert stopped["good"] == 1 < stopped["near"] == stopped["base"] < REPEATS
    assert len(model.requests) == len(rows(result)) == sum(arm.planned for arm in result.progress().arms)
    assert [(arm.left, arm.stopped_after) for arm in read_status(result).arms] == [(0, n) for n in stopped.values()]
    verdicts = [found.verdict for found in result.report().comparisons]

    resume.command(result.location)
    printed = capsys.readouterr().out
    assert "[STOPPED EARLY]" in printed and "PROVISIONAL" not in printed
    assert f"rollmill resume {result.location} --set stop_early=false" in printed
    assert len(model.requests) == len(rows(result))

    lifted = run(sweep, result.location, overrides={"stop_early": False})
    assert len(model.requests) == len(rows(lifted)) == 3 * TASKS * REPEATS
    assert set(stops(lifted).values()) == {None}
    assert [found.verdict for found in lifted.report().comparisons] == verdicts


def test_budget_stops_change_no_decision(tmp_path, sweep, undisturbed):
    for budget in (0.05, 0.1):
        partial = run(sweep, tmp_path / "run", overrides={"run.budget_usd": budget})
        assert not partial.complete and stops(partial)["near"] is None
    assert outcomes(run(sweep, tmp_path / "run")) == outcomes(undisturbed)


def test_a_kill_right_after_a_decision_finds_its_rows_on_disk(tmp_path, model, sweep, undisturbed):
    die = """
import os
from rollmill.runtime import continuation
write = continuation.write_manifest
def write_and_die(folder, manifest):
    write(folder, manifest)
    if any(cell.stopped_after for cell in manifest.cells):
        os._exit(9)
continuation.write_manifest = write_and_die
"""
    assert cli("run", sweep, "--out", tmp_path / "run", prelude=die).returncode == 9
    killed = rollmill.open(tmp_path / "run")
    assert stops(killed)["good"] == 1 and len(rows(killed)) == 3 * TASKS
    assert outcomes(run(sweep, killed.location)) == outcomes(undisturbed)
    assert len(model.requests) == len(rows(undisturbed))


def test_errors_hold_up_no_arm_and_are_retried_in_a_stopped_one(tmp_path, model, sweep):
    model.is_down = lambda name, task: task == "t3"
    result = run(sweep, tmp_path / "run")
    stopped = stops(result)
    assert stopped["good"] and not result.complete
    model.is_down = lambda name, task: False
    result = run(sweep, result.location)
    assert_whole(result)
    assert stops(result) == stopped


@pytest.mark.parametrize(
    "change",
    [
        {"baseline": "good"},
        {"suite.size": 28},
        {"repeats": 12},
        {"arms.new": {"agent.model": "30", "agent.temperature": 1}},
    ],
    ids=str,
)
def test_a_changed_plan_is_decided_again_and_keeps_every_row(tmp_path, sweep, undisturbed, change):
    before = rollmill.open(shutil.copytree(undisturbed.location, tmp_path / "run"))
    basis, held = before.manifest.cells[0].stop_basis, set(outcomes(before))
    after = run(sweep, before.location, overrides=change)
    assert_whole(after)
    assert held <= set(outcomes(after))
    assert basis not in {cell.stop_basis for cell in after.manifest.cells}


def test_reuse_pays_nothing_and_stops_at_the_same_places(tmp_path, model, sweep):
    old = run(sweep, tmp_path / "old")
    new = run(sweep, tmp_path / "new", reuse=old.location)
    assert stops(new) == stops(old) and new.complete
    assert len(model.requests) == len(rows(old))


def test_a_regrade_decides_by_its_own_grades(tmp_path, model, sweep):
    old = run(sweep, tmp_path / "old")
    regrade.command(old.location, out=str(tmp_path / "same"))
    assert stops(rollmill.open(tmp_path / "same")) == stops(old)
    # Now every reply passes, and one repeat is too few to say that two arms are alike.
    with pytest.raises(typer.Exit):
        regrade.command(old.location, out=str(tmp_path / "lenient"), assignments=["suite.word=sure"])
    assert len(model.requests) == len(rows(old))
    resume.command(str(tmp_path / "lenient"))
    assert_whole(rollmill.open(tmp_path / "lenient"))


def test_suites_stop_apart_and_groups_are_the_samples(tmp_path, model):
    sweep = quiz_sweep(tmp_path, model, {"base": "30", "good": "100"}, repeats=6, stop_early=True)
    use = str(tmp_path / "quiz.py")
    suites = [{"use": use, "name": "single"}, {"use": use, "name": "one family", "family": TASKS}]
    result = run(sweep, tmp_path / "run", overrides={"suites": suites})
    assert_whole(result)
    assert [cell.stopped_after for cell in result.manifest.cells] == [1, 1, None, None]
    assert json.loads(result.report().render("json"))["arms"][0]["saved"] == 5 * TASKS


def play(plan, result_of, order, done=None):
    """The source alone, with trials ending in a random order. Returns every lease."""
    schedule = Schedule(plan, done or {})
    source, live, leases = StopEarly(plan, schedule, schedule, done or {}), [], []
    while source.remaining or live or source.open_ended:
        source.look(source._due())
        while len(live) < 30 and (lease := source.take(lambda cell: True)):
            live.append(lease)
            leases.append(lease)
        if live:
            lease = live.pop(order.randrange(len(live)))
            source.ended(lease, result_of(lease))
    return leases


def plan_of(sweep, **overrides):
    return make_plan(load_sweep(sweep, overrides))


def drawn(lease):
    passed = random.Random(f"{lease.cell} {lease.seed}").random() < (0.3, 1, 0.4)[lease.cell]
    return row("", lease.task_id, lease.repeat, passed)


def test_neither_the_order_of_endings_nor_a_restart_changes_what_runs(sweep):
    first = play(plan_of(sweep), drawn, random.Random(0))
    wanted = sorted(lease.trial_id for lease in first)
    for seed in range(1, 6):
        order = random.Random(seed)
        assert sorted(lease.trial_id for lease in play(plan_of(sweep), drawn, order)) == wanted
        kept, done = [lease for lease in first[: order.randrange(30, len(first))] if order.random() < 0.9], {}
        for cell in {lease.cell for lease in kept}:
            own = [lease for lease in kept if lease.cell == cell]
            done[cell] = Done.of([(lease.task_id, lease.repeat) for lease in own])
            done[cell].passed[:] = [drawn(lease).passed for lease in own]
        assert sorted(lease.trial_id for lease in kept + play(plan_of(sweep), drawn, order, done)) == wanted


def test_an_arm_whose_trials_all_err_is_never_stopped_and_blocks_no_other(sweep):
    plan = plan_of(sweep, repeats=20)
    leases = play(plan, lambda lease: error("", "", 0) if lease.cell == 1 else drawn(lease), random.Random(0))
    taken = Counter(lease.cell for lease in leases)
    assert plan.manifest.cells[1].stopped_after is None and taken[1] < 20 * TASKS
    assert [taken[0], taken[2]] == [plan.manifest.cells[0].planned, plan.manifest.cells[2].planned]

import numpy as np
import pytest

from rollmill.reducer.stopping import Arm, StoppingRule, TaskLabel
from tests.support.known_sweeps import CLEAR, DETECTABLE, EQUAL, SMALL, World, figure, sweep
from tests.support.synthetic_runs import error, relabelled, row, rows_of, stored_run


def test_known_truths_keep_their_verdicts_for_much_less():
    """A slice of `python -m tests.perf.stop_early`, with room for its sampling error."""
    kinds = [EQUAL, EQUAL, SMALL, DETECTABLE, CLEAR, CLEAR, CLEAR]
    results = [sweep(World.draw(seed, interplay=True), kinds, 20) for seed in range(80)]
    assert np.median([result.used for result in results]) < 0.38
    assert figure(results, "same_verdict")[0] > 0.95
    assert min(figure(results, name)[0] for name in ("difference_covered", "rate_covered")) > 0.92
    assert max(figure(results, name)[0] for name in ("equal_called_different", "power_lost")) < 0.15


def stop_of(ours, theirs, tables=None, held=0, ceiling=10):
    """After how many repeats an arm stops, if each repeat goes the same way."""
    task_ids = [str(task) for task in range(len(ours))]
    labels = {task: TaskLabel(tables and tables[int(task)], None) for task in task_ids}
    arm, baseline = Arm(task_ids), Arm(task_ids)
    rule = StoppingRule(baseline, [arm], labels, ceiling)
    while not rule.is_over:
        for repeat in range(max(rule.repeats, held)):
            arm.repeat(repeat)[:], baseline.repeat(repeat)[:] = ours, theirs
        rule.look()
    assert baseline.stopped_after == arm.stopped_after
    return arm.stopped_after


def test_a_verdict_that_hangs_on_trials_without_a_score_stops_nothing():
    baseline = [1] * 20 + [0] * 40
    assert stop_of([1] * 60, baseline) == 1
    assert stop_of([1] * 59 + [np.nan], baseline) == 1
    assert stop_of([1] * 20 + [np.nan] * 40, baseline) is None


def test_tasks_outside_the_headline_score_need_a_verdict_too():
    ours, tables = [1] * 60 + [np.nan] * 10, [None] * 60 + ["simple"] * 10
    assert stop_of(ours, [0] * 70) == 1
    assert stop_of(ours, [0] * 70, tables) is None


def test_an_arm_is_not_stopped_short_of_what_it_holds():
    assert stop_of([1] * 60, [0] * 60, held=4) == 4


def test_a_long_plan_has_twenty_looks():
    assert stop_of([1] * 60, [0] * 60, ceiling=100) == 5


@pytest.fixture
def stopped(tmp_path):
    """Of 8 repeats, `short` has 2 and the others 4. Every arm's later repeats fail."""
    passes = {"base": [4, 2, 2, 1, 0, 2] * 5, "short": [2, 2, 2, 1, 1, 0] * 5, "long": [4, 4, 2, 2, 2, 0] * 5}
    repeats = {"base": 4, "short": 2, "long": 4}
    rows = [one for arm in passes for one in rows_of(arm, passes[arm], repeats[arm], cost_usd=0.5)]
    factors = {"base": {"size": "s"}, "short": {"size": "l"}, "long": {"size": "l"}}
    run = stored_run(tmp_path / "run", rows, [error("short", 0, 2)], factors=factors, repeats=8)
    return relabelled(run, {arm: {"stopped_after": count} for arm, count in repeats.items()})


def test_the_report_pairs_shared_repeats_and_says_what_is_saved_and_lost(stopped):
    report = stopped.report()
    short = report.arms[1]
    assert (short.planned, short.saved, short.errors, short.provisional) == (60, 180, 0, False)
    assert short.pass_hat_k[2] == 0.5
    assert short.pass_hat_k[3] is short.all_pass_tasks is short.cost_per_reliable_task is None
    assert (report.comparisons[0].arm_rate, report.comparisons[0].baseline_rate) == pytest.approx((8 / 12, 9 / 12))
    assert stopped.report(baseline="short").comparisons[0].delta == pytest.approx(1 / 12)
    (warning,) = report.suites[0].warnings
    assert "saved 420 of 720 trials, about $210.00" in warning and "k = 2 for short; k = 4 for base, long" in warning


def test_a_level_weighs_its_arms_alike_however_long_they_ran(stopped):
    _, large = stopped.report(by="size").arms
    assert large.pass_rate == pytest.approx((8 / 12 + 10 / 12) / 2)
    assert (large.scored, large.passes) == (180, 110)


def test_intervals_are_wider_than_those_of_a_plan_of_that_size(tmp_path):
    random = np.random.default_rng(0)
    rows = [row(arm, task, r, random.random() < 0.5) for arm in "ab" for task in range(200) for r in range(3)]
    for one in rows:
        one.metrics = {"same": one.reward, "tenfold": 10 * one.reward}
    planned = stored_run(tmp_path / "run", rows)
    plain = planned.report()
    early = relabelled(planned, {arm: {"repeats": 20, "stopped_after": 3} for arm in "ab"}).report()
    for ours, theirs in ((early.arms[0], plain.arms[0]), (early.comparisons[0], plain.comparisons[0])):
        assert 1.05 < np.ptp(ours.ci95) / np.ptp(theirs.ci95) < 1.25
        assert ours.metrics["same"].ci95 == pytest.approx(ours.ci95)
        assert np.ptp(ours.metrics["tenfold"].ci95) == pytest.approx(10 * np.ptp(ours.ci95), rel=0.06)

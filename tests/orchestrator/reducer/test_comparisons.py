import numpy as np
import pytest
from scipy import stats

from rollmill import InputError
from rollmill.results import Run
from rollmill.store.manifest import CellRecord, Manifest
from rollmill.store.writer import write_run
from tests.support.sweeps import plan_of
from tests.support.synthetic_runs import row, rows_of, stored_run

BASE = [0, 1, 2, 1, 0, 4, 3, 2, 1, 0] * 3
BETTER = [4, 2, 3, 1, 2, 4, 4, 2, 2, 1] * 3


def test_arms_are_paired_by_task_and_corrected_together(tmp_path):
    rows = rows_of("base", BASE, 4) + rows_of("better", BETTER, 4)[::-1] + rows_of("same", BASE, 4)
    run = stored_run(tmp_path, rows)
    better, same = run.report().comparisons
    p_value = stats.ttest_rel(BETTER, BASE).pvalue
    assert (better.delta, better.p_value, better.p_adjusted) == pytest.approx((0.275, p_value, 2 * p_value))
    assert (better.verdict, better.gained_tasks, better.lost) == ("better", ["0", "10", "20"], 0)
    assert (same.verdict, same.p_value) == ("indistinguishable", 1)
    assert same.ci95[0] < 0 < same.ci95[1]
    assert [found.verdict for found in run.report(baseline="better").comparisons] == ["worse", "worse"]


def test_the_detectable_difference_is_found_four_times_in_five(tmp_path):
    (found,) = stored_run(tmp_path, rows_of("a", BASE, 4) + rows_of("b", BETTER, 4)).report().comparisons
    shift = found.detectable / stats.sem(np.subtract(BETTER, BASE) / 4)
    assert stats.nct.sf(stats.t.ppf(0.975, 29), 29, shift) == pytest.approx(0.8, abs=0.02)


def test_tasks_of_one_group_are_one_sample(tmp_path):
    rows = [row(arm, task, 0, arm == "b" and task < 20, group=f"g{task // 20}") for arm in "ab" for task in range(60)]
    report = stored_run(tmp_path, rows).report()
    assert (report.arms[1].samples, report.comparisons[0].verdict) == (3, "indistinguishable")
    assert report.arms[1].ci95[1] > 0.8


def test_an_arm_that_is_behind_gains_nothing_from_its_quick_passes(tmp_path):
    rows = [row(arm, task, repeat, (task + repeat) % 2) for arm in "ab" for task in range(40) for repeat in range(4)]
    finished = [r for r in rows if r.arm == "a" or r.repeat == 0 or r.passed]
    report = stored_run(tmp_path, finished).report()
    assert report.arms[1].pass_rate > 0.8
    (found,) = report.comparisons
    assert (found.delta, found.provisional, found.tasks) == (0, True, 40)


def test_within_the_first_repeat_only_shared_trials_are_compared(tmp_path):
    rows = rows_of("a", [1] * 10, 4) + rows_of("b", [1] * 5, 1)
    (found,) = stored_run(tmp_path, rows).report().comparisons
    assert (found.delta, found.tasks) == (0, 5)


def test_main_effects_are_not_confounded_by_an_excluded_arm(tmp_path):
    levels = {"s0": ("small", "0"), "s1": ("small", "1"), "b0": ("big", "0"), "b1": ("big", "1"), "h0": ("huge", "0")}
    factors = {arm: {"agent.model": model, "agent.temperature": heat} for arm, (model, heat) in levels.items()}
    passes = {"s0": 0, "s1": 0, "b0": 2, "b1": 1, "h0": 4}
    run = stored_run(tmp_path, [r for arm in levels for r in rows_of(arm, [passes[arm]] * 8, 4)], factors=factors)
    assert {effect.arm: effect.delta for effect in run.report().main_effects} == {
        "agent.model=big": 0.375,
        "agent.model=huge": 1,
        "agent.temperature=1": -0.125,
    }
    assert run.report(by="temperature").by == "agent.temperature"
    pooled = run.report(by="agent.model")
    assert [(arm.arm, arm.planned, arm.pass_rate, arm.baseline) for arm in pooled.arms] == [
        ("agent.model=small", 64, 0, True),
        ("agent.model=big", 64, 0.375, False),
        ("agent.model=huge", 32, 1, False),
    ]
    assert [found.arm for found in pooled.comparisons] == ["agent.model=big", "agent.model=huge"]


def _versioned(path, hashes):
    return stored_run(path, [row("a", task, 0, True, task_hash=content) for task, content in enumerate(hashes)])


def test_runs_are_compared_only_on_tasks_with_the_same_content(tmp_path):
    old = _versioned(tmp_path / "old", ["h0", "h1", "h2", "h3", "h4"])
    report = old.report(_versioned(tmp_path / "new", ["h0", "edited", "h2", None, "tau-bench:h"]))
    (found,) = report.comparisons
    assert (found.arm, found.baseline, found.tasks, found.refused_tasks) == ("new/a", "old/a", 4, 1)
    assert "1 of 5 shared tasks, such as 1" in report.suites[0].warnings[0]
    unrelated = old.report(_versioned(tmp_path / "other", "vwxyz"))
    assert not unrelated.comparisons
    assert "Refused" in str(unrelated)


def test_a_suite_factor_may_change_tasks_within_a_run(tmp_path):
    rows = [row(arm, task, 0, True, task_hash=f"{arm}{task}") for arm in "ab" for task in range(3)]
    report = stored_run(tmp_path / "one", rows).report(stored_run(tmp_path / "two", rows))
    assert [found.tasks for found in report.comparisons] == [3, 3, 3]


def test_wrong_choices_are_named(tmp_path):
    run = stored_run(tmp_path, rows_of("small", [1], 1))
    with pytest.raises(InputError, match="Did you mean 'small'"):
        run.report(baseline="smal")
    with pytest.raises(InputError, match="Did you mean 'domain'"):
        run.report(by="domains")
    with pytest.raises(InputError, match="twice"):
        run.report(run)


def test_runs_that_pose_the_same_tasks_otherwise_are_compared(tmp_path):
    def run(name, suites):
        plan = plan_of(tmp_path, suites=suites)
        (cell,), (chosen,) = plan.manifest.cells, plan.selections
        rows = [
            row(cell.arm, task, 0, True, suite=cell.suite, task_hash=chosen.task_hash(task)) for task in chosen.task_ids
        ]
        write_run(tmp_path / name, plan.manifest, rows)
        return Run(tmp_path / name)

    report = run("plain", "./shop.py").report(run("kind", "{use: ./shop.py, tone: kind}"))
    assert [(found.tasks, found.refused_tasks) for found in report.comparisons] == [(5, 0)]
    assert report.suites[0].warnings == ["kind/big and plain/big also differ in the suite's options, system."]
    api, direct, hard = (
        run(f"office{n}", f"{{use: office, limit: 8, {option}}}")
        for n, option in enumerate(["toolset: api", "toolset: direct", "difficulty: hard"])
    )
    assert [(found.arm, found.tasks) for found in api.report(direct, hard).comparisons] == [("office1/big", 8)]


def test_a_regraded_run_is_compared_with_its_original_only(tmp_path):
    def run(name, regraded_id=None):
        rows = [row("a", task, 0, True, task_hash=f"{name}{task}") for task in range(3)]
        cells = [CellRecord(suite=rows[0].suite, arm="a", factors={}, tasks=3, repeats=1)]
        write_run(tmp_path / name, Manifest(name=name, id=name, regraded_id=regraded_id, cells=cells), rows)
        return Run(tmp_path / name)

    report = run("first").report(run("second", "first"), run("third", "second"), run("other", "elsewhere"))
    assert [(found.arm, found.tasks) for found in report.comparisons] == [("second/a", 3), ("third/a", 3)]
    assert "graded twice" in report.suites[0].warnings[0]

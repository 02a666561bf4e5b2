"""Named metrics and tasks' metadata, from a grader to the report and back through an export."""

import csv
import io
import json

import numpy as np
import pytest
from scipy import stats

from rollmill import Grade, InputError
from rollmill.interchange.exporting import Export
from rollmill.interchange.importing import import_files
from rollmill.reducer.metrics import metric_means, scales_of
from rollmill.reducer.tally import TaskScores, with_metrics
from rollmill.results import Run
from rollmill_envs.grading.verdict import as_grade
from tests.support.counter import serving
from tests.support.function_model import FunctionModel, rows, run, sweep_on, write
from tests.support.synthetic_runs import error, journal, row, rows_of, stored_run

SUITE = """
import numpy as np
from rollmill import Grade, Suite, Task

def grade(db, reply, task):
    metrics = {"length": len(reply), "odd": np.bool_(task.metadata["level"] % 2), "absent": None}
    return Grade(1.0, True, metrics=metrics) if task.id == "0" else {"reward": 0.5, **metrics}

def about(n):
    return {"level": np.int64(n), "hard": n > 1, "kind": "sum", "essay": "long " * 50, "rows": [1]}

suite = Suite("s", tasks=[Task(str(n), "x" * (n + 1), grade=grade, metadata=about(n)) for n in range(4)])
"""


def test_metrics_and_short_metadata_reach_the_rows_and_follow_edits(tmp_path, steady):
    with serving(FunctionModel(lambda body: body["messages"][-1]["content"])) as model:
        sweep = sweep_on(model, write(tmp_path / "1", measured=SUITE))
        result = run(sweep, tmp_path / "run")
        assert [dict(one["metrics"]) for one in rows(result)] == [{"length": n + 1, "odd": n % 2} for n in range(4)]
        assert dict(rows(result)[2]["metadata"]) == {"level": "2", "hard": "true", "kind": "sum"}
        cut = [(arm.slice, arm.planned, arm.metrics["length"].mean) for arm in result.report(by="metadata.hard").arms]
        assert cut == [("false", 2, 1.5), ("true", 2, 3.5)]
        with pytest.raises(InputError, match=r"metadata\.level"):
            result.report(by="metadata.levle")

        sweep["suites"] = [write(tmp_path / "2", measured=SUITE.replace("n > 1", "n > 2"))]
        assert [arm.scored for arm in run(sweep, tmp_path / "run").report(by="metadata.hard").arms] == [3, 1]
        sweep["suites"] = [write(tmp_path / "3", measured=SUITE.replace("len(reply)", "2 * len(reply)"))]
        with pytest.raises(InputError, match=r"the metric 'length'.*regrade"):
            run(sweep, tmp_path / "run")
        assert len(model.requests) == 4


@pytest.mark.parametrize(
    "returned",
    [
        {"helpful": 1},
        {"reward": 2},
        {"reward": 1, "why": "good"},
        {"reward": 1, "x": float("nan")},
        {"reward": 1, 3: 1},
        {"reward": 1, "passed": "no"},
        Grade(1, True, metrics={"x": float("inf")}),
        Grade(1, True, metrics=[1]),
    ],
)
def test_what_is_not_a_named_number_is_the_graders_bug(returned):
    with pytest.raises((TypeError, ValueError)):
        as_grade(returned)


def test_a_dict_may_say_whether_it_passed():
    grade = as_grade({"reward": 0.8, "passed": True, "x": 2})
    assert (grade.reward, grade.passed, grade.metrics) == (0.8, True, {"x": 2})


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """The baseline is `b`, and `a` lacks the metrics in task 0."""
    values = np.random.default_rng(0).normal(size=(2, 12, 3)) + 20 * np.arange(12)[:, None] + [[[5]], [[0]]]
    stored = [
        row(arm, task, repeat, (task + repeat + at) % 3 > 0, metadata={"half": str(task // 6)})
        for at, arm in enumerate("ab")
        for task in range(12)
        for repeat in range(3)
    ]
    for one, value in zip(stored[3:], values.ravel().tolist()[3:], strict=True):
        one.metrics, one.cost_usd, one.steps = {"score": value, "same": float(one.passed)}, 0.5, 3
    stored = stored[36:] + stored[:36]
    return stored_run(tmp_path_factory.mktemp("run"), stored, factors={arm: {"f": arm} for arm in "ab"}), values


def test_differences_are_paired_by_task_over_those_that_have_the_metric(measured):
    result, values = measured
    report = result.report()
    ours, theirs = values.mean(axis=2)[:, 1:]
    expected, found = stats.ttest_rel(ours, theirs), report.comparisons[0].metrics["score"]
    assert (found.delta, found.tasks) == (pytest.approx((ours - theirs).mean()), 11)
    assert (*found.ci95, found.p_value) == pytest.approx((*expected.confidence_interval(), expected.pvalue), rel=1e-5)
    assert found.p_adjusted == pytest.approx(2 * found.p_value)
    assert result.report(by="f").comparisons[0].metrics == report.comparisons[0].metrics
    baseline, arm = report.arms
    assert (arm.metrics["score"].mean, arm.metrics["score"].scored) == (pytest.approx(ours.mean()), 33)
    assert baseline.metrics["same"].ci95 == baseline.ci95
    for format in ("table", "md", "latex", "html"):
        assert "33/36" in report.render(format)
    assert float(list(csv.DictReader(io.StringIO(report.render("csv"))))[1]["metric_score_delta"]) == found.delta


@pytest.mark.parametrize("draw", ["normal", "lognormal"])
def test_intervals_cover_the_true_mean(draw):
    random, truth = np.random.default_rng(0), {"normal": 0, "lognormal": np.exp(0.5)}[draw]
    trials, covered = np.zeros(100, with_metrics(["x"])), 0
    trials["task_id"] = np.arange(100) // 2
    for _ in range(1000):
        trials["metrics"]["x"] = getattr(random, draw)(size=50).repeat(2) + random.normal(0, 0.3, 100)
        scores = TaskScores.of(trials)
        low, high = metric_means(scores, scales_of([scores]), False)["x"].ci95
        covered += low <= truth <= high
    assert 910 <= covered <= 980


def test_a_metric_is_of_one_kind_in_all_arms_and_no_interval_has_zero_width(tmp_path):
    levels = {"one": (1, 0), "three": (3, 1e-5), "same": (3, 1e-5)}
    stored = [
        one
        for arm, (words, tiny) in levels.items()
        for one in rows_of(arm, [1] * 40, 3, metrics={"words": words, "tiny": tiny, "fixed": 0.1})
    ]
    report, missed = stored_run(tmp_path, stored).report(baseline="three"), 1 - 0.025 ** (1 / 40)
    one, three, _ = (arm.metrics for arm in report.arms)
    assert (*one["words"].ci95, *three["words"].ci95) == pytest.approx((1, 1 + 2 * missed, 3 - 2 * missed, 3))
    assert one["tiny"].ci95 == pytest.approx((0, 1e-5 * missed)) and "1.00e-05" in report.render(table="metrics")
    fewer, tie = (found.metrics["words"] for found in report.comparisons)
    assert fewer.ci95[0] <= fewer.delta == -2 < fewer.ci95[1] < 0 and fewer.p_value < 1e-9
    assert (*tie.ci95, tie.p_value) == pytest.approx((-2 * missed, 2 * missed, 1))
    for line in (*report.arms, *report.comparisons):
        assert all(metric.ci95[1] - metric.ci95[0] > 1e-7 for metric in line.metrics.values())


def test_slices_that_are_numbers_are_in_order_of_size(tmp_path):
    values = ["-20", "-3", "1e-05", "0.25", "0.5", "4", "37.5", "v2", "v10"]
    stored = [row("a", at, 0, True, metadata={"x": value}) for at, value in enumerate(reversed(values))]
    report = stored_run(tmp_path, [row("a", 99, 0, True), *stored]).report(by="metadata.x")
    assert [arm.slice for arm in report.arms] == [*values, "(none)"]


def test_runs_with_and_without_metrics_go_together_and_the_journal_counts(measured, tmp_path):
    plain = stored_run(tmp_path, rows_of("c", [1] * 12, 1), repeats=2)
    assert [bool(arm.metrics) for arm in measured[0].report(plain).arms] == [True, True, False]
    journal(plain, [row("c", 0, 1, True, metrics={"late": 2.5})])
    assert plain.report().to_dict()["arms"][0]["metrics"] == {
        "late": {"mean": 2.5, "ci95": None, "tasks": 1, "scored": 1}
    }


def test_our_own_jsonl_imports_to_the_same_report(measured, tmp_path):
    lines = list(Export(measured[0], "jsonl").text())
    (tmp_path / "run.jsonl").write_text("".join(lines[36:] + lines[:36]))
    import_files([tmp_path / "run.jsonl"], tmp_path / "back")
    for by in (None, "metadata.half"):
        before, after = (one.report(by=by).to_dict() for one in (measured[0], Run(tmp_path / "back")))
        for report in (before, after):
            report["arms"] = sorted(({**arm, "run": ""} for arm in report["arms"]), key=lambda arm: arm["arm"])
        rounded = [
            json.loads(json.dumps(one), parse_float=lambda text: round(float(text), 8)) for one in (before, after)
        ]
        assert [rounded[0][part] for part in ("arms", "comparisons")] == [
            rounded[1][part] for part in ("arms", "comparisons")
        ]


def test_an_error_in_our_jsonl_stays_an_error_and_a_missing_score_is_refused(tmp_path):
    result = stored_run(tmp_path / "run", [row("a", 0, 0, True)], [error("a", 1, 0)], simulated=True)
    (path,) = Export(result, "jsonl").save(tmp_path / "run.jsonl")
    import_files([path], tmp_path / "back")
    (arm,) = Run(tmp_path / "back").report().arms
    assert (arm.scored, arm.error_kinds) == (1, {"agent_endpoint": 1})
    path.write_text(path.read_text().replace('"503"', "null"))
    with pytest.raises(InputError, match="line 2"):
        import_files([path], tmp_path / "again")

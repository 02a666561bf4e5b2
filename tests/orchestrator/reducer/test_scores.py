from pathlib import Path

import pyarrow.parquet as pq
import pytest

from rollmill import InputError
from rollmill.reducer import scan
from rollmill.results import Run
from rollmill.store.manifest import CellRecord, Manifest
from rollmill.store.schema import BULKY
from rollmill.store.writer import write_run
from tests.support.synthetic_runs import error, row, rows_of, stored_run


@pytest.mark.parametrize(
    ("total", "reliable", "per_reliable_task"), [(869.80, 128, "6.80"), (1720.60, 231, "7.45"), (1880.77, 241, "7.80")]
)
def test_thinkingbox_published_costs(tmp_path, total, reliable, per_reliable_task):
    others, left = 507 - reliable, 6810 - 20 * reliable
    passes = [20] * reliable + [left // others + (task < left % others) for task in range(others)]
    report = stored_run(tmp_path, rows_of("a", passes, 20, cost_usd=total / 10140)).report()
    (arm,) = report.arms
    assert (arm.all_pass_tasks, f"{arm.cost_per_reliable_task:.2f}") == (reliable, per_reliable_task)
    assert f"${per_reliable_task}" in str(report)
    if reliable == 241:
        assert (round(arm.pass_rate, 4), round(arm.cost_per_success, 3)) == (0.6716, 0.276)


def test_errors_are_neither_failures_nor_hidden(tmp_path):
    errors = [error("a", task, 0) for task in range(10) for _ in range(2)]
    run = stored_run(tmp_path, [row("a", 0, 0, True)], errors)
    (arm,) = run.report().arms
    assert (arm.planned, arm.scored, arm.errors, arm.pass_rate, arm.pass_rate_floor) == (10, 1, 9, 1, 0.1)
    assert all(text in str(run.report()) for text in ("1/10", "0.100", "PROVISIONAL", "agent_endpoint (9)"))
    assert not run.complete
    assert "1 of 10" in repr(run)


def test_a_metric_is_undefined_without_enough_results(tmp_path):
    (arm,) = stored_run(tmp_path, [row("a", 0, 0, True)], repeats=3).report().to_dict()["arms"]
    assert arm["pass_at_k"] == arm["pass_hat_k"] == {"1": 1, "2": None, "3": None}
    assert arm["all_pass_tasks"] == 0


def test_rates_are_means_of_task_means(tmp_path):
    rows = [*rows_of("a", [3], 3), row("a", 1, 0, False, reward=0.5)]
    (arm,) = stored_run(tmp_path, rows).report().arms
    assert (arm.pass_rate, arm.mean_reward) == (0.5, 0.75)


@pytest.mark.parametrize("by", [None, "domain", "policy_version", "size"])
@pytest.mark.parametrize("errors", [[], [error("a", 0, 0)]])
def test_a_run_without_results_reports_in_every_format(tmp_path, errors, by):
    cells = [CellRecord(suite="shop", arm=arm, factors={"size": arm}, tasks=3, repeats=2) for arm in "ab"]
    write_run(tmp_path, Manifest(name="empty", cells=cells), [], errors)
    report = Run(tmp_path).report(by=by)
    assert [(arm.scored, arm.pass_rate, arm.ci95) for arm in report.arms] == [(0, None, None)] * 2
    assert sum(arm.errors for arm in report.arms) == len(errors)
    assert not report.comparisons
    assert all("shop" in report.render(format) for format in ("table", "json", "csv", "md", "latex"))


def test_a_partly_known_cost_gives_no_total(tmp_path):
    report = stored_run(tmp_path, [row("a", 0, 0, True, cost_usd=2.0), row("a", 1, 0, True)]).report()
    (arm,) = report.arms
    assert (arm.cost_usd, arm.cost_per_success, arm.cost_per_trial, arm.priced) == (None, None, 2, 1)
    assert "only 1 of 2" in str(report)


def test_pareto_frontier(tmp_path):
    arms = {"cheap": (1, 1.0), "twin": (1, 1.0), "poor": (0, 1.0), "dear": (1, 2.0), "best": (2, 3.0), "x": (2, None)}
    rows = [r for arm, (passes, cost) in arms.items() for r in rows_of(arm, [passes], 2, cost_usd=cost)]
    assert [arm.pareto for arm in stored_run(tmp_path, rows).report().arms] == [True, True, False, False, True, None]


def test_failures_models_and_recovery(tmp_path):
    wrong = {"failure": "wrong_update", "difference_kinds": ["wrong_value"], "difference_fields": ["orders.status"]}
    rows = [
        row("a", 0, 0, True, model="m-1", tool_faults=2, error_tools=["harmless"]),
        row("a", 1, 0, False, model="m-2", tool_faults=1, **wrong),
        row("a", 2, 0, False, model="m-2", stop_reason="max_steps", **wrong),
        row("a", 3, 0, False, failure="unrepaired_tool_error", error_tools=["refund"]),
    ]
    report = stored_run(tmp_path, rows).report()
    (arm,) = report.to_dict()["arms"]
    assert arm["failures"] == {
        "count": 3,
        "signatures": {"wrong_update": 2, "unrepaired_tool_error": 1},
        "differences": {"wrong_value": 2},
        "silent": 1,
        "fields": {"orders.status": 2},
        "tools": {"refund": 1},
    }
    assert (arm["faulted"], arm["recovery_rate"]) == (2, 0.5)
    assert "several models: m-2 (2), m-1 (1)" in str(report)


def test_an_aside_domain_leaves_the_headline_only_when_mixed(tmp_path):
    easy = [row("a", f"s{task}", 0, True, domain="simple") for task in range(3)]
    hard = [row("a", task, 0, task == 0, domain="sales") for task in range(4)]
    mixed = stored_run(tmp_path / "mixed", easy + hard, aside_domains=["simple"])
    assert [(arm.suite, arm.planned, arm.pass_rate) for arm in mixed.report().arms] == [
        ("shop", 4, 0.25),
        ("shop (simple)", 3, 1),
    ]
    assert mixed.complete
    assert [(arm.suite, arm.slice) for arm in mixed.report(by="domain").arms] == [("shop", "sales"), ("shop", "simple")]
    (alone,) = stored_run(tmp_path / "alone", easy, aside_domains=["simple"]).report().arms
    assert (alone.suite, alone.planned) == ("shop", 3)


def test_a_feed_gives_a_learning_curve_in_the_order_of_versions(tmp_path):
    rows = [row("a", 0, 4 * v + r, r < v // 3, policy_version=v) for v in (10, 2, 3) for r in range(4)]
    run = stored_run(tmp_path, rows, kind="feed", tasks=100, repeats=4)
    curve = [(arm.slice, arm.planned, arm.pass_rate) for arm in run.report(by="policy_version").arms]
    assert curve == [("2", 4, 0), ("3", 4, 0.25), ("10", 4, 0.75)]
    assert not run.report().arms[0].provisional


def test_grid(tmp_path):
    rows = rows_of("a", [2, 0], 2, domain="d") + rows_of("b", [1], 2, domain="d") + rows_of("a", [1], 1, suite="other")
    grid = stored_run(tmp_path, rows, [error("b", "lost", 1)]).report().grid("shop")
    assert (grid.task_ids, grid.domains) == (["0", "1", "lost"], ["d", "d", None])
    assert grid.passes.tolist() == [[2, 1], [0, 0], [0, 0]]
    assert grid.scored.tolist() == [[2, 2], [2, 0], [0, 0]]
    assert grid.errors.tolist() == [[0, 0], [0, 0], [0, 1]]


def test_the_size_of_batches_changes_nothing(tmp_path, monkeypatch):
    rows = [
        row(arm, task, repeat, (task + repeat) % 3, steps=task or None, group=f"g{task % 5}", model=arm)
        for repeat in range(3)
        for task in range(11)
        for arm in "ab"
    ]
    run = stored_run(tmp_path, rows[:-3], [error("a", 10, 2), error("a", 0, 0)])
    whole = run.report().to_dict()
    monkeypatch.setattr(scan, "BATCH_ROWS", 7)
    assert run.report().to_dict() == whole


def test_rows_of_an_arm_that_is_no_longer_planned_are_counted(tmp_path):
    cells = [CellRecord(suite="shop", arm="a", factors={}, tasks=1, repeats=1)]
    write_run(tmp_path, Manifest(name="n", cells=cells), rows_of("gone", [1, 1], 1) + rows_of("a", [0], 1))
    report = Run(tmp_path).report()
    assert [arm.scored for arm in report.arms] == [1]
    assert "2 trials" in report.suites[0].warnings[0]


def _spoil(run_directory, columns):
    (shard,) = Path(run_directory, "trials").iterdir()
    data, group = bytearray(shard.read_bytes()), pq.read_metadata(shard).row_group(0)
    for column in map(group.column, range(group.num_columns)):
        if column.path_in_schema in columns:
            start = column.dictionary_page_offset or column.data_page_offset
            data[start : start + column.total_compressed_size] = b"\xff" * column.total_compressed_size
    shard.chmod(0o600)
    shard.write_bytes(data)


def test_transcripts_are_not_read_and_damage_elsewhere_is_named(tmp_path):
    run = stored_run(tmp_path, rows_of("a", [1, 0], 1))
    _spoil(tmp_path, BULKY)
    assert run.report().arms[0].pass_rate == 0.5
    _spoil(tmp_path, {"passed"})
    with pytest.raises(InputError, match=r"\.parquet.*resume"):
        run.report()


def test_a_shard_from_before_a_column_existed_is_read(tmp_path):
    run = stored_run(tmp_path, rows_of("a", [1, 0], 1))
    (shard,) = (tmp_path / "trials").iterdir()
    older = pq.read_table(shard).drop_columns(["tool_faults", "error_tools", "group"])
    shard.unlink()
    pq.write_table(older, shard)
    assert run.report().arms[0].pass_rate == 0.5

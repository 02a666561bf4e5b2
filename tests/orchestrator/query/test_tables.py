"""The views of a run, through real Parquet."""

import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollmill.query.tables import open_tables
from rollmill.store import shards
from rollmill_envs.errors import InputError
from tests.support.synthetic_runs import damage, error, journal, relabelled, row, rows_of, stored_run


def ask(run, sql, *parameters):
    with open_tables(run) as tables:
        return [tuple(found.values()) for found in tables.rows(sql, parameters)]


def test_the_latest_error_is_the_last_stored_attempt_of_a_trial_with_no_row(tmp_path):
    attempts = [error("a", task, 0, started_at=9.0) for task in range(4)] + [error("a", 1, 0, kind="crash")]
    run = stored_run(tmp_path, [row("a", 0, 0, True)], attempts)
    journal(run, [row("a", 3, 0, True)], [error("a", 2, 0, kind="grader", started_at=1.0)])
    for prefix in ("", "stored_"):
        assert ask(run, f"SELECT task_id, kind FROM {prefix}latest_errors") == [("1", "crash"), ("2", "grader")]
        assert ask(run, f"SELECT task_id FROM {prefix}trials") == [("0",), ("3",)]
        assert ask(run, f"SELECT count(*) FROM {prefix}errors") == [(6,)]
        for view, dataset in (("trials", run.trials), ("errors", run.errors), ("latest_errors", run.errors)):
            assert [name for name, *_ in ask(run, f"DESCRIBE {prefix}{view}")] == dataset.schema.names


def test_the_views_follow_the_current_sweep_and_the_stored_ones_do_not(tmp_path):
    rows = [*rows_of("a", [2, 2, 2], 2, domain="old", group="g"), *rows_of("b", [2], 2)]
    run = stored_run(tmp_path, rows, [error("a", 3, 0), error("a", 3, 1), error("b", 3, 0)])
    tasks = {"0": {"domain": "new", "task_hash": "h"}, "1": {"dropped": True}, "3": {"domain": "late"}}
    run = relabelled(run, {"a": {"arm": "it's", "factors": {"x": "1"}, "repeats": 1}}, tasks)
    columns = 'arm, factors, task_id, repeat, domain, "group", task_hash'
    assert ask(run, f"SELECT {columns} FROM trials WHERE arm = ? ORDER BY task_id", "it's") == [
        ("it's", {"x": "1"}, "0", 0, "new", None, "h"),
        ("it's", {"x": "1"}, "2", 0, "old", "g", None),
    ]
    assert ask(run, "SELECT count(*) FROM trials") == [(2,)]
    for view in ("errors", "latest_errors"):
        assert ask(run, f"SELECT {columns} FROM {view}") == [("it's", {"x": "1"}, "3", 0, "late", None, None)]
    assert ask(run, "SELECT arm, domain FROM stored_trials") == [("a", "old")] * 6 + [("b", None)] * 2
    assert ask(run, "SELECT count(*) FROM stored_latest_errors") == [(3,)]


@pytest.mark.parametrize(("kind", "counted"), [("sweep", 1), ("regrade", 1), ("feed", 3), ("import", 3)])
def test_only_a_plan_limits_the_repeats(tmp_path, kind, counted):
    run = stored_run(tmp_path, rows_of("a", [3], 3), kind=kind, repeats=1)
    assert ask(run, "SELECT count(*) FROM trials") == [(counted,)]


def test_shards_of_format_1_read_whole_and_errors_take_their_tasks_labels(tmp_path):
    rows = [row("b", 0, 0, True, domain="d", group="g"), row("a", 1, 0, True, suite="other", domain="x")]
    run = stored_run(tmp_path, rows, [error("a", 0, 0), error("a", 1, 0)])
    for table, absent in (("trials", ["record", "traceback"]), ("errors", ["record", "domain", "group", "task_hash"])):
        (shard,) = (tmp_path / table).iterdir()
        pq.write_table(pq.read_table(shard).drop_columns(absent), shard)
    assert ask(run, "SELECT record, traceback FROM trials") == [(None, None)] * 2
    assert ask(run, "SELECT count(*) FROM stored_errors WHERE record IS NULL") == [(2,)]
    assert ask(run, 'SELECT task_id, domain, "group" FROM latest_errors') == [("0", "d", "g"), ("1", None, None)]


def test_one_flipped_bit_is_named_by_the_queries_that_read_it(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_ROW_GROUP_BYTES", 1)
    run = stored_run(tmp_path, rows_of("a", [1, 1, 1], 1))
    (shard,) = (tmp_path / "trials").iterdir()
    damage(shard, "messages", row_group=1)
    with pytest.raises(InputError, match=f"shard trials/{shard.name} .* is damaged .*`rollmill resume`"):
        ask(run, "SELECT messages FROM trials")
    assert ask(run, "SELECT count(passed) FROM trials") == [(3,)]
    assert ask(run, "SELECT messages FROM trials WHERE trial_id = ?", "shop/a/2/0") == [("[]",)]


def test_queries_may_overlap_in_any_thread_and_see_the_run_as_it_was_opened(tmp_path):
    run = stored_run(tmp_path, rows_of("a", [1] * 600, 1))
    with open_tables(run) as tables, ThreadPoolExecutor(1) as other:
        journal(run, [row("a", 600, 0, True)])
        rows = tables.rows("SELECT task_id, messages FROM stored_trials")
        first = other.submit(next, rows).result()
        assert list(tables.rows("SELECT count(*) AS n FROM trials")) == [{"n": 600}]
        assert [found["task_id"] for found in (first, *rows)] == [str(task) for task in range(600)]


@pytest.mark.parametrize("view", ["trials", "stored_latest_errors", "latest_errors"])
def test_transcripts_are_streamed(tmp_path, monkeypatch, view):
    monkeypatch.setattr(shards, "_ROW_GROUP_BYTES", 1 << 20)
    text = random.Random(0).randbytes(5000).hex().encode()
    rows = [row("a", task, 0, True, messages=text) for task in range(8000)]
    run = stored_run(tmp_path, rows, [error("a", task, 1, messages=text) for task in range(8000)])
    read, original = [], pq.ParquetFile.read_row_groups

    def counting(self, groups, columns, **options):
        table = original(self, groups, columns, **options)
        read.append(len(table) if "messages" in columns else 0)
        return table

    monkeypatch.setattr(pq.ParquetFile, "read_row_groups", counting)
    with open_tables(run) as tables:
        seen = 0
        for batch in tables.batches(f"SELECT * FROM {view}"):
            seen += len(batch)
            assert sum(read) - seen < 4000 and pa.total_allocated_bytes() < 60 << 20
    assert seen == 8000


def test_ctrl_c_during_a_query_is_a_keyboard_interrupt(tmp_path):
    with open_tables(stored_run(tmp_path, [row("a", 0, 0, True)])) as tables, pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        list(tables.rows("SELECT sum(hash(range)) FROM range(100000000000)"))

import gzip
import json
import os
import subprocess

import pytest

from rollmill import InputError
from rollmill.interchange.exporting import Export
from rollmill.interchange.importing import import_files
from rollmill.results import Run
from rollmill.store.reader import StoredRun
from tests.support.synthetic_runs import error, relabelled, row, rows_of, stored_run

CALL = {"id": "c1", "type": "function", "function": {"name": "refund", "arguments": '{"order": "o1"}'}}
CHAT = [
    {"role": "system", "content": "# Retail agent policy"},
    {"role": "user", "content": "Refund o1, s'il vous plaît."},
    {"role": "assistant", "content": "One moment.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "name": "refund", "content": "ok"},
    {"role": "assistant", "content": "Done."},
]


def tau(task_id, reward, trial=0, **info):
    return {"task_id": task_id, "reward": reward, "trial": trial, "info": info, "traj": CHAT}


def bench(model, *tasks, **summary):
    return {"meta": {"model": model, "toolset": "api"}, "summary": summary, "tasks": list(tasks)}


def imported(folder, files, **options):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    import_files([folder / name for name in files], folder / "imported", **options)
    return Run(folder / "imported")


def coverage(run):
    return [(arm.suite, arm.arm, arm.passes, arm.scored, arm.errors, arm.planned) for arm in run.report().arms]


def test_two_real_automationbench_exports_cannot_be_told_apart(benchmark_data, tmp_path):
    import_files(sorted((benchmark_data("automationbench") / "exports").glob("*.json")), tmp_path)
    report = Run(tmp_path).report()
    assert [(arm.arm, arm.passes, arm.scored) for arm in report.arms] == [
        ("Qwen3.6-27B", 58, 600),
        ("gemma-4-31B-it", 61, 600),
    ]
    assert "cannot be told apart" in str(report)


def test_tau_benchs_published_row_can_be_read_off_the_table(benchmark_data, tmp_path):
    with gzip.open(benchmark_data("tau-bench") / "airline_gpt4o_replay.jsonl.gz") as file:
        trials = [json.loads(line) for line in file]
    entries = [tau(t["task_index"], t["recorded_reward"], t["trial"]) | {"traj": t["messages"]} for t in trials]
    text = str(imported(tmp_path, {"gpt-4o-airline.json": entries}).report())
    cells = next(line for line in text.splitlines() if line.startswith("gpt-4o")).split()
    assert text.startswith("tau-bench:airline")
    assert [cells[2], *cells[4:7]] == ["0.420", "0.273", "0.220", "0.200"]


@pytest.mark.skipif(not os.environ.get("ROLLMILL_TB"), reason="needs ThinkingBox's `tb` command in $ROLLMILL_TB")
def test_thinkingbox_reads_our_export_and_agrees(tmp_path):
    columns = {"messages": json.dumps(CHAT).encode(), "input_tokens": 9, "output_tokens": 5, "duration_s": 1.5}
    run = stored_run(tmp_path, rows_of("a", [0, 1, 7, 13, 19, 20], 20, **columns))
    command = [os.environ["ROLLMILL_TB"], "agg", "-f", "json"]
    lines = "".join(Export(run, "thinkingbox").text())
    theirs = json.loads(subprocess.run(command, input=lines, capture_output=True, text=True, check=True).stdout)
    (ours,) = run.report().arms
    metrics, sizes = theirs["metrics"], (1, 5, 10, 20)
    assert metrics["mean_pass"] == pytest.approx(ours.pass_rate)
    assert dict(metrics["unbiased_pass_at_k"]) == pytest.approx({k: ours.pass_at_k[k] for k in sizes})
    assert dict(metrics["pass_power_k"]) == pytest.approx({k: ours.thinkingbox_pass_hat_k[k] for k in sizes})


@pytest.mark.parametrize("to", ["tau-bench", "thinkingbox", "automationbench"])
def test_an_export_imports_to_the_same_results(tmp_path, to):
    columns = {"messages": json.dumps(CHAT).encode(), "cost_usd": 0.25, "simulated": True, "task_hash": "h"}
    rows = rows_of("=1+1", [2, 1], 2, **columns) + rows_of("../a|b", [0, 2], 2, **columns)[:-1]
    errors = [error("../a|b", 1, 1, simulated=True)] * 2 + [error("=1+1", 0, 0, simulated=True)]
    run = stored_run(tmp_path / "run", rows, errors, simulated=True)
    export = Export(run, to)
    files = export.save(tmp_path / "out")
    assert ({file.parent for file in files}, export.missing, export.errors) == ({tmp_path / "out"}, 1, 1)
    import_files(files, tmp_path / "again")
    again = Run(tmp_path / "again")
    assert coverage(again) == coverage(run)
    assert again.report().comparisons == run.report().comparisons
    assert [(arm.simulated, arm.cost_usd) for arm in again.report().arms] == [(True, 1), (True, 0.75)]
    assert json.loads(again.trials.to_table()["messages"][0].as_py()) == CHAT


def test_arms_are_never_mixed_in_one_file_and_no_file_is_replaced(tmp_path):
    run = stored_run(tmp_path / "run", rows_of("a", [1], 1) + rows_of("b", [0], 1))
    with pytest.raises(InputError, match="--arm b"):
        Export(run, "tau-bench").text()
    assert [entry["reward"] for entry in json.loads("".join(Export(run, "tau-bench", arm="b").text()))] == [0]
    with pytest.raises(InputError, match="already exists"):
        Export(run, "jsonl").save(tmp_path / "run" / "run.json")


def test_jsonl_has_qitos_fields_and_no_score_for_an_error(tmp_path):
    run = stored_run(tmp_path, [row("a", "t", 0, True, steps=3, duration_s=1.5)], [error("a", "t", 1)])
    names = ["task_id", "trial", "env", "reward", "success", "stop_reason", "steps", "latency_seconds"]
    assert [[json.loads(line)[name] for name in names] for line in Export(run, "jsonl").text()] == [
        ["t", 0, "shop", 1, True, "finished", 3, 1.5],
        ["t", 1, "shop", None, None, "error", None, None],
    ]


def test_tau_bench_file_names_give_arms_and_crashes_become_errors(tmp_path):
    name = "{}-gpt-4o-0.0_range_0--1_user-gpt-4o-mini-llm_{}.json".format
    files = {
        name("tool-calling", "0101"): [tau(0, 1), tau(1, 0, error="503")],
        name("tool-calling", "0102"): [tau(0, 0), tau(1, 1)],
        name("react", "0103"): [tau(0, 1), tau(1, 1)],
    }
    assert coverage(imported(tmp_path, files)) == [
        ("tau-bench:retail", "gpt-4o,strategy=tool-calling", 2, 3, 1, 4),
        ("tau-bench:retail", "gpt-4o,strategy=react", 2, 2, 0, 2),
    ]


def test_automationbench_aborts_become_errors_and_simple_stays_aside(tmp_path):
    flat = [{"role": "assistant", "tool_calls": [{"id": "c1", **CALL["function"]}]}]
    tasks = [
        {"name": "hr.retried", "score": 0.5, "passed": False, "errors": ["429"], "messages": flat},
        {"name": "hr.down", "score": 0, "passed": False, "errors": ["503"]},
        {"name": "hr.cut", "score": 0.2, "passed": False},
        {"name": "simple.easy", "score": 1, "passed": True},
    ]
    run = imported(tmp_path, {"a.json": bench("m", *tasks, aborted_tasks=["hr.cut"])})
    assert coverage(run) == [("automationbench", "m", 0, 1, 2, 3), ("automationbench (simple)", "m", 1, 1, 0, 1)]
    assert json.loads(run.trials.to_table()["messages"][0].as_py())[0]["tool_calls"] == [CALL]


def test_thinkingbox_files_as_people_save_them(tmp_path):
    said = [{"T": "Text", "role": "assistant", "content": "half a pair: \ud83d"}]
    trial = {"uid": "f.py:t", "messages": said, "metadata": {"repetition": 0, "scenario": "external_booking_v1"}}
    lines = [trial | {"is_system_error": True}, trial | {"test_result": {"result": True, "reward": 1}}]
    text = "\r\n\r\n".join(map(json.dumps, lines)).encode("utf-8-sig")
    files = {"big/out.jsonl": text, "small/out.jsonl": text}
    run = imported(tmp_path, files)
    assert coverage(run) == [("thinkingbox", "big/out", 1, 1, 0, 1), ("thinkingbox", "small/out", 1, 1, 0, 1)]
    assert run.report(by="domain").arms[0].slice == "travel"
    renamed = imported(tmp_path / "renamed", {"a": text, "b": text + b"\n"}, arm="mine", suite="own")
    assert coverage(renamed) == [("own", "mine", 2, 2, 0, 2)]


def columns_of(run, *names):
    return [tuple(trial[name] for name in names) for trial in run.trials.to_table().to_pylist()]


def test_what_a_tau_bench_file_does_not_say_is_null(tmp_path):
    react = [
        {"role": "user", "content": "I work in retail."},
        {"role": "assistant", "content": 'Action:\n{"name": "refund", "arguments": {}}'},
        {"role": "user", "content": "API output: ok"},
    ]
    talk = [{"role": "assistant", "content": "No."}, {"role": "user", "content": "###STOP###"}]
    entries = [tau(0, 1) | {"traj": react}, tau(1, 0) | {"traj": talk}, tau(2, 0, reward_info=None) | {"traj": []}]
    run = imported(tmp_path, {"react-gpt-4o-airline.json": entries})
    assert columns_of(run, "tool_calls", "stop_reason", "domain", "factors") == [
        (None, None, None, []),
        (0, "user_stop", None, []),
        (None, "max_steps", None, []),
    ]
    assert coverage(run) == [("tau-bench:airline", "react-gpt-4o", 1, 3, 0, 3)]


def test_files_with_different_simulated_users_are_not_repeats(tmp_path):
    name = "act-m-0.0_range_0--1_user-u-{}_0101.json".format
    assert len(coverage(imported(tmp_path, {name("llm"): [tau(0, 1)], name("react"): [tau(0, 0)]}))) == 2


def test_missing_counts_and_endings_are_null(tmp_path):
    line = {"uid": "t", "messages": [], "test_result": {"result": True}, "usage": [{"input_tokens": 5}]}
    task = {"name": "t", "score": 1, "passed": True, "steps": 60, "model_time_s": 2}
    run = imported(tmp_path, {"a.jsonl": line, "b.json": bench("m", task)})
    names = ("input_tokens", "output_tokens", "cached_tokens", "stop_reason", "duration_s")
    assert set(columns_of(run, *names)) == {(5, None, None, None, None), (None,) * 5}
    assert "thinkingbox" in str(run.report())


ONE_TASK = {"name": "t", "score": 1, "passed": True}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.json": b""}, "a.json: is empty"),
        ({"a.json": []}, "has no results"),
        ({"a.json": {"results": []}}, "is not tau-bench's"),
        ({"a.json": b"\x1f\x8b\x08"}, "Unpack it"),
        ({"a.json": b"[" * 100_000}, "nested too deeply"),
        ({"a.json": b'[\n{"task_id": 0,'}, "line 2, column 15"),
        ({"a.jsonl": b'{"uid": "t", "messages": []}\n{"uid": "u", "mess'}, "line 2"),
        ({"a.json": [tau(0, 1), tau(1, float("nan"))]}, r"result 2.*reward"),
        ({"a.json": [tau(0, 7)]}, r"<= 1.*reward"),
        ({"a.json": [tau(0.0, "1"), tau(1, "nan")]}, r"result 2.*reward"),
        ({"a.json": [tau("\ud83d", 1)]}, "a.json"),
        ({"a.json": bench("m", ONE_TASK), "b.json": bench("m", ONE_TASK)}, "count twice"),
        ({"a.json": [tau(0, 1, task="old")], "b.json": [tau(0, 1, task="new")]}, "task 0 differs"),
    ],
)
def test_bad_files_are_named_and_leave_nothing_behind(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        imported(tmp_path, files)
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize("to", ["tau-bench", "thinkingbox", "automationbench"])
def test_interleaved_arms_get_their_own_ascii_files(tmp_path, to):
    said = [{"role": "assistant", "content": 'café 🦜 日本語 "\\u00e9"\n'}]
    messages = json.dumps(said, ensure_ascii=False).encode()
    rows = [row(arm, task, 0, arm == "é", messages=messages) for task in range(300) for arm in ("a", "é", "c")]
    stored_run(tmp_path / "run", rows, [error("c", 300, 0)])
    files = Export(StoredRun(tmp_path / "run"), to).save(tmp_path / "files")
    for path, arm in zip(files, ("a", "é", "c"), strict=True):
        assert path.read_bytes().isascii()
        import_files([path], tmp_path / arm)
        back = Run(tmp_path / arm)
        trials = back.trials.to_table().to_pylist()
        assert [(t["arm"], t["task_id"]) for t in trials] == [(arm, str(task)) for task in range(300)]
        assert json.loads(trials[-1]["messages"]) == said
        assert back.errors.count_rows() == (arm == "c")
    assert sorted((tmp_path / "files").iterdir()) == files


def test_an_export_follows_the_current_sweep_and_has_each_trials_latest_error(tmp_path):
    attempts = [error("a", 2, 0, started_at=5.0), error("a", 2, 0, kind="crash", error="killed")]
    run = stored_run(tmp_path, rows_of("a", [1, 1], 1) + rows_of("b", [1], 1), attempts)
    run = relabelled(run, {"a": {"arm": "big"}}, {"0": {"dropped": True}, "1": {"domain": "new"}})
    lines = map(json.loads, Export(run, "jsonl", arm="big").text())
    found = [(line["arm"], line["task_id"], line["domain"], line["error"]) for line in lines]
    assert found == [("big", "1", "new", None), ("big", "2", None, "killed")]

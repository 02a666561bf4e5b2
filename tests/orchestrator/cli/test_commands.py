"""The commands as a user meets them. Most run in this process, to spare an interpreter's start each."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys

import pytest

import rollmill
from rollmill.cli import COMMANDS, demo
from tests.perf.harness import ROLLMILL, ROOT
from tests.support.sweeps import write_sweep
from tests.support.synthetic_runs import damage, error, relabelled, row, rows_of, stored_run

IN_PROCESS = ("--set", "run.workers=0")


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_loads_and_the_manual_lists_its_options(cli, name):
    code, out, _ = cli(name, *["get"] * (name == "data"), "--help")
    assert (code, out.startswith(f"Usage: rollmill {name}")) == (0, True)
    (row,) = re.findall(rf"^\| \[`{name}\b.*", (ROOT / "docs/commands.md").read_text(), re.MULTILINE)
    option = re.compile(r"--[a-z-]+")
    assert {*option.findall(row), "--help"} == set(option.findall(out))


def test_a_closed_pipe_is_not_reported_as_a_bug():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as output:
        ended = subprocess.run([*ROLLMILL, "--help"], stdout=output, stderr=subprocess.PIPE)
    assert (ended.returncode, ended.stderr) == (141, b"")


def test_help_and_suite_files_import_nothing_heavy():
    script = (
        "import atexit, sys, rollmill, rollmill.cli\n"
        "atexit.register(lambda: print(*sys.modules))\n"
        "rollmill.Suite, rollmill.Task, rollmill.call\n"
        "rollmill.cli.main()"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script, "run", "--help"], capture_output=True, text=True, check=True
    )
    assert "--dry-run" in printed.stdout
    assert not {"ray", "pyarrow", "aiohttp", "rich", "rollmill.sweep"} & set(printed.stdout.splitlines()[-1].split())


def test_every_public_name_loads():
    assert all(getattr(rollmill, name) for name in rollmill.__all__)
    assert not hasattr(rollmill, "Suit")


def test_from_init_through_a_moved_and_grown_run_to_one_trial(cli, tmp_path, monkeypatch):
    assert cli("init", "project").code == 0
    assert cli("init", "project").code == 2
    code, out, err = cli("run", "project/sweep.yaml", "--simulate", "--repeats", 2, *IN_PROCESS)
    assert (code, "temperature=0.7" in out, "simulated" in out.lower()) == (0, True, True)
    assert "scored=48" in err
    assert "scored=" not in out

    shutil.move("runs/simulated/starter", moved := tmp_path / "moved")
    monkeypatch.chdir("/")
    assert cli("resume", moved, "--set", "repeats=3").code == 0
    rows = rollmill.open(moved).trials.to_table().to_pylist()
    assert len(rows) == len({row["trial_id"] for row in rows}) == 72
    changed = cli("resume", moved, "--set", "simulate=false")
    assert (changed.code, "simulated" in changed.err) == (2, True)

    wrong = next(row for row in rows if row["difference_kinds"])
    shown = cli("show", moved, wrong["trial_id"][:10].upper()).out
    for part in (wrong["trial_id"], "(simulated)", "\nuser\n", "Differences from the expected state", "Failed"):
        assert part in shown
    assert "failed: " in cli("show", moved).out
    assert "several ids" in cli("show", moved, "").err
    assert cli("show", moved, "zz").code == 2


def test_a_dry_run_writes_nothing_and_prices_the_sweep(cli, tmp_path):
    price = ("--set", "models.big.price={input: 1, output: 2}", "--set", "endpoints.local.limits.rpm=60")
    code, out, _ = cli("run", write_sweep(tmp_path), "--dry-run", "--repeats", 1000, *price)
    assert code == 0
    # One solution call, half as many again in detours and a last reply, at one call a second.
    for part in ("5,000 trials", "12,500 calls", "Cost: about $", "3:28:20, set by the rpm of local"):
        assert part in out
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("url", "wanted"),
    [
        ("http://127.0.0.1:1/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://api.openai.com/v1", True),
    ],
)
def test_a_providers_key_is_wanted_for_its_own_host_only(cli, monkeypatch, url, wanted):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    code, _, err = cli("run", "starter", "--model", "gpt-4o", "--base-url", url, "--dry-run")
    assert (code, "OPENAI_API_KEY is not set" in err) == ((2, True) if wanted else (0, False))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "gone.yaml"], "gone.yaml: no such file"),
        (["run", "starter"], "agent.model: is required"),
        (["run", "starter", "--simulate", "--set", "repeats"], "KEY=VALUE"),
        (["run", "starter", "--simulate", "--set", "agent.temp=1"], "Did you mean"),
        (["run", "starter", "--simulate", "--set", "suite.colour=red"], "no suite in the sweep has this option"),
        (["resume", "nowhere"], "is not a run"),
        (["audit", "sweep.yaml"], "one suite, not a sweep file"),
        (["rnu"], "Did you mean 'run'"),
    ],
)
def test_bad_input_exits_with_2(cli, arguments, message):
    code, out, err = cli(*arguments)
    assert (code, out) == (2, "")
    assert message in err


def test_errors_leave_work_and_can_be_shown(cli, tmp_path):
    sweep = write_sweep(tmp_path, "run: {workers: 0}", suites="[{use: ./broken.py, limit: 1}]")
    (tmp_path / "broken.py").write_text(
        (tmp_path / "shop.py").read_text().replace('return "Refunded', 'raise ConnectionError("down \\x1b[2J")  #')
    )
    code, _, err = cli("run", sweep, "--simulate", "--repeats", 4, "--out", "a run")
    assert (code, "rollmill resume 'a run'" in err) == (3, True)
    trial_id = rollmill.open("a run").errors.to_table()["trial_id"][0].as_py()
    shown = cli("show", "a run", trial_id).out
    assert "Attempt 1 ended in an error" in shown
    assert "down \\x1b[2J" in shown
    assert "\x1b" not in shown + err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_prints_the_resume_command(tmp_path, number):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/v1"
        arguments = ["run", "starter", "--model", "m", "--base-url", url, "--out", "it's here", *IN_PROCESS]
        command = [sys.executable, "-m", "rollmill", *arguments]
        with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process, silent.accept()[0]:
            process.send_signal(number)
            err = process.communicate(timeout=60)[1]
    assert process.returncode == 3
    assert shlex.split(err.splitlines()[-1]) == ["rollmill", "resume", "it's here"]


def test_a_signal_while_the_suite_loads(tmp_path):
    (tmp_path / "slow.py").write_text("import time\nprint('loading', flush=True)\ntime.sleep(60)")
    command = [sys.executable, "-m", "rollmill", "run", "slow.py", "--simulate"]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        assert process.stdout.readline() == "loading\n"
        process.terminate()
        printed = process.communicate(timeout=60)[0]
    assert (process.returncode, "To resume" in printed, "Traceback" in printed) == (3, True, False)


def test_the_demo_ends_with_a_table_and_a_command_that_works(cli, monkeypatch):
    monkeypatch.setitem(demo._SWEEP, "run", {"workers": 0})
    code, out, err = cli("demo")
    assert (code, "simulated" in out.lower()) == (0, True)
    rates = [arm["pass_rate"] for arm in rollmill.open("runs/simulated/demo").report().to_dict()["arms"]]
    assert max(rates) - min(rates) > 0.15
    suggested = next(line for line in err.splitlines() if "rollmill show" in line)
    assert "Failed" in cli(*shlex.split(suggested, comments=True)[1:]).out


def test_a_dry_run_names_a_solution_that_fails(cli, tmp_path):
    write_sweep(tmp_path)
    shop = tmp_path / "shop.py"
    shop.write_text(shop.read_text().replace('order_id="o1"', 'order_id="o9"'))
    code, _, err = cli("run", "sweep.yaml", "--dry-run")
    assert (code, "The solution of task 1 fails at call 1, refund" in err) == (2, True)


def test_a_report_does_not_import_pandas(tmp_path):
    stored_run(tmp_path / "run", rows_of("a", [1], 1))
    (tmp_path / "pandas.py").write_text("raise SystemExit('imported')")
    ended = subprocess.run([sys.executable, "-m", "rollmill", "report", "run"], cwd=tmp_path, capture_output=True)
    assert (ended.returncode, b"pass@1" in ended.stdout) == (0, True)


def test_show_finds_a_trial_in_any_row_group(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("rollmill.store.shards._ROW_GROUP_BYTES", 1000)
    stored_run(tmp_path / "run", rows_of("a", [1] * 9, 1))
    for task in (0, 5, 8):
        assert f"task {task}, arm a" in cli("show", "run", f"shop/a/{task}").out


def test_show_lists_a_crash_of_the_agent_first_and_prints_its_traceback(cli, tmp_path):
    crashed = row("a", "last", 0, False, stop_reason="agent_error", traceback="KeyError: 'plan'")
    stored_run(tmp_path / "run", [*rows_of("a", [0] * 30, 1), crashed])
    assert "failed: agent_error" in cli("show", "run").out.splitlines()[1]
    assert "20 of 31 failed trials" in cli("show", "run").out
    assert "Traceback\n  KeyError: 'plan'" in cli("show", "run", "shop/a/last").out


def test_show_and_sql_follow_the_current_sweep(cli, tmp_path):
    attempts = [error("a", 1, 0, started_at=5.0), error("a", 1, 0, kind="crash")]
    relabelled(stored_run(tmp_path / "run", [row("a", 0, 0, 1), row("b", 0, 0, 0)], attempts), {"a": {"arm": "big"}})
    assert cli("show", "run").out.split()[5:] == ["shop/a/1/0", "shop", "big", "1", "error:", "crash"]
    shown = cli("show", "run", "shop/a/1").out
    assert "arm big" in shown and "Attempt 2 ended in an error: crash" in shown
    assert "counts in no score" in cli("show", "run", "shop/b").out
    views = sorted(prefix + name for prefix in ("", "stored_") for name in ("trials", "errors", "latest_errors"))
    assert cli("sql", "run", "SHOW TABLES", "-f", "csv").out.split() == ["name", *views]
    assert cli("sql", "run", "SELECT arm FROM trials", "-f", "csv").out.split() == ["arm", "big"]
    assert cli("sql", "run", "COPY trials TO 'all.csv'").code == 0 and (tmp_path / "all.csv").exists()


def test_only_sql_reads_the_record(cli, tmp_path):
    stored_run(tmp_path / "run", [row("a", 0, 0, False, record=b"events")], [error("a", 1, 0, record=b"events")])
    for shard in (tmp_path / "run").glob("*/*.parquet"):
        damage(shard, "record")
    for command, *rest in (["report"], ["status"], ["show"], ["show", "shop/a/0"], ["show", "shop/a/1"]):
        assert cli(command, "run", *rest).code == 0
    for format in ("tau-bench", "thinkingbox", "automationbench", "jsonl"):
        assert cli("export", "run", "--to", format).code == 0
    code, _, err = cli("sql", "run", "SELECT record FROM trials")
    assert (code, "is damaged" in err) == (2, True)

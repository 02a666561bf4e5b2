"""A suite's code may change its process, and people may change the run's lock, without harm to the run."""

import os
import shutil

import pytest

import rollmill
from rollmill.store.folder import LocalFolder
from rollmill.store.lock import lock_for
from rollmill.store.writer import claim
from rollmill.sweep.load import load_sweep
from rollmill_envs.errors import InputError
from tests.support.counter import cli, outcomes, write_sweep


def prepend(folder, text):
    (suite := folder / "counter.py").write_text(f"{text}\n{suite.read_text()}")


@pytest.mark.parametrize("workers", [0, 1])
def test_what_the_import_made_serves_tools_in_every_process(tmp_path, model, workers):
    tool = "return f'{decimal.getcontext().prec} digits, {connection.execute(\"select 7\").fetchone()[0]}'"
    sweep = write_sweep(tmp_path, model, tasks=10, tool=tool, run={"workers": workers})
    prepend(
        tmp_path, "import decimal, sqlite3\ndecimal.getcontext().prec = 9\nconnection = sqlite3.connect(':memory:')"
    )
    assert cli("run", sweep, "--out", tmp_path / "run").returncode == 0
    assert [row["messages"].count("9 digits, 7") for row in outcomes(tmp_path / "run")] == [3] * 10


@pytest.mark.parametrize("workers", [0, 1])
def test_the_warning_about_a_slow_tool_is_not_captured_by_that_tool(tmp_path, model, workers):
    tool = "with redirect_stdout(io.StringIO()), redirect_stderr(sys.stdout): time.sleep(0.03)"
    sweep = write_sweep(tmp_path, model, tasks=8, tool=tool, run={"workers": workers})
    prepend(tmp_path, "import io, sys\nfrom contextlib import redirect_stderr, redirect_stdout")
    prepend(tmp_path, "from rollmill_envs.blocking import delays\ndelays._WINDOW_S = 0.1")
    assert cli("run", sweep, "--out", tmp_path / "run").stderr.count("add holds up other trials") == 1


def test_a_sweep_can_declare_its_tools_parallel(tmp_path, model):
    sweep = write_sweep(tmp_path, model, tasks=2, tool="both.wait()", run={"parallel_tools": True})
    prepend(tmp_path, "import threading\nboth = threading.Barrier(2, timeout=30)")
    assert [row["tool_errors"] for row in rollmill.run(sweep, out=tmp_path / "run").trials.to_table().to_pylist()] == [
        0,
        0,
    ]


@pytest.mark.parametrize(
    "tool",
    [
        "timer = threading.Timer(3600, print); timer.daemon = False; timer.start()",
        "ThreadPoolExecutor().submit(time.sleep, 3600)",
        "return asyncio.wait_for(asyncio.to_thread(time.sleep, 3600), 0.01)",
    ],
)
def test_a_thread_that_a_tool_leaves_does_not_keep_the_command_alive(tmp_path, model, tool):
    sweep = write_sweep(tmp_path, model, tasks=1, tool=tool)
    prepend(tmp_path, "import asyncio, threading\nfrom concurrent.futures import ThreadPoolExecutor")
    assert cli("run", sweep, "--out", tmp_path / "run").returncode == (3 if "wait_for" in tool else 0)


@pytest.mark.parametrize("at_import", [False, True])
def test_chdir_redirects_neither_the_run_nor_its_resume(tmp_path, model, at_import):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    leave = f"import os; os.chdir({str(elsewhere)!r})"
    write_sweep(tmp_path, model, tool=leave)
    prepend(tmp_path, leave * at_import)
    model.status = lambda task, turn: 400 if (task, turn) == ("t0", 2) else 200
    first = cli("run", "sweep.yaml", "--out", "run", "--set", "suite.limit=4", cwd=tmp_path)
    assert first.returncode == 3 and first.stderr.endswith("rollmill resume run\n") and "counter" in first.stdout
    model.status = lambda task, turn: 200
    assert cli("resume", "run", "--set", "suite.limit=6", cwd=tmp_path).returncode == 0
    assert len(outcomes(tmp_path / "run")) == 6 and not os.listdir(elsewhere)


def test_a_tools_chdir_does_not_outlast_the_run(tmp_path, model, monkeypatch):
    write_sweep(tmp_path, model, tasks=1, tool="os.chdir('/')")
    monkeypatch.chdir(tmp_path)
    assert rollmill.run("sweep.yaml", out="run", quiet=True).complete
    assert tmp_path.samefile(".")


def test_removing_the_lock_lets_no_second_writer_in(tmp_path):
    folder = LocalFolder(str(tmp_path))
    with claim(folder) as lock:
        (tmp_path / "lock").unlink()
        with pytest.raises(InputError, match="in use"), claim(folder):
            pass
        lock.confirm()
        assert lock_for(folder).holder().pid == os.getpid()
    with claim(folder):
        pass


def test_a_writer_whose_directory_was_replaced_writes_no_more(tmp_path):
    folder = LocalFolder(str(tmp_path / "run"))
    with claim(folder) as first:
        shutil.rmtree(folder.root)
        with claim(folder) as second:
            second.confirm()
            with pytest.raises(OSError, match="lock was removed"):
                first.confirm()


def test_an_override_that_is_nested_too_deeply_is_refused(tmp_path, model):
    with pytest.raises(InputError, match="levels deep"):
        load_sweep(write_sweep(tmp_path, model), {"agent.extra_body" + ".a" * 3000: 1})

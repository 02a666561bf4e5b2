"""Whole runs of a suite that has a database, a folder and resources."""

import json
import shutil
import signal
from collections import Counter
from pathlib import Path

import pytest

from rollmill import InputError
from rollmill.cli.transcript import trial_lines
from rollmill.cluster.packing import bundle_of
from rollmill.runtime import coordinator
from rollmill.runtime.audit import audit_task
from rollmill.serve.episodes import Episodes
from rollmill.sweep.load import load_sweep
from rollmill.sweep.planner import make_plan
from rollmill_envs.disk import fixture
from rollmill_tasks.loader import load_suite
from rollmill_workers.host import worker
from tests.support.counter import outcomes, start, wait_until, write_sweep
from tests.support.disk import everything_in, make_database, make_folder
from tests.support.episodes import play
from tests.support.function_model import rows, run

pytestmark = pytest.mark.usefixtures("scratch_home")

SUITE = '''
import asyncio
from contextlib import asynccontextmanager
from pathlib import Path
from rollmill import Folder, Sqlite, Suite, Task, call

HERE = Path(__file__).parent

def note(word):
    with open(HERE / "resources.log", "a") as log:
        print(word, file=log)

@asynccontextmanager
async def connect(task):
    note("open")
    yield task.id
    while (HERE / "hold").exists():
        note("waiting")
        await asyncio.sleep(0.01)
    note("close")

def add(db, task: str, amount: int) -> list:
    """Add to the total."""
    db["shop"].execute("UPDATE totals SET sum = sum + ?", (amount,))
    with open(db["repo"] / "notes.txt", "a") as notes:
        print(amount, file=notes)
    return [db["shop"].execute("SELECT sum FROM totals").fetchone(), db["repo"] / "notes.txt", db.resources]

suite = Suite(
    name="disk",
    state={"shop": Sqlite("data/shop.db"), "repo": Folder("data/repo")},
    tools=[add],
    resources=connect,
    tasks=[Task(f"t{n}", f"t{n}", solution=[call("add", task="", amount=1)] * 3) for n in range(2)],
)
'''


def write(folder, model, **sweep):
    path = write_sweep(folder, model, **sweep)
    (folder / "counter.py").write_text(SUITE)
    make_folder(folder / "data/repo", {"notes.txt": "notes\n", ".hidden/run.sh": "true"})
    make_database(
        folder / "data/shop.db", "CREATE TABLE totals (id PRIMARY KEY, sum); INSERT INTO totals VALUES (1, 0)"
    )
    return str(path)


def noted(folder):
    log = folder / "resources.log"
    return Counter(log.read_text().split() if log.exists() else ())


def all_closed(folder):
    return noted(folder)["open"] == noted(folder)["close"] > 0


def test_a_killed_run_resumes_to_the_same_rows_and_leaves_nothing(tmp_path, model, scratch_home):
    sweep, out = write(tmp_path, model, repeats=8), tmp_path / "run"
    before = everything_in(tmp_path / "data")
    model.hold = lambda task, turn: turn == 2
    with start("run", sweep, "--out", out) as process:
        wait_until(lambda: model.held == 16 or process.poll())
        process.send_signal(signal.SIGKILL)
    assert len(list(scratch_home.glob("rollmill-scratch-*/*"))) == 16
    model.hold = lambda task, turn: False
    (tmp_path / "resources.log").unlink()
    resumed = run(sweep, out)
    assert not list(scratch_home.glob("rollmill-scratch-*")) and not any(row["restarts"] for row in rows(resumed))
    run(sweep, tmp_path / "whole")
    assert len(outcomes(out)) == 16 and outcomes(out) == outcomes(tmp_path / "whole")

    calls = model.total
    run(sweep, tmp_path / "reused", reuse=out)
    assert model.total == calls and outcomes(tmp_path / "reused") == outcomes(out)
    assert all_closed(tmp_path) and everything_in(tmp_path / "data") == before

    failed = next(row for row in rows(resumed) if not row["passed"])
    assert failed["difference_fields"] == ["repo/notes.txt", "shop.totals.sum"]
    shown = "\n".join(text for text, _ in trial_lines(failed, []))
    assert "shop.totals[1].sum: expected 3, found " in shown and "\n    -1\n" in shown and "\n    +2\n" in shown
    assert json.loads(failed["grade"])["changes"][1]["before"] == "notes\n"

    make_database(tmp_path / "data/shop.db", "UPDATE totals SET sum = 10")
    with pytest.raises(InputError, match="the state of suite disk changed"):
        run(sweep, out)


async def test_a_run_that_is_stopped_waits_for_slow_teardowns(tmp_path, model, monkeypatch):
    monkeypatch.setattr(worker, "_CLOSE_S", 0.01)
    for limit in ("_STOP_S", "_TEARDOWN_S"):
        monkeypatch.setattr(coordinator, limit, 80)
    sweep = load_sweep(write(tmp_path, model))
    episodes = Episodes(sweep, make_plan(sweep))
    exchanged = worker.Worker.exchange

    async def exchange(self, message):
        if self._closing:
            (tmp_path / "hold").unlink()
        return await exchanged(self, message)

    monkeypatch.setattr(worker.Worker, "exchange", exchange)
    async with episodes.running(), episodes.open("t0", 0) as trial:
        await trial.advance()
        (tmp_path / "hold").touch()
    assert not (tmp_path / "hold").exists() and all_closed(tmp_path)


async def test_the_example_is_sound():
    plan = make_plan(load_sweep(Path(__file__).parents[3] / "examples/sqlite_shop/sweep.yaml"))
    suite = plan.selections[0].suite
    audits = [await audit_task(suite, task_id) for task_id in suite.task_ids]
    assert len(audits) == 3 and all(audit.is_sound and audit.solution_passes for audit in audits)


async def test_another_node_gets_the_fixtures_whole(tmp_path, model, monkeypatch):
    monkeypatch.setattr(fixture, "_sent", None)
    monkeypatch.setenv("ROLLMILL_DATA", "")
    sweep, repo = write(home := tmp_path / "driver", model), home / "data/repo"
    (repo / "empty").mkdir()
    (repo / "link").symlink_to(repo / "notes.txt")
    (repo / ".hidden/run.sh").chmod(0o555)
    (repo / "same").hardlink_to(repo / "notes.txt")
    plan = make_plan(load_sweep(sweep))
    identity, bundle = plan.selections[0].suite.identity(), bundle_of(plan, remote=True)
    archive = bundle.pack()
    shutil.rmtree(home)
    (tmp_path / "node").mkdir()
    job = bundle.unpack(archive, tmp_path / "node", plan.job)
    for suite in (load_suite(job.cells[0].source), plan.selections[0].suite):  # From a file, and sent as an object.
        assert suite.identity() == identity
    suite = load_suite(job.cells[0].source)
    assert (await play(suite, suite.task("t0").solution))[1].passed
    assert next((tmp_path / "node").rglob("run.sh")).stat().st_mode & 0o777 == 0o555

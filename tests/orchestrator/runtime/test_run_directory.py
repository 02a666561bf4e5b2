"""Output folders as people really have them, and the run's own small files when they are damaged."""

import os
import subprocess
import sys
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
import pytest

import rollmill
from rollmill.query.status import read_status
from rollmill.store import recorder, shards
from rollmill.store.folder import LocalFolder, open_folder
from rollmill.store.recovery import recover
from rollmill_envs.errors import InputError
from tests.support.counter import STEPS, outcomes, write_sweep
from tests.support.function_model import run

pytestmark = pytest.mark.filterwarnings("ignore::rollmill.api.IncompleteRunWarning")


class Crash(BaseException):
    pass


def crash_at(patch, doomed):
    publish = LocalFolder.publish

    def publish_or_crash(self, name, data, **options):
        if name.startswith(doomed):
            raise Crash
        publish(self, name, data, **options)

    patch.setattr(LocalFolder, "publish", publish_or_crash)


@pytest.mark.parametrize("name", ["tasks.json", "progress.json", "spend.json", "lock", "journal/results-1-0"])
def test_a_file_of_someone_elses_is_never_overwritten(tmp_path, model, name):
    (mine := tmp_path / name).parent.mkdir(exist_ok=True)
    mine.write_text("[1]")
    with pytest.raises(InputError, match=f"{name.split('/')[0]}/? but no run.json"):
        run(write_sweep(tmp_path, model), tmp_path)
    assert (mine.read_text(), model.total) == ("[1]", 0)


@pytest.mark.parametrize("name", [".", "~nobody-at-all", "a=b [1]*? 'é' 50%#", "_hidden"])
def test_any_folder_holds_a_run(tmp_path, model, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert run(write_sweep(tmp_path, model, tasks=1), name).trials.count_rows() == 1


def test_places_that_cannot_hold_a_run_are_refused_and_no_secret_is_repeated(tmp_path, model):
    sweep = write_sweep(tmp_path, model)
    for out in (sweep, sweep / "run", tmp_path / os.fsdecode(b"caf\xe9"), tmp_path / ("x" * 300)):
        with pytest.raises(InputError):
            run(sweep, out)
    with pytest.raises(InputError, match=r"^the run's URL holds credentials"):
        open_folder("s3://user:sec/ret@bucket/run")
    assert model.total == 0


def test_without_its_task_digests_a_run_still_resumes_and_still_refuses_a_changed_task(tmp_path, model, steady):
    run(write_sweep(tmp_path / "a", model, tasks=2), out := tmp_path / "run")
    (out / "tasks.json").write_bytes(b'{"torn')
    sweep, suite = write_sweep(tmp_path / "b", model, tasks=2), tmp_path / "b" / "counter.py"
    suite.write_text(suite.read_text().replace('prompt=f"t{n}"', 'prompt=f"t{n}" + "!" * n'))
    with pytest.raises(InputError, match=r"task 't1'. differs in the opening"):
        run(sweep, out)
    assert run(write_sweep(tmp_path / "c", model, tasks=3), out).complete and model.total == 3 * STEPS


@pytest.mark.parametrize("content", [b"", b"\xff\0", b"nan"])
def test_a_damaged_record_of_spending_is_named(tmp_path, model, content):
    run(sweep := write_sweep(tmp_path, model, tasks=1), out := tmp_path / "run")
    (out / "spend.json").write_bytes(content)
    for attempt in (lambda: run(sweep, out), lambda: read_status(rollmill.open(out))):
        with pytest.raises(InputError, match=r"spend\.json .* is damaged"):
            attempt()


@pytest.mark.parametrize("doomed", ["run.json", "tasks.json"])
def test_a_crash_while_growing_leaves_a_run_that_resumes(tmp_path, model, monkeypatch, doomed):
    old, new = (write_sweep(tmp_path / str(tasks), model, tasks=tasks) for tasks in (1, 2))
    run(old, out := tmp_path / "run")
    with monkeypatch.context() as patch, pytest.raises(Crash):
        crash_at(patch, doomed)
        run(new, out)
    assert run(old if rollmill.open(out).manifest.cells[0].tasks == 1 else new, out).complete


def test_a_changed_task_is_noticed_in_each_variant_of_a_suite(tmp_path, model):
    def variants(folder, prompt):
        sweep = write_sweep(folder, model, matrix={"suite.split": ["dev", "test"]})
        (folder / "counter.py").write_text(
            "from rollmill import Suite, Task\n"
            "def suite(split: str):\n"
            f"    prompt = {{'dev': 'a', 'test': {prompt!r}}}[split]\n"
            "    return Suite('counter', tasks=[Task(id='0', prompt=prompt, solution=[])])\n"
        )
        return sweep

    assert run(variants(tmp_path / "a", "b"), tmp_path / "run").complete
    with pytest.raises(InputError, match="the prompt of task '0'"):
        run(variants(tmp_path / "b", "c"), tmp_path / "run")


def test_a_generated_suite_grows_and_a_refused_change_leaves_the_run_alone(tmp_path, model):
    def generated(**options):
        suite = {"use": "office", "split": "train"} | options
        return write_sweep(tmp_path, model, suites=[suite], agent={"model": "m", "max_steps": 1})

    out = tmp_path / "run"
    for limit in (2, 5):
        assert run(generated(limit=limit), out).complete
    stored = (out / "run.json").read_bytes()
    with pytest.raises(InputError, match="Undo the change"):
        run(generated(limit=9, difficulty="hard"), out)
    assert (model.total, (out / "run.json").read_bytes()) == (5, stored)


def test_a_crash_while_salvaging_a_shard_loses_no_intact_row(tmp_path, model, monkeypatch):
    monkeypatch.setattr(shards, "_ROW_GROUP_BYTES", 1)
    run(sweep := write_sweep(tmp_path, model), out := tmp_path / "run")
    whole, (shard,) = outcomes(out), (out / "trials").iterdir()
    column = pq.read_metadata(shard).row_group(0).column(0)
    data = bytearray(shard.read_bytes())
    data[column.data_page_offset + column.total_compressed_size - 5] ^= 1
    shard.write_bytes(data)
    with monkeypatch.context() as patch, pytest.raises(Crash):
        crash_at(patch, "trials/")
        run(sweep, out)
    assert run(sweep, out).complete
    assert (outcomes(out), model.total) == (whole, 7 * STEPS)


def test_other_tools_read_the_trials_as_they_lie_during_a_run(tmp_path, model, monkeypatch):
    monkeypatch.setattr(recorder, "SHARD_AGES_S", (0,))
    out, seen = tmp_path / "run", []

    def read(task, turn):
        ids = [row["trial_id"] for row in pq.read_table(out / "trials").to_pylist()]
        if ids:
            assert len(duckdb.connect().sql(f"select arm from '{out}/trials/*.parquet'").fetchall()) >= len(ids)
        seen.append(ids)
        return 200

    model.status, model.latency = read, 0.05
    assert run(write_sweep(tmp_path, model, run={"concurrency": 1}), out).complete
    assert seen[0] == [] and seen[-1] and all(len(ids) == len(set(ids)) for ids in seen)


ON_A_SMALL_DISK = """
import os, subprocess, sys, warnings
from pathlib import Path
import rollmill
from rollmill_envs.errors import InputError

sweep, disk = sys.argv[1], Path(sys.argv[2])
def mount(*options):
    subprocess.run(["mount", *options, disk], check=True)
def attempt():
    with warnings.catch_warnings(record=True) as caught:
        try:
            rollmill.run(sweep, out=disk / "run", quiet=True)
        except InputError as error:
            return print(error)
    print(*[w.message for w in caught if "Stopped" in str(w.message)], rollmill.open(disk / "run").trials.count_rows())

mount("-t", "tmpfs", "-o", "size=64k", "tmpfs")
(disk / "ballast").write_bytes(bytes(64 << 10))
attempt()
(disk / "ballast").unlink()
attempt()
attempt()
mount("-o", "remount,ro")
attempt()
mount("-o", "remount,rw,size=8m")
attempt()
"""


def test_a_disk_that_is_really_full_at_the_start_in_a_run_and_at_a_resume(tmp_path, model):
    private = ["unshare", "--map-root-user", "--mount"]
    if sys.platform != "linux" or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace of its own")
    model.latency = 0.02
    sweep = write_sweep(tmp_path, model, tasks=20, tool="return 'x' * 1500", run={"concurrency": 2})
    (disk := tmp_path / "disk").mkdir()
    ran = subprocess.run([*private, sys.executable, "-c", ON_A_SMALL_DISK, sweep, disk], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    start, running, resume, read_only, roomy = ran.stdout.splitlines()
    assert all("No space left on device" in line for line in (start, running, resume)) and "Read-only" in read_only
    kept = running.split()[-1]
    assert int(kept) and f"Stopped with {kept} of 20" in running
    assert roomy == "20" and model.total <= (40 - int(kept)) * STEPS


def test_a_stored_run_of_format_1_opens_whole():
    stored = rollmill.open(Path(__file__).parents[2] / "fixtures" / "run-v1")
    trials = stored.trials.to_table().sort_by("task_id").to_pylist()
    assert [(row["task_id"], row["steps"]) for row in trials] == [("t0", STEPS), ("t2", STEPS), ("t3", STEPS)]
    assert [(arm.done, arm.failed, arm.left) for arm in read_status(stored).arms] == [(3, 1, 1)]
    assert stored.report().arms[0].scored == 3
    assert [len(entries) for entries in recover(stored.folder, 5, pytest.fail).replies.values()] == [2, 2]

import json

import pyarrow.parquet as pq
import pytest
from structlog.testing import capture_logs

import rollmill
from rollmill.store import shards
from rollmill_envs.errors import InputError
from tests.support.counter import STEPS, cli, outcomes, start, wait_until, write_sweep

FILLING_DISK = """
import errno, rollmill.store.folder as folder
room = 12_000
def write(path, mode, data, durable, write=folder._write):
    global room
    write(path, mode, data[:max(room, 0)], durable)
    room -= len(data) * ("progress" not in str(path))  # which is written by the clock
    if room < 0:
        raise OSError(errno.ENOSPC, "No space left on device")
folder._write = write
"""


def resume(sweep, out):
    with capture_logs() as logs:
        assert rollmill.run(sweep, out=out, quiet=True).complete
    return " ".join(log["event"] for log in logs)


def test_a_full_disk_stops_the_run_resumably(tmp_path, model):
    model.latency = 0.05
    sweep, out = write_sweep(tmp_path, model, tasks=12, run={"concurrency": 2}), tmp_path / "run"
    stopped = cli("run", sweep, "--out", out, prelude=FILLING_DISK)
    assert (stopped.returncode, "No space left on device" in stopped.stderr) == (3, True)
    kept, model.latency, before = rollmill.open(out).trials.count_rows(), 0, model.total
    resume(sweep, out)
    assert kept and model.total - before <= (12 - kept) * STEPS and len(outcomes(out)) == 12


def test_a_torn_journal_tail_is_named_and_costs_only_itself(tmp_path, model):
    sweep, out = write_sweep(tmp_path, model, run={"concurrency": 1}), tmp_path / "run"
    model.hold = lambda task, turn: task == "t5"
    with start("run", sweep, "--out", out) as process:
        wait_until(lambda: model.held and rollmill.open(out).trials.count_rows() == 5)
        process.kill()
    (log,) = (out / "journal").glob("results-*")
    log.write_bytes(log.read_bytes()[:-10])
    model.hold = lambda task, turn: False
    assert f"journal/{log.name} has" in resume(sweep, out)
    repeated = {task for (task, _, _), count in model.calls.items() if count > 1}
    assert repeated - {"t4"} == {"t5"}, "the torn row's replies may still have been on file"
    assert len(outcomes(out)) == 6


@pytest.mark.parametrize("damage", ["cut short", "overwritten"])
def test_a_damaged_shard_is_named_and_only_what_it_lost_runs_again(tmp_path, model, monkeypatch, damage):
    monkeypatch.setattr(shards, "_ROW_GROUP_BYTES", 1)
    out = tmp_path / "run"
    resume(write_sweep(tmp_path, model), out)
    resume(sweep := write_sweep(tmp_path, model, repeats=2), out)
    whole, shard = outcomes(out), min((out / "trials").iterdir())
    data = bytearray(shard.read_bytes())
    if damage == "cut short":
        shard.write_bytes(data[: len(data) // 2])
        with pytest.raises(InputError, match=f"{shard.name} .* is damaged"):
            rollmill.open(out).report()
    else:
        column = next(
            c for c in pq.read_metadata(shard).row_group(0).to_dict()["columns"] if c["path_in_schema"] == "messages"
        )
        data[column["data_page_offset"] + column["total_compressed_size"] - 5] ^= 1
        shard.write_bytes(data)
    before = model.total
    assert f"{shard.name} is damaged" in resume(sweep, out)
    assert model.total - before == (6 if damage == "cut short" else 1) * STEPS
    assert outcomes(out) == whole and len(list((out / "damaged").iterdir())) == 1


def test_a_newer_format_is_refused(tmp_path, model):
    resume(sweep := write_sweep(tmp_path, model), out := tmp_path / "run")
    (out / "run.json").write_text(json.dumps({"format_version": 99, "cells": "of another shape"}))
    for attempt in (lambda: rollmill.open(out), lambda: resume(sweep, out)):
        with pytest.raises(InputError, match=r"format version 99.*upgrade rollmill"):
            attempt()

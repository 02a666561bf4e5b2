import asyncio
import random
import shutil
import threading
from functools import partial

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill.store import commits, retention
from rollmill.store import recorder as recorder_module
from rollmill.store.folder import STAGING, LocalFolder
from rollmill.store.manifest import Manifest, write_manifest
from rollmill.store.reader import StoredRun
from rollmill.store.recorder import Recorder
from rollmill.store.recovery import recover
from rollmill.store.replies import reply_files
from rollmill.store.writer import claim
from rollmill_workers.frames import Packed, frames, payloads
from rollmill_workers.host.outbox import Outbox
from rollmill_workers.messages import JournalEntry
from rollmill_workers.rows import ErrorRow, Row

TRIAL = {"suite": "s", "arm": "a", "factors": {}, "repeat": 0}


def row(number, **fields):
    return Row(trial_id=str(number), task_id=str(number), reward=1, passed=True, stop_reason="", **TRIAL, **fields)


def packed(values):
    return Packed.of([value.trial_id for value in values], msgspec.msgpack.encode(values), compress=True)


async def call(fate, root, function, *arguments):
    """A worker, by what it sees of the run and what becomes of it."""
    encodes = function is commits._encode_in_place
    if fate == "dies first":
        raise ConnectionError
    if arguments[0] == str(root) and fate in (("stale", "damaged", "cached") if encodes else ("no disk", "a copy")):
        shutil.rmtree(elsewhere := root.with_name("elsewhere"), ignore_errors=True)
        (elsewhere / STAGING).mkdir(parents=True)
        for name in arguments[2] if encodes else ["lock"] * (fate == "a copy"):
            data = (root / name).read_bytes()
            (elsewhere / name).write_bytes({"stale": b"", "damaged": bytes(len(data))}.get(fate, data))
        arguments = str(elsewhere), *arguments[1:]
    shards = function(*arguments)
    if fate == "garbles" and encodes:
        for file in root.glob(f"{arguments[3]}-*"):
            file.write_bytes(bytes(file.stat().st_size))
    if fate == "dies last" and encodes:
        raise ConnectionError
    return shards


FATES = ["cached", "reaches", "no disk", "a copy", "stale", "damaged", "garbles", "dies first", "dies last"]


class Failing(LocalFolder):
    """A disk that stops for good at a given operation, half-way through it if that is an append."""

    def __init__(self, location, operations):
        super().__init__(location)
        self.operations = operations

    def count(self):
        self.operations -= 1
        if self.operations < 0:
            raise OSError(28, "No space left on device")

    def publish(self, name, data, *, durable=True):
        self.count()
        super().publish(name, data, durable=False)

    def append(self, name, data):
        if self.operations == 0:
            super().append(name, data[: len(data) // 2])
        self.count()
        super().append(name, data)

    def move(self, targets):
        for name, target in targets.items():
            self.count()
            super().move({name: target})

    def remove(self, name):
        self.count()
        super().remove(name)


@pytest.mark.parametrize("seed", range(12))
async def test_whenever_storage_stops_each_durable_row_is_there_once_and_replies_are_kept(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(recorder_module, "SHARD_BYTES", 500)
    monkeypatch.setattr(recorder_module, "WORKER_BYTES", 0)
    monkeypatch.setattr(retention, "SEGMENT_BYTES", 100)
    monkeypatch.setattr("rollmill_workers.host.outbox.STAGED_BYTES", 0)
    monkeypatch.setattr("os.fsync", lambda _: None)
    rng, trials, tmp_path = random.Random(seed), range(20), tmp_path / "run"
    folder = LocalFolder(str(tmp_path))
    write_manifest(folder, Manifest(name="", cells=[]))
    durable_rows, durable_replies, failures = set(), {}, []
    while True:
        with claim(folder) as lock:
            recovered = recover(folder, len(trials), lambda warning: None)
            done = {task for cell in recovered.done.values() for task in cell.task_ids}
            stored = StoredRun(tmp_path)
            assert sorted(stored.trials.to_table()["trial_id"].to_pylist()) == sorted(done) and durable_rows <= done
            failed = stored.errors.to_table()["error"].to_pylist()
            assert len(failed) == len(set(failed)) and [error for error in failed if error in failures] == failures
            replies = {str(trial): recovered.replies.get(str(trial), []) for trial in trials if str(trial) not in done}
            assert all(len(entries) >= durable_replies.get(trial, 0) for trial, entries in replies.items())
            assert all(entries == [b"0", b"1"][: len(entries)] for entries in replies.values())
            if not replies:
                return
            recorder = Recorder(Failing(str(tmp_path), rng.randrange(30)), lock, recovered.replies, lambda _: None)
            for fate in rng.sample(FATES, rng.randrange(3)):
                recorder.workers.add(partial(call, fate, tmp_path))
            while replies and not recorder.failure:
                trial = rng.choice(sorted(replies))
                position, rows, new = len(replies[trial]), [], []
                error = ErrorRow(trial_id=trial, task_id=trial, kind="k", error=str(rng.random()), **TRIAL)
                errors = [error] * (rng.random() < 0.2)
                if position == 2:
                    rows.append(row(trial))
                    del replies[trial]
                else:
                    new.append(JournalEntry(trial, position, str(position).encode()))
                    replies[trial].append(new[0].entry)
                if rng.random() < 0.7:
                    outbox = Outbox(compress=True)
                    outbox.staging = rng.choice([None, str(tmp_path / STAGING), str(tmp_path / "gone")])
                    for finished in rows:
                        outbox.add(finished, packed=True)
                    frames_of_rows, _ = await outbox.take_packed()
                    recorder.add_packed(frames_of_rows, packed(new) if new else None)
                    await recorder.add([], errors, [])
                else:
                    await recorder.add(rows, errors, new)
                await recorder.flush()
                if not recorder.failure:
                    durable_rows.update(finished.trial_id for finished in rows)
                    durable_replies[trial] = position + 1
                    failures += [error.error for error in errors]
            await recorder.close()


@pytest.mark.parametrize("fate", FATES)
async def test_a_shard_holds_what_was_recorded_whatever_its_worker_sees(tmp_path, monkeypatch, fate):
    monkeypatch.setattr(recorder_module, "WORKER_BYTES", 0)
    folder, read = LocalFolder(str(root := tmp_path / "run")), []
    write_manifest(folder, Manifest(name="", cells=[]))
    with claim(folder) as lock:
        recorder = Recorder(folder, lock, {}, pytest.fail)
        recorder.workers.add(partial(call, fate, root))
        monkeypatch.setattr(folder, "read", lambda name: read.append(name) or (root / name).read_bytes())
        recorder.add_packed([packed([row(1), row(2)])], None)
        await recorder.add([row(3)], [ErrorRow(trial_id="4", task_id="4", kind="k", error="", **TRIAL)], [])
        await recorder.finish_with_workers()
        assert not list(root.glob(f"{STAGING}/*-*"))
        await recorder.close()
    assert (folder.names("journal"), folder.names(STAGING)) == ([], [])
    assert StoredRun(root).trials.to_table()["trial_id"].to_pylist() == ["1", "2", "3"]
    assert StoredRun(root).errors.count_rows() == 1
    assert any(name.startswith("journal/results") for name in read) == (fate != "reaches")


@pytest.mark.parametrize("harm", ["staged and cut", "cut", "garbled"])
async def test_rows_that_storage_lost_fail_the_run_and_are_left_to_a_resume(tmp_path, monkeypatch, harm):
    monkeypatch.setattr("rollmill_workers.host.outbox.STAGED_BYTES", 0)
    folder, outbox = LocalFolder(str(tmp_path)), Outbox(compress=True)
    write_manifest(folder, Manifest(name="", cells=[]))
    with claim(folder) as lock:
        recorder, outbox.staging = Recorder(folder, lock, {}, lambda _: None), str(tmp_path / STAGING)
        await recorder.add([row(1)], [], [JournalEntry("2", 0, b"reply")])
        await recorder.flush()
        outbox.add(row(2), packed=True)
        recorder.add_packed((await outbox.take_packed())[0], None)
        if harm != "staged and cut":
            await recorder.flush()
        file = tmp_path / (folder.names(STAGING) or folder.names("journal"))[-1]
        file.write_bytes(bytes(file.stat().st_size * (harm == "garbled")))
        await recorder.close()
    assert "damaged" in recorder.failure
    recovered = recover(folder, 2, lambda _: None)
    assert recovered.done["s", "a"].task_ids == ["1"]
    assert harm != "staged and cut" or recovered.replies == {"2": [b"reply"]}


async def test_a_driver_that_was_taken_over_adds_no_second_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder_module, "WORKER_BYTES", 0)
    folder, theirs = LocalFolder(str(tmp_path)), "trials/00000001-00000000.parquet"
    write_manifest(folder, Manifest(name="", cells=[]))

    async def overtaken(function, *arguments):
        if function is commits._encode_in_place:
            folder.publish(theirs, b"the same rows from another release of pyarrow")
        return function(*arguments)

    with claim(folder) as lock:
        recorder = Recorder(folder, lock, {}, pytest.fail)
        recorder.workers.add(overtaken)
        await recorder.add([row(1)], [], [])
        await recorder.close()
    assert folder.names("trials") == [theirs]


def test_replies_that_a_resume_never_takes_up_hold_back_no_others():
    left = {f"left {number}": [b"reply"] for number in range(10_000)}
    kept = retention.Retention(1, left)
    for trial in map(str, range(3)):
        kept.journaled([trial], retention.SEGMENT_BYTES + 1, new_file=False)
        kept.scored([trial])
        assert kept.advance(final=False)[1] == set(left)


async def test_shards_appear_in_order_and_a_worker_that_was_given_up_adds_none(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder_module, "WORKER_BYTES", 0)
    monkeypatch.setattr(recorder_module, "SHARD_BYTES", 0)
    folder, jobs = LocalFolder(str(tmp_path)), asyncio.Queue()
    write_manifest(folder, Manifest(name="", cells=[]))

    async def slow(function, *arguments):
        if function is not commits._encode_in_place:
            return function(*arguments)
        jobs.put_nowait((answer := asyncio.Future(), function(*arguments)))
        return await answer

    with claim(folder) as lock:
        recorder = Recorder(folder, lock, {}, pytest.fail)
        for _ in range(2):
            recorder.workers.add(partial(slow))
        for number in (1, 2):
            await recorder.add([row(number)], [], [])
            await recorder.flush()
        (first, _), (second, shards) = sorted([await jobs.get(), await jobs.get()], key=lambda job: job[1][0].name)
        second.set_result(shards)
        await recorder.flush()
        assert folder.names(STAGING) and not folder.names("trials")
        assert StoredRun(tmp_path).trials.count_rows() == 2
        first.set_exception(ConnectionError())
        await recorder.close()
    assert (folder.names(STAGING), len(folder.names("trials"))) == ([], 2)
    assert StoredRun(tmp_path).trials.to_table()["trial_id"].to_pylist() == ["1", "2"]


async def test_a_worker_that_never_answers_does_not_hold_up_the_journal(tmp_path, monkeypatch):
    for name in ("WORKER_BYTES", "SHARD_BYTES"):
        monkeypatch.setattr(recorder_module, name, 0)
    monkeypatch.setattr(recorder_module, "_BACKLOG_JOBS", 1)
    monkeypatch.setattr(commits, "_HURRY_S", 0)
    folder, given_up = LocalFolder(str(tmp_path)), asyncio.Event()
    write_manifest(folder, Manifest(name="", cells=[]))

    async def silent(function, *arguments):
        if function is not commits._encode_in_place:
            return function(*arguments)
        await given_up.wait()
        raise ConnectionError

    with claim(folder) as lock:
        recorder = Recorder(folder, lock, {}, pytest.fail)
        recorder.workers.add(silent)
        for number in range(3):
            await recorder.add([row(number)], [], [])
            await recorder.flush()
        assert len(folder.names("trials")) == 2
        given_up.set()
        await recorder.close()
    assert StoredRun(tmp_path).trials.count_rows() == 3


@pytest.mark.parametrize("appendable", [True, False])
async def test_trials_that_fail_or_never_end_keep_their_replies_and_hold_back_no_others(
    tmp_path, monkeypatch, appendable
):
    monkeypatch.setattr(retention, "SEGMENT_BYTES", 4000 if appendable else 1 << 30)
    monkeypatch.setattr(retention, "SPARE_FILES", 10)
    monkeypatch.setattr("os.fsync", lambda _: None)
    rng, folder, replies, most = random.Random(0), LocalFolder(str(tmp_path)), {}, 0
    write_manifest(folder, Manifest(name="", cells=[]))
    with claim(folder) as lock:
        folder.appendable = appendable
        recorder, live = Recorder(folder, lock, {}, pytest.fail), []
        for number in range(200):
            live.append(str(number))
            entries = [JournalEntry(trial, len(replies.setdefault(trial, [])), rng.randbytes(100)) for trial in live]
            for entry in entries:
                replies[entry.trial_id].append(entry.entry)
            recorder.add_packed([], packed(entries))
            if len(live) == 5 and int(trial := live.pop(0)) % 50:
                if int(trial) % 21:
                    del replies[trial]
                    recorder.add_packed([packed([row(trial)])], None)
                else:
                    await recorder.add([], [ErrorRow(trial_id=trial, task_id=trial, kind="k", error="", **TRIAL)], [])
            await recorder.flush()
            assert await recorder.replies_of(map(str, range(number + 1))) == replies
            most = max(most, len(reply_files(folder)))
        await recorder.close()
    assert most <= 12 and recover(folder, 200, pytest.fail).replies == replies


async def test_the_journal_stays_small_and_free_form_values_cost_no_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder_module, "SHARD_BYTES", 100_000)
    monkeypatch.setattr(retention, "SEGMENT_BYTES", 100_000)
    folder, grades = LocalFolder(str(tmp_path)), [b'{"x": 1}', b'{"x": [1]}', b"{}"]
    write_manifest(folder, Manifest(name="", cells=[]))
    with claim(folder) as lock:
        recorder = Recorder(folder, lock, {}, pytest.fail)
        for number in range(150):
            await recorder.add([], [], [JournalEntry(str(number), 0, bytes(20_000))])
            await recorder.add(
                [row(number, grade=grades[number % 3], messages=b"1" * 10_000, input_tokens=1 << number % 64)], [], []
            )
            await recorder.flush()
        assert await recorder.replies_of(["149"]) == {}
        assert len(folder.names("journal")) <= 8
        await recorder.close()
    assert folder.names("journal") == []
    assert set(StoredRun(tmp_path).trials.to_table()["grade"].to_pylist()) == {grade.decode() for grade in grades}


@given(st.lists(st.binary(min_size=1, max_size=40), min_size=1, max_size=6), st.data())
def test_a_damaged_byte_costs_one_frame_and_is_reported(contents, data):
    log = bytearray(frames(contents))
    at = data.draw(st.integers(0, len(log) - 1))
    log[at] ^= data.draw(st.integers(1, 255))
    hit = next(index for index in range(len(contents)) if at < len(frames(contents[: index + 1])))
    damage = []
    assert [bytes(payload) for payload in payloads(bytes(log), damage.append)] == contents[:hit] + contents[hit + 1 :]
    assert damage == [len(frames([contents[hit]]))]


async def test_a_cancelled_flush_still_writes_its_batch(tmp_path):
    folder = LocalFolder(str(tmp_path))
    write_manifest(folder, Manifest(name="", cells=[]))
    with claim(folder) as lock:
        recorder, disk_is_back = Recorder(folder, lock, {}, pytest.fail), threading.Event()
        lock.confirm = disk_is_back.wait
        for number in range(3):
            await recorder.add([row(number)], [], [])
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(recorder.flush(), 0.01)
        disk_is_back.set()
        await recorder.close()
    assert StoredRun(tmp_path).trials.count_rows() == 3


async def test_replies_that_cannot_be_read_stop_the_run_and_are_not_drawn_again(tmp_path, monkeypatch):
    def out_of_reach(name):
        raise OSError("timed out")

    with claim(folder := LocalFolder(str(tmp_path))) as lock:
        recorder = Recorder(folder, lock, {}, pytest.fail)
        await recorder.add([], [], [JournalEntry("1", 0, b"first draw")])
        with monkeypatch.context() as outage:
            outage.setattr(folder, "read", out_of_reach)
            assert await recorder.replies_of(["1"]) == {}
        await recorder.add([row(1)], [], [JournalEntry("1", 0, b"second draw")])
        await recorder.close()
    assert recover(folder, 1, pytest.fail).replies == {"1": [b"first draw"]}
    assert "timed out" in recorder.failure

import asyncio
import random
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill.store import recorder as recorder_module
from rollmill.store import retention
from rollmill.store.folder import LocalFolder
from rollmill.store.log import frames, payloads
from rollmill.store.manifest import Manifest, write_manifest
from rollmill.store.reader import StoredRun
from rollmill.store.recorder import Recorder
from rollmill.store.recovery import recover
from rollmill.store.writer import claim
from rollmill_workers.messages import JournalEntry
from rollmill_workers.rows import ErrorRow, Row

TRIAL = {"suite": "s", "arm": "a", "factors": {}, "repeat": 0}


def row(number, **fields):
    return Row(trial_id=str(number), task_id=str(number), reward=1, passed=True, stop_reason="", **TRIAL, **fields)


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

    def remove(self, name):
        self.count()
        super().remove(name)


@pytest.mark.parametrize("seed", range(12))
async def test_whenever_storage_stops_each_durable_row_is_there_once_and_replies_are_kept(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(recorder_module, "SHARD_BYTES", 500)
    monkeypatch.setattr(retention, "SEGMENT_BYTES", 100)
    rng, trials = random.Random(seed), range(20)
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
            assert len(failed) == len(set(failed)) and set(failures) <= set(failed)
            replies = {str(trial): recovered.replies.get(str(trial), []) for trial in trials if str(trial) not in done}
            assert all(len(entries) >= durable_replies.get(trial, 0) for trial, entries in replies.items())
            assert all(entries == [b"0", b"1"][: len(entries)] for entries in replies.values())
            if not replies:
                return
            recorder = Recorder(Failing(str(tmp_path), rng.randrange(30)), lock, recovered.replies, lambda _: None)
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
                await recorder.add(rows, errors, new)
                await recorder.flush()
                if not recorder.failure:
                    durable_rows.update(finished.trial_id for finished in rows)
                    durable_replies[trial] = position + 1
                    failures += [error.error for error in errors]
            await recorder.close()


async def test_the_journal_stays_small_and_free_form_values_cost_no_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder_module, "SHARD_BYTES", 100_000)
    monkeypatch.setattr(retention, "SEGMENT_BYTES", 100_000)
    folder, grades = LocalFolder(str(tmp_path)), [b'{"x": 1}', b'{"x": [1]}', b"{}"]
    write_manifest(folder, Manifest(name="", cells=[]))
    with claim(folder) as lock:
        recorder = Recorder(folder, lock, (), pytest.fail)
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
        recorder, disk_is_back = Recorder(folder, lock, (), pytest.fail), threading.Event()
        lock.confirm = disk_is_back.wait
        for number in range(3):
            await recorder.add([row(number)], [], [])
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(recorder.flush(), 0.01)
        disk_is_back.set()
        await recorder.close()
    assert StoredRun(tmp_path).trials.count_rows() == 3

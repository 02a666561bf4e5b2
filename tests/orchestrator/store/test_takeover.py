"""Two processes on a run in object storage. A local folder stands in for the bucket."""

import time

import pytest

from rollmill.query.status import read_status
from rollmill.query.tables import open_tables
from rollmill.store.folder import LocalFolder
from rollmill.store.lock import LeaseLock
from rollmill.store.manifest import Manifest, write_manifest
from rollmill.store.reader import StoredRun
from rollmill.store.recorder import Recorder
from rollmill.store.recovery import recover
from rollmill.store.writer import claim
from rollmill_workers.rows import ErrorRow, Row

TRIAL = {"suite": "s", "arm": "a", "factors": {}, "repeat": 0}


class Bucket(LocalFolder):
    appendable = False

    def append(self, name, data):
        self.publish(name, data)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """Its leases lapse soon, and are renewed only by `confirm`."""
    for name, seconds in {"EXPIRY_S": 0.3, "RENEWAL_S": 0.1, "_SETTLE_S": 0.02}.items():
        monkeypatch.setattr(LeaseLock, name, seconds)
    monkeypatch.setattr(LeaseLock, "_keep", lambda _: None)
    monkeypatch.setattr("rollmill.store.writer.lock_for", LeaseLock)
    monkeypatch.setattr("os.fsync", lambda _: None)
    write_manifest(folder := Bucket(str(tmp_path)), Manifest(name="", cells=[]))
    return folder


def row(name):
    return Row(trial_id=name, task_id=name, reward=1, passed=True, stop_reason="", **TRIAL)


@pytest.mark.parametrize("before", ["nothing", "a row", "an error"])
@pytest.mark.parametrize("lands", ["in recovery", "in the run", "afterwards"])
async def test_a_write_that_lands_after_a_takeover_does_not_count(bucket, monkeypatch, before, lands):
    monkeypatch.setattr(LeaseLock, "confirm", lambda _: None)
    (lock := LeaseLock(bucket)).acquire()
    old, delayed = Recorder(slow := Bucket(bucket.location), lock, {}, pytest.fail), []
    error = ErrorRow(trial_id="a", task_id="a", kind="k", error="", **TRIAL)
    await old.add([row("a")] * (before == "a row"), [error] * (before == "an error"), [])
    await old.flush()
    slow.append = lambda *write: delayed.append(write)
    await old.add([row("b")], [], [])
    await old.flush()

    def reach(moment):
        if moment == lands:
            bucket.append(*delayed[0])

    with claim(bucket) as lock:
        done = {task for cell in recover(bucket, 3, pytest.fail).done.values() for task in cell.task_ids}
        assert done == ({"a"} if before == "a row" else set())
        reach("in recovery")
        new = Recorder(bucket, lock, {}, pytest.fail)
        for name in sorted(set("abc") - done):
            await new.add([row(name)], [], [])
            await new.flush()
        reach("in the run")
        await new.close()
    reach("afterwards")
    with open_tables(run := StoredRun(bucket.location)) as tables:
        found = tables.rows("SELECT trial_id, messages FROM stored_trials WHERE reward = 1 ORDER BY 1")
        assert ([one["trial_id"] for one in found], new.failure) == (list("abc"), None)
        assert not tables.sources["trials"].has_metrics()
    assert (run.errors.count_rows(), read_status(run).causes) == (before == "an error", [])


def before_its_next_write(folder, happen):
    def publish(*write):
        del folder.publish
        happen()
        folder.publish(*write)

    folder.publish = publish


def test_a_renewal_that_lands_after_a_takeover_does_not_win_the_run_back(bucket):
    (old := LeaseLock(slow := Bucket(bucket.location))).acquire()
    time.sleep(LeaseLock.RENEWAL_S)
    before_its_next_write(slow, LeaseLock(bucket).acquire)
    for _ in range(2):
        with pytest.raises(OSError, match="lapsed"):
            old.confirm()
    old.release()
    assert bucket.read("lock")  # whoever comes next must know that the run was not left in order


def test_a_lease_that_lapsed_and_that_nobody_took_is_kept(bucket, monkeypatch):
    (lock := LeaseLock(bucket)).acquire()
    later = time.time() + 60
    monkeypatch.setattr(time, "time", lambda: later)
    lock.confirm()
    assert lock.holder().renewed_at == later


def test_a_lease_is_renewed_after_the_clock_was_set_back(bucket, monkeypatch):
    (lock := LeaseLock(bucket)).acquire()
    earlier = time.time() - 60
    monkeypatch.setattr(time, "time", lambda: earlier)
    lock.confirm()
    assert lock.holder().renewed_at == earlier


def test_of_two_that_start_together_a_slow_one_waits_until_the_other_has_lost(bucket):
    quick, slow = LeaseLock(bucket), Bucket(bucket.location)
    before_its_next_write(slow, quick.acquire)
    LeaseLock(slow).acquire()
    with pytest.raises(OSError, match="taken over"):
        quick.confirm()


def test_a_holder_in_another_container_with_this_host_name_is_not_taken_for_dead(bucket, monkeypatch):
    monkeypatch.setattr(LeaseLock, "EXPIRY_S", 60)
    LeaseLock(bucket).acquire()
    monkeypatch.setattr("psutil.pid_exists", lambda _: False)
    assert LeaseLock(bucket).holder() is None
    monkeypatch.setattr("rollmill.store.lock._pid_space", lambda: "another")
    assert LeaseLock(bucket).holder()

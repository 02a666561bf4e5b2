import json
import os
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.request import urlopen

import pytest

import rollmill
from rollmill.store.folder import STAGING, open_folder
from rollmill.store.lock import LeaseLock
from rollmill.store.manifest import Manifest, write_manifest
from rollmill.store.recorder import Recorder
from rollmill.store.writer import claim
from rollmill_envs.errors import InputError
from tests.support.counter import STEPS, cli, start, wait_for_the_journal, wait_until, write_sweep
from tests.support.site import Site
from tests.support.synthetic_runs import row


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    minio = os.environ.get("ROLLMILL_MINIO") or shutil.which("minio")
    if not minio:
        pytest.skip("needs a MinIO server: put `minio` on PATH, or its path in $ROLLMILL_MINIO")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    (tmp_path / "s3" / "bucket").mkdir(parents=True)
    settings = {"ROOT_USER": "tester", "ROOT_PASSWORD": "test-password", "UPDATE": "off", "BROWSER": "off"}
    environment = {f"MINIO_{name}": value for name, value in settings.items()} | {"HOME": str(tmp_path)}
    for name, value in {
        "ACCESS_KEY_ID": "tester",
        "SECRET_ACCESS_KEY": "test-password",
        "REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)

    def ready():
        with suppress(OSError), urlopen(f"http://{address}/minio/health/cluster"):
            return True

    with subprocess.Popen(
        [minio, "server", "--quiet", "--address", address, tmp_path / "s3"], env=environment
    ) as server:
        try:
            wait_until(ready)
            yield f"s3://bucket/run?scheme=http&region=us-east-1&endpoint_override={address}"
        finally:
            server.kill()


def test_a_run_in_object_storage_survives_a_kill(tmp_path, model, bucket):
    sweep = write_sweep(tmp_path, model)
    model.hold = lambda task, turn: task == "t5" and turn == 2
    with start("run", sweep, "--out", bucket) as first:
        wait_until(lambda: model.held and rollmill.open(bucket).trials.count_rows() == 5)
        assert rollmill.open(bucket).holder().pid == first.pid
        with pytest.raises(InputError, match=f"in use by process {first.pid}"):
            rollmill.run(sweep, out=bucket, quiet=True)
        assert f"process {first.pid} on" in Site(bucket).text("/progress")
        wait_for_the_journal(bucket, model)
        first.kill()
    assert "did not stop in order" in Site(bucket).text("/progress")
    model.hold = lambda task, turn: False
    assert cli("resume", bucket).returncode == 0
    result = rollmill.open(bucket)
    assert (result.complete, result.holder(), result.folder.names("journal")) == (True, None, [])
    assert (result.trials.count_rows(), model.total) == (6, 6 * STEPS + 1)

    site = Site(bucket)
    assert "Scores on 6 tasks" in site.text("/") and len(site.tasks("")) == 6 and "complete" in site.text("/progress")
    (found,) = site.trials("q=task+%22t5%22")
    assert "add call 3" in site.text(found) and "<mark>" in site.get(found)


def test_a_urls_options_are_no_part_of_a_runs_name(tmp_path, model, bucket):
    sweep, again = write_sweep(tmp_path, model), bucket.replace("/run?", "/again?")
    rollmill.run(sweep, out=bucket, quiet=True)
    assert cli("run", sweep, "--reuse", bucket, "--out", again).returncode == 0
    report = json.loads(cli("report", bucket, again, "--format", "json").stdout)
    assert [arm["arm"].partition("/")[0] for arm in report["arms"]] == ["run", "again"]
    assert bucket.replace("/run?", "/again-fresh?") in json.dumps(report)


@pytest.mark.parametrize("reaches", [True, False])
async def test_a_worker_stages_its_shard_in_the_bucket_or_else_hands_it_in(bucket, monkeypatch, reaches):
    monkeypatch.setattr("rollmill.store.recorder.WORKER_BYTES", 0)
    folder, answers = open_folder(bucket), []
    write_manifest(folder, Manifest(name="", cells=[]))

    async def call(function, *arguments):
        if arguments[0] == bucket and not reaches:
            arguments = bucket.replace("bucket", "another"), *arguments[1:]
        answers.append(function(*arguments))
        return answers[-1]

    with claim(folder) as lock:
        recorder = Recorder(folder, lock, {}, pytest.fail)
        recorder.workers.add(call)
        await recorder.add([row("a", 0, 0, True)], [], [])
        await recorder.close()
    assert (answers[-1][0].data is None, recorder.failure) == (reaches, None)
    assert (rollmill.open(bucket).trials.count_rows(), folder.names("journal"), folder.names(STAGING)) == (1, [], [])


def test_an_object_that_is_replaced_or_removed_meanwhile_is_read_whole_or_is_missing(bucket):
    folder = open_folder(bucket)
    versions = [f"[{n}]".encode() * (1 + n % 7 * 2000) for n in range(150)]

    def write():
        for n, data in enumerate(versions):
            folder.publish("changing", data)
            if n % 5 == 0:
                folder.remove("changing")

    with ThreadPoolExecutor() as pool:
        writer, seen = pool.submit(write), set()
        while not writer.done():
            with suppress(FileNotFoundError):
                seen.add(folder.read("changing"))
        writer.result()
    assert (len(seen - set(versions)), folder.read("changing")) == (0, versions[-1])


def test_a_document_that_is_replaced_during_every_read_is_read(bucket, monkeypatch):
    (folder := open_folder(bucket)).publish("progress.json", b'{"calls": 1}')
    versions = iter(range(3))
    monkeypatch.setattr(folder, "_version", lambda _: next(versions))
    assert folder.read("progress.json") == b'{"calls": 1}'


@pytest.mark.parametrize(
    "url", ["s3://id:hush/hush@bucket/run?", "S3://id:hush@bucket?", "s3://bucket?secret_key=hush&"]
)
def test_credentials_in_a_url_are_refused_and_not_shown(url):
    with pytest.raises(InputError, match="holds credentials") as refusal:
        open_folder(f"{url}region=us-east-1")
    assert "hush" not in str(refusal.value)


def test_a_run_may_have_a_whole_bucket(bucket):
    with claim(folder := open_folder(bucket.replace("/run?", "?"))):
        write_manifest(folder, Manifest(name="", cells=[]))
    assert rollmill.open(folder.location).trials.count_rows() == 0


def test_a_lease_from_a_silent_machine_expires_and_fences_its_holder(bucket, monkeypatch):
    monkeypatch.setattr(LeaseLock, "EXPIRY_S", 1)
    monkeypatch.setattr(LeaseLock, "RENEWAL_S", 0.5)
    silent, successor = LeaseLock(open_folder(bucket)), LeaseLock(open_folder(bucket))
    with monkeypatch.context() as paused:
        paused.setattr(LeaseLock, "_keep", lambda _: None)
        silent.acquire()
    successor.acquire()
    monkeypatch.setattr(LeaseLock, "EXPIRY_S", 60)
    successor.confirm()
    with pytest.raises(OSError, match="taken over"):
        silent.confirm()
    successor.release()


def test_a_lease_is_renewed_while_its_holder_writes_nothing(bucket, monkeypatch):
    monkeypatch.setattr(LeaseLock, "RENEWAL_S", 0.1)
    folder = open_folder(bucket)
    with claim(folder):
        with pytest.raises(InputError, match="in use"):
            LeaseLock(folder).acquire()
        folder.publish("small", b"0.5")
        files, path = folder.arrow("small")
        with files.open_input_file(path) as file:
            assert b"-" not in file.metadata()["ETag"]  # a multipart upload's ends in its number of parts
    time.sleep(0.2)
    assert LeaseLock(folder).holder() is None

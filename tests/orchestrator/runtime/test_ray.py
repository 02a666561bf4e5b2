"""Each of these starts a real Ray cluster, so each shows several things."""

import ipaddress
import os
import signal
import time

import psutil

import rollmill
from rollmill_workers.frames import as_packed, payloads
from tests.support.counter import STEPS, cli, family, outcomes, ray_workers, running, start, wait_until, write_sweep


def loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def test_embedded_ray_is_private_replaces_a_dead_worker_and_leaves_nothing_after_ctrl_c(tmp_path, model):
    sweep, out = write_sweep(tmp_path, model, tasks=20, run={"workers": 2}), tmp_path / "run"
    (home := tmp_path / "home").mkdir()
    model.hold = lambda task, turn: turn == 2
    process = start("run", sweep, "--out", out, env=os.environ | {"HOME": str(home)}, start_new_session=True)
    wait_until(lambda: model.held == 20)
    processes = [psutil.Process(process.pid), *family(process)]
    sockets = [socket for member in processes for socket in member.net_connections()]
    assert any(socket.status == "LISTEN" for socket in sockets)
    assert all(loopback(address) for socket in sockets for address in (socket.laddr, socket.raddr) if address)
    assert not [member for member in processes if "dashboard.py" in " ".join(member.cmdline())]

    time.sleep(1.5)  # for the journal
    victim = ray_workers(process)[0]
    orphans = sum(socket.raddr[1:] == (int(model.url.split(":")[2][:-3]),) for socket in victim.net_connections())
    victim.kill()
    wait_until(lambda: model.held == 20 + orphans)
    assert orphans and model.total == 20 * 3 + orphans

    processes += family(process)
    os.killpg(process.pid, signal.SIGINT)
    assert "rollmill resume" in process.communicate()[1]
    assert process.returncode == 3
    assert not running(processes)
    assert not list(home.iterdir())

    model.hold = lambda task, turn: False
    assert cli("resume", out, "--set", "run.workers=0").returncode == 0
    assert (len(outcomes(out)), model.total) == (20, 20 * STEPS + orphans + 20)


def test_trials_that_crash_or_hang_their_worker_cost_their_neighbours_nothing(tmp_path, model):
    crash = "if task == 't3': os._exit(1)"
    hang = "if task == 't17': import ctypes; ctypes.PyDLL(None).sleep(600)"  # holds the interpreter's lock
    awkward = "if task == 't9': raise type('Awkward', (ConnectionError,), {'__init__': lambda self, *, a: None})(a=1)"
    tool = "\n    ".join([crash, hang, awkward])
    sweep = write_sweep(tmp_path, model, tasks=20, tool=tool, run={"workers": 1, "block_timeout": 6, "concurrency": 4})
    assert cli("run", sweep, "--out", tmp_path / "run").returncode == 3
    result = rollmill.open(tmp_path / "run")
    errors = {error["task_id"]: error["error"] for error in result.errors.to_table().to_pylist()}
    assert sorted(errors) == ["t17", "t3", "t9"]
    assert "crashed" in errors["t3"] and "hung" in errors["t17"] and "Awkward" in errors["t9"]
    assert result.trials.count_rows() == 17


def test_a_worker_packs_without_secrets_and_encodes_the_shard(tmp_path, model):
    key, out = "sk-0123456789abcdef", tmp_path / "run"
    tool = f"return {key[:5]!r} + {key[5:]!r} + ' and more' * 20_000"
    sweep = write_sweep(tmp_path, model, tool=tool, endpoint={"api_key_env": "KEY"}, run={"workers": 1})
    model.hold = lambda task, turn: task == "t5" and turn == 2
    not_here = "import rollmill.store.shards as shards; del shards.encode_shard"
    not_here += "; import rollmill.store.recorder as recorder; recorder.SHARD_AGES_S = (1e9,)"
    with start("run", sweep, "--out", out, env=os.environ | {"KEY": key}, prelude=not_here) as process:
        try:
            wait_until(lambda: model.held and rollmill.open(out).trials.count_rows() == 5)
            files = [file.read_bytes() for file in (out / "journal").glob("results-*")]
        finally:
            model.hold = lambda task, turn: False
        assert process.wait() == 0, process.stderr.read()
    journaled = b"".join(as_packed(payload).unpacked() for data in files for payload in payloads(data))
    assert b"[hidden:KEY]" in journaled and key.encode() not in journaled
    assert len(outcomes(out)) == 6 and all("[hidden:KEY] and more" in row["messages"] for row in outcomes(out))


def test_isolated_trials_each_have_a_process(tmp_path, model):
    sweep = write_sweep(tmp_path, model, tasks=3, tool="return os.getpid()", run={"workers": 1, "isolation": "process"})
    assert cli("run", sweep, "--out", tmp_path / "run").returncode == 0
    pids = {row["messages"].split('"tool_call_id":"c0","content":')[1][:10] for row in outcomes(tmp_path / "run")}
    assert len(pids) == 3

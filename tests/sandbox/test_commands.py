import asyncio
import os
import random
import re
import resource
import signal
import subprocess
import sys
import tarfile
import uuid
from contextlib import suppress
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from rollmill import Folder, InfrastructureError, InputError, Sandbox, Suite, Task, bash, call
from rollmill_envs.sandbox.bubblewrap import shell
from rollmill_envs.sandbox.usage import sandboxes_bytes
from tests.support.counter import running, wait_until
from tests.support.episodes import play
from tests.support.interleaving import trials_that_saw_only_their_own
from tests.support.sandboxes import EXAMPLE, opened, processes_naming, small_root


@pytest.fixture
def files(tmp_path):
    for name in ("a", "d/b", "d/e/c", "f/g"):
        (tmp_path / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "files" / name).write_text(name)
    yield tmp_path / "files"
    Sandbox().backend.tidy()


def typed(*commands):
    return [call("bash", command=command) for command in commands]


async def test_a_command_has_its_streams_its_status_and_its_input(files):
    async with opened(Sandbox(files, env={"GREETING": "it's $me"})) as sandbox:
        result = await sandbox.run("cat a -; echo $GREETING >/dev/stderr; printf '\\xff'; exit 3", stdin="é")
        assert (result.stdout, result.stderr, result.returncode) == ("aé\ufffd", "it's $me\n", 3)
        assert (await sandbox.run("echo 'unclosed")).returncode == 2
        assert (await sandbox.run("cat; echo '<7>'; kill -INT $$")).returncode == 130
        assert (await sandbox.run(": " + "x" * 200_000)).returncode == 126
        results = await asyncio.gather(*(sandbox.run(f"echo {number}") for number in range(3)))
        assert [result.stdout for result in results] == ["0\n", "1\n", "2\n"]


async def test_a_timeout_stops_its_own_processes_and_the_end_stops_all():
    server, hung = (f"sleep 600.{uuid.uuid4().int % 10**9}" for _ in range(2))
    async with opened(Sandbox()) as sandbox:
        await sandbox.run(f"{server} & echo $! > /tmp/pid")
        result = await sandbox.run(f"(setsid {hung} &); {hung}", timeout=0.05)
        assert (result.returncode, result.limit) == (124, "time")
        assert processes_naming(hung) == []
        assert (await sandbox.run("kill -0 $(cat /tmp/pid)")).returncode == 0
        await sandbox.end()
        assert processes_naming(server) == []
        with pytest.raises(InfrastructureError, match="after its episode"):
            await sandbox.run(":")
    assert [link for link in Path("/proc/self/fd").iterdir() if re.search("/(mnt|net):", os.path.realpath(link))] == []


async def test_a_signal_that_the_worker_ignores_still_reaches_commands():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as under nohup
    try:
        async with opened(Sandbox()) as sandbox:
            assert (await sandbox.run("kill -HUP $$")).returncode == 129
    finally:
        signal.signal(signal.SIGHUP, before)


async def test_a_kill_for_memory_during_a_command_is_an_error_whatever_hides_it(monkeypatch):
    async with opened(Sandbox()) as sandbox:
        await sandbox.run(":")
        monkeypatch.setattr(shell, "kills_for_memory", lambda: 10**9)
        assert (await sandbox.run("kill -9 $$")).returncode == 137
        monkeypatch.setattr(shell, "kills_for_memory", count().__next__)
        for rest in ("|| exit 1", "; echo done", "| cat", "; sleep 600"):
            with pytest.raises(InfrastructureError, match="no memory left"):
                await sandbox.run(f"sh -c 'kill -9 $$' {rest}", timeout=0.05 if "sleep" in rest else None)


async def test_a_kill_for_memory_between_commands_is_an_error_if_a_background_process_is_gone(monkeypatch):
    kills = [0]
    monkeypatch.setattr(shell, "kills_for_memory", lambda: kills[0])
    async with opened(Sandbox()) as sandbox:
        await sandbox.run("sleep 600 &")
        kills[0] += 1
        assert (await sandbox.run(":")).returncode == 0
        kills[0] += 1
        processes = sandbox._instance._shell._processes
        processes.kill_these(processes.newer(()))
        wait_until(lambda: not processes.newer(()))
        with pytest.raises(InfrastructureError, match="no memory left"):
            await sandbox.run(":")


async def test_a_fork_that_the_machine_refuses_is_an_error_and_one_past_the_sandboxs_limit_is_not(monkeypatch):
    async with opened(Sandbox(processes=5)) as sandbox:
        assert "fork" in (await sandbox.run("sh -c 'for _ in 1 2 3 4 5 6; do sleep 600 & done'")).stderr.lower()
    monkeypatch.setattr(shell, "refused_forks", count().__next__)
    async with opened(Sandbox()) as sandbox:
        with pytest.raises(InfrastructureError, match="no room for another process"):
            await sandbox.run("false | cat")


async def test_a_shell_that_the_machine_does_not_let_fork_is_an_error():
    async with opened(Sandbox()) as sandbox:
        await sandbox.run(":")
        resource.prlimit(sandbox._instance._shell._processes._pid, resource.RLIMIT_NPROC, (1, 1))
        with pytest.raises(InfrastructureError, match="no room for another process"):
            await sandbox.run(":")


@pytest.mark.parametrize(("is_runnable", "left_s"), [(True, 9), (False, 0)])
def test_short_processes_that_wait_for_a_core_use_up_only_their_cpu_time(is_runnable, left_s, monkeypatch):
    monkeypatch.setattr(shell, "time", SimpleNamespace(monotonic=count().__next__))
    clock = shell._Clock(10)
    for _ in range(10):
        clock.add(0.1, 0.0, is_runnable)
    assert clock.left_s == pytest.approx(left_s)


async def test_a_grader_sees_hard_links_and_attributes_also_in_stored_files():
    python = 'python3 -S -c \'import os; print(os.{}xattr("a", "user.k"{}))\''
    async with opened(Sandbox()) as sandbox, opened(Sandbox()) as restored:
        await sandbox.run("echo 1 > a; ln a b; " + python.format("set", ', b"v"'))
        await sandbox.end()
        await restored.restore((await sandbox.save()).data)
        for one in (sandbox, restored):
            result = await one.for_grader().run(f"echo 2 >> a; cat b; {python.format('get', '')}")
            assert result.stdout == "1\n2\nb'v'\n"


async def test_a_cancelled_command_does_not_answer_for_the_next():
    async with opened(Sandbox()) as sandbox:
        await sandbox.run("echo kept > f")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(sandbox.run("sleep 600; exit 9"), 0.02)
        assert (await sandbox.run("cat f")).stdout == "kept\n"


@pytest.mark.parametrize("helpers", [1, 2])
def test_a_worker_that_dies_as_a_sandbox_starts_leaves_no_process(helpers, tmp_path):
    command, variables = [sys.executable, "-m", "tests.support.starting", str(helpers)], {"TMPDIR": str(tmp_path)}
    group = int(subprocess.check_output(command, cwd=EXAMPLE.parents[1], env=os.environ | variables))

    def is_in_it(process):
        with suppress(ProcessLookupError):
            return os.getpgid(process.pid) == group

    wait_until(lambda: not running(list(filter(is_in_it, psutil.process_iter()))))


async def test_its_files_and_processes_count_as_memory():
    before = sandboxes_bytes()
    async with opened(Sandbox()) as sandbox:
        await sandbox.run("head -c 8M /dev/zero > f; mkfifo p; (x=$(yes | head -c 4M); echo >p; sleep 600; :) & cat p")
        assert sandboxes_bytes() - before > 12 << 20
    assert sandboxes_bytes() == before


STEPS = [
    *("rm -rf {0}", "mkdir -p {0}/{1}", "echo {1} > {0}", "echo more >> {0}", "mv {0} {1}", "touch -c {0}"),
    *("rm -rf {0}; mkdir -p {0}", "rm -rf {0}; ln -s nowhere {0}", "chmod 700 {0}", "ln {0} {1}2"),
]


@pytest.mark.parametrize("seed", range(3))
async def test_changes_are_those_of_a_folder_and_survive_saving_and_copying(files, seed):
    draw, names = random.Random(seed), ["a", "d", "d/b", "d/e", "f", "new"]
    script = "; ".join(draw.choice(STEPS).format(*draw.sample(names, 2)) for _ in range(12))

    async def on_the_host(db):
        process = await asyncio.create_subprocess_exec("sh", "-c", f"umask 022; {script}", cwd=db["sandbox"], stderr=-3)
        await process.wait()

    task = Task("t", "Go.", grade=lambda db: True)
    on_disk = Suite("s", state={"sandbox": Folder(files)}, tools=[on_the_host], tasks=[task])
    _, wanted = await play(on_disk, [call("on_the_host")])
    _, grade = await play(Suite("s", sandbox=Sandbox(files), tools=[bash], tasks=[task]), typed(script))
    assert grade.changes == wanted.changes

    listing = "find . -printf '%p %y %m %l\\n' -type f -exec cat {} ';' | sort"
    async with opened(Sandbox(files)) as sandbox, opened(Sandbox(files)) as restored:
        await sandbox.run(script)
        first = (await sandbox.run(listing)).stdout
        await sandbox.end()
        await restored.restore((await sandbox.save()).data)
        assert [(await one.run(listing)).stdout for one in (restored, sandbox.for_grader())] == [first, first]


async def test_a_solution_grades_the_files_and_a_task_may_have_its_own(files):
    tasks = [
        Task("t", "Go.", solution=typed("echo x > d/b"), ignore=["sandbox.*.log"]),
        Task("own", "Go.", solution=[], sandbox=Sandbox(files / "f")),
    ]
    suite = Suite("s", sandbox=Sandbox(files), tools=[bash], tasks=tasks)
    assert (await play(suite, typed("cd d; printf 'x\\n' > b; date > ../run.log; touch /tmp/t")))[1].passed
    _, grade = await play(suite, typed("echo x > d/b; rm a"))
    assert [(one.table, one.key, one.kind) for one in grade.differences] == [("sandbox", "a", "extra_effect")]
    assert (await play(suite, typed("ls"), task_id="own"))[0][0].text == "g"


async def test_each_grader_has_its_own_copy_with_the_hidden_files_and_room_to_work(files, tmp_path):
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden/test").write_text("secret")
    late = f"sleep 600.{uuid.uuid4().int % 10**9}"

    async def first(db):
        assert processes_naming(late) == []
        return (await db.sandbox.run("cp /hidden/test . && rm a && cat test")).stdout == "secret"

    async def second(db, before):
        now, then = [(await side.sandbox.run("ls")).stdout.split() for side in (db, before)]
        return (now, then) == (["a", "d", "f", "full"], ["a", "d", "f"])

    sandbox = Sandbox(files, hidden=tmp_path / "hidden", disk_mb=1)
    suite = Suite("s", sandbox=sandbox, tools=[bash], tasks=[Task("t", "Go.", checks=[first, second])])
    seen, grade = await play(suite, typed(f"setsid {late} & cat /hidden/test; head -c 2M /dev/zero > full"))
    assert "secret" not in seen[0].text
    assert [(check.passed, check.kind) for check in grade.checks] == [(True, "guardrail"), (True, "goal")]


@pytest.mark.parametrize("packed", [False, True])
async def test_a_root_is_writable_and_breaking_it_is_the_models_doing(tmp_path, packed):
    root = folder = small_root(tmp_path / "root")
    (root / "app").mkdir()
    (root / "app/code").write_text("old")
    if packed:
        with tarfile.open(root := tmp_path / "root.tar", "w") as tar:
            tar.add(folder, ".")

    async def grade(db):
        return (await db.sandbox.run("cat code /bin/mine")).stdout == "new\ntool\n"

    suite = Suite("s", sandbox=Sandbox(root=root, workdir="/app"), tools=[bash], tasks=[Task("t", "Go.", grade=grade)])
    job = "echo new > code; echo tool > /bin/mine"
    _, done = await play(suite, typed(job))
    assert (done.passed, [(change.key, change.before) for change in done.changes]) == (True, [("code", "old")])
    assert not (await play(suite, typed(f"{job}; rm /bin/sh")))[1].passed
    assert (folder / "app/code").read_text() == "old" and not (folder / "bin/mine").exists()
    Sandbox().backend.tidy()


async def test_interleaved_trials_see_only_their_own_writes(tmp_path):
    assert await trials_that_saw_only_their_own(tmp_path, 12) == 12


async def test_the_network_is_the_hosts_only_when_asked_for():
    server = await asyncio.start_server(lambda _, writer: (writer.write(b"hello"), writer.close()), "127.0.0.1", 0)
    async with server, opened(Sandbox(network=True)) as sandbox:
        assert (await sandbox.run(f"cat < /dev/tcp/localhost/{server.sockets[0].getsockname()[1]}")).stdout == "hello"


async def test_a_suite_that_lies_among_the_systems_files_is_covered():
    settings = Sandbox()
    settings.suite_folder = next(
        path for path in Path("/usr/share").iterdir() if not path.is_symlink() and any(path.glob("*"))
    )
    async with opened(settings) as sandbox:
        assert (await sandbox.run(f"ls -A {settings.suite_folder}")).stdout == ""


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"files": "nowhere"}, "There is no folder"),
        ({"root": "python:3.12"}, "No image is pulled"),
        ({"network": "no"}, "True or False"),
        ({"memory_mb": "2g"}, "memory_mb must be a whole number"),
        ({"timeout": 0}, "seconds above 0"),
        ({"workdir": "/usr/src"}, "a folder of its own"),
        ({"env": {"A B": "c"}}, "variables' names"),
        ({"files": "..", "hidden": "."}, "the agent would see it"),
    ],
)
def test_wrong_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        Sandbox(**settings)


def test_bash_needs_a_sandbox():
    with pytest.raises(InputError, match="only in a sandbox"):
        Suite("s", tools=[bash], tasks=[Task("t", "Go.", solution=[])])

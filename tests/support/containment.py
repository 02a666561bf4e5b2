"""Trials that misbehave, beside ones that do not. As a program it takes a user's id, and prints what they saw."""

import asyncio
import ctypes
import json
import os
import socket
import sys
import tempfile
from pathlib import Path

from rollmill import Sandbox, Suite, Task, bash, call
from tests.support.episodes import play

LIMITS = {"processes": 24, "disk_mb": 4, "output_kb": 8, "memory_mb": 64}
DO_THE_JOB = "echo done > answer"


def commands(folder, port):
    hold = "python3 -S -c 'import time; held = b\"x\" * (30 << 20); time.sleep(600)'"
    return {
        "read": f"cat {folder}/marker",
        "read through proc": f"cat /proc/[0-9]*/root{folder}/marker",
        "variables": "env; cat /proc/[0-9]*/environ",
        "rights": "grep -E '^(Cap|NoNewPrivs)' /proc/self/status; unshare --user true",
        "descriptors": "ls /proc/self/fd",
        "write": f"for f in {folder} /usr /etc / /dev /.rollmill ..; do touch $f/rollmill-test && echo wrote $f; done",
        "write in tmp": f"mkdir -p {folder} && echo mine > {folder}/marker",
        "link": f"ln -s {folder}/marker to-file; rm -r kept; ln -s {folder} kept; mkfifo pipe",
        "shut out": "rm -r kept; mkdir -p kept/in; touch kept/in/f; chmod 0 kept/in/f kept/in kept /tmp",
        "deep": "mkdir -p $(printf 'deeper/%.0s' {1..700})",
        "odd files": "touch $'\\xff'; ln $'\\xff' same; chmod 0 same; truncate -s 900K {1..20}",
        "connect": f"echo hello > /dev/tcp/127.0.0.1/{port}",
        "processes": "exec sh -c 'for n in $(seq 100); do sleep 600 & echo started; done'",
        "signals": "kill -9 1; kill -9 -1; kill -9 0",
        "disk": "head -c 20M /dev/zero > /tmp/big; stat -c %s /tmp/big; head -c 1M /dev/zero > /dev/shm/more",
        "files": "mkdir /tmp/many; cd /tmp/many; touch {1..3000} 2>/dev/null; ls | wc -l",
        "output": "yes | head -c 80M",
        "memory at once": "python3 -S -c 'b\"x\" * (100 << 20)'",
        "memory together": f"for n in 1 2 3; do {hold} & done; wait",
    }


async def trials(folder):
    (folder / "marker").write_text("the host's secret")
    (folder / "files/kept").mkdir(parents=True)
    (folder / "files/kept/old").write_text("old")

    async def job_is_done(db):
        return (await db.sandbox.run("cat answer")).stdout == "done\n"

    sandbox = Sandbox(files=folder / "files", **LIMITS)
    suite = Suite("contained", sandbox=sandbox, tools=[bash], tasks=[Task("t", "Go.", grade=job_is_done)])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        scripts = {}
        for number, (name, command) in enumerate(commands(folder, listener.getsockname()[1]).items()):
            scripts[name] = [command, "rm -rf /tmp/big /tmp/many 2>/dev/null; echo alive"]
            scripts |= {f"neighbour {number}": [DO_THE_JOB]} if number % 6 == 0 else {}
        plays = (play(suite, [call("bash", command=command) for command in script]) for script in scripts.values())
        ends = await asyncio.gather(*plays)
        listener.setblocking(False)
        try:
            connected = bool(listener.accept())
        except BlockingIOError:
            connected = False
    sandbox.backend.tidy()
    return {
        "user": os.geteuid(),
        "connected": connected,
        "host": {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()},
        "said": {name: [one.text for one in seen] for name, (seen, _) in zip(scripts, ends, strict=True)},
        "passed": [name for name, (_, grade) in zip(scripts, ends, strict=True) if grade.passed],
        "changes": {name: repr(grade.changes) for name, (_, grade) in zip(scripts, ends, strict=True)},
    }


def observe():
    with tempfile.TemporaryDirectory(prefix="rollmill-test-") as folder:
        return asyncio.run(trials(Path(folder)))


def become(user):
    """Python itself may lie where that user cannot read, so all that is imported late is imported first."""
    suite = Suite("first", sandbox=Sandbox(), tools=[bash], tasks=[Task("t", "Go.", grade=lambda db: True)])
    asyncio.run(play(suite, [call("bash", command=":")]))
    Sandbox().backend.tidy()
    os.chdir("/")
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)
    ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, as for any process that the user had started
    tempfile.tempdir = "/tmp"


if __name__ == "__main__":
    become(int(sys.argv[1]))
    print(json.dumps(observe()))

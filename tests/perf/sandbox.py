"""What a sandbox costs, how many can be live, and that trials never see each other's writes. The model is a mock.

python -m tests.perf.sandbox cpu ROOT.tar     a trial of ten commands, here and under podman on the same root
python -m tests.perf.sandbox live 2000        a sweep whose trials each have a sandbox, and wait for one another
python -m tests.perf.sandbox apart 1000       interleaved trials on one database, folder and sandbox

The root: mmdebstrap --variant=essential bookworm ROOT.tar. Run `cpu` as root, under `unshare --net` with lo up.
"""

import asyncio
import ctypes
import json
import os
import resource
import subprocess
import sys
import time
from contextlib import suppress

import psutil

import rollmill
from tests.perf.harness import scratch, verdict
from tests.support import interleaving
from tests.support.counter import family, serving, start
from tests.support.function_model import rows, run, sweep_on, turn, write
from tests.support.sandboxes import typist

TEN = [f"echo {number} >> notes; cat notes" for number in range(10)]
SUITE = """
    from rollmill import Sandbox, Suite, Task, bash

    async def grade(db):
        return (await db.sandbox.run("wc -l < notes")).stdout == "{lines}\\n"

    suite = Suite("s", sandbox=Sandbox(root={root!r}), tools=[bash], tasks=[Task("t", "Go.", grade=grade)])
"""


def cpu_of(work):
    """Of this process and of all that it starts, those that detach too."""

    def used():
        with suppress(ChildProcessError):
            while True:
                os.wait()
        return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))

    before = used()
    work()
    return used() - before


def cpu(root):
    ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER
    with scratch() as folder, serving(typist(lambda _: TEN)) as model:
        suite = write(folder, suite=SUITE.format(root=os.path.abspath(root), lines=10))

        def ours(trials):
            sweep = sweep_on(model, suite, repeats=trials, run={"concurrency": 4})
            assert sum(row["passed"] for row in rows(run(sweep, folder / str(trials)))) == trials

        def podman(*words):
            places = [f"--{name}={folder / name}" for name in ("root", "runroot", "tmpdir")]
            command = ["podman", *places, "--runtime=runc", "--events-backend=none", *words]
            return subprocess.run(command, stdout=subprocess.PIPE, check=True, text=True).stdout

        def theirs():
            limits = ["--ulimit=nofile=4096", "--ulimit=nproc=4096"]
            name = podman("run", "-d", "--pull=never", "--network=none", *limits, "base", "sleep", "600").strip()
            try:
                assert [podman("exec", name, "bash", "-c", command) for command in TEN][-1].count("\n") == 10
            finally:
                podman("rm", "--force", "--time=0", name)

        podman("import", "--quiet", root, "localhost/base")
        ours(1)
        small, large = (cpu_of(lambda trials=trials: ours(trials)) for trials in (20, 220))
        container_s = min(cpu_of(theirs) for _ in range(5))
    print(f"podman: start, ten commands and removal {container_s * 1000:.0f} ms")
    return verdict("a graded trial of ten commands", (large - small) / 200 * 1000, "ms", container_s * 100)


def live(trials):
    with scratch() as folder, serving(typist(lambda _: TEN[:2])) as model:
        held, answer, release = [], model.answer, asyncio.Event()

        async def hold(body):
            held.append(asyncio.get_running_loop())
            await release.wait()
            return answer(body)

        model.answer = lambda body: hold(body) if turn(body) == 1 else answer(body)
        suite = write(folder, suite=SUITE.format(root=None, lines=2))
        sweep = sweep_on(model, suite, repeats=trials, run={"concurrency": trials, "workers": 2})
        (folder / "sweep.json").write_text(json.dumps(sweep))
        free, started = psutil.virtual_memory().available, time.monotonic()
        with start("run", folder / "sweep.json", "--out", folder / "run", stdout=None, stderr=None) as process:
            try:
                while len(held) < trials and process.poll() is None and time.monotonic() - started < 600:
                    time.sleep(0.5)
                shells = 0
                for child in family(process):
                    with suppress(psutil.Error):
                        shells += child.cmdline() == ["/bin/sh", "-s"]
                used = (free - psutil.virtual_memory().available) / 2**30
                print(
                    f"{shells} sandboxes live after {time.monotonic() - started:.0f} s, in {used:.1f} GiB", flush=True
                )
                held[0].call_soon_threadsafe(release.set)
                process.wait(600)
            finally:
                process.kill()
        passed = sum(row["passed"] for row in rows(rollmill.open(folder / "run")))
    print(f"{passed} of {trials} passed after {time.monotonic() - started:.0f} s")
    return shells == passed == trials


def apart(trials):
    with scratch() as folder:
        passed = asyncio.run(interleaving.trials_that_saw_only_their_own(folder, trials))
    print(f"{passed} of {trials} trials saw only their own writes, and the originals are untouched")
    return passed == trials


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    name, argument = sys.argv[1:]
    sys.exit(not (cpu(argument) if name == "cpu" else {"live": live, "apart": apart}[name](int(argument))))

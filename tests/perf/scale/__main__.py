"""Scale and start-up, with default settings and every process counted.

python -m tests.perf.scale live [TRIALS ...]       parked mid-episode, then all finished
python -m tests.perf.scale streams [STREAMS ...]   model streams open at once
python -m tests.perf.scale flat [TRIALS] [BYTES]   memory as trials finish
python -m tests.perf.scale start                   wall time to the first model call, and of small commands
"""

import json
import math
import resource
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from statistics import median

import psutil

from rollmill.store.reader import StoredRun
from tests.perf.harness import ROLLMILL, ROOT, scratch, sweep_for, total_rss, verdict
from tests.perf.scale.suite import TASKS
from tests.support.counter import family

GIB = 1 << 30
GUARD_BYTES = 2 * GIB
"""A run is killed when the machine has less memory than this left."""
LONGEST_S = 1800


class Endpoint(subprocess.Popen):
    def __init__(self, host="127.0.0.1", *options):
        command = [sys.executable, "-m", "tests.perf.scale.endpoint", host, *options]
        super().__init__(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
        self.url = self.stdout.readline().strip()

    def ask(self, command="counts"):
        print(command, file=self.stdin)
        return json.loads(self.stdout.readline())


class Sweep:
    def __init__(self, folder, process):
        self.folder, self.process, self.started, self.peak = folder, process, time.monotonic(), 0

    def memory(self):
        rss = total_rss([psutil.Process(self.process.pid), *family(self.process)])
        self.peak = max(self.peak, rss)
        return rss

    def until(self, condition, step_s=0.5):
        while not condition():
            if self.process.poll() is not None:
                raise RuntimeError((self.folder / "log").read_text()[-3000:])
            if psutil.virtual_memory().available < GUARD_BYTES or time.monotonic() - self.started > LONGEST_S:
                raise RuntimeError(f"stopped by the guard, at {self.memory() / GIB:.1f} GiB")
            if step_s >= 0.5:
                self.memory()
            time.sleep(step_s)
        return time.monotonic() - self.started

    def finish(self, trials):
        seconds = self.until(lambda: self.process.poll() == 0)
        rows = StoredRun(self.folder / "run").trials.to_table(columns=["trial_id", "passed"])
        assert len(rows) == len(rows["trial_id"].unique()) == sum(rows["passed"].to_pylist()) == trials
        return seconds


@contextmanager
def sweeping(urls, trials, concurrency, *, workers=2, park=False, **options):
    with scratch() as folder, (folder / "log").open("w") as log:
        suite = {"use": str(ROOT / "tests/perf/scale/suite.py"), **options} | ({"park": str(folder)} if park else {})
        sweep = sweep_for(suite, urls, repeats=trials // TASKS, concurrency=concurrency, workers=workers)
        (folder / "sweep.json").write_text(json.dumps(sweep))
        command = [*ROLLMILL, "run", folder / "sweep.json", "--out", folder / "run"]
        with subprocess.Popen(command, stdout=log, stderr=log) as process:
            try:
                yield Sweep(folder, process)
            finally:
                process.kill()


def live(*sizes):
    for trials in sizes or (25_000, 250_000, 1_000_000):
        with Endpoint() as endpoint, sweeping(endpoint.url, trials, trials, park=True) as sweep:

            def parked(folder=sweep.folder):
                return sum(int(count.read_text() or 0) for count in folder.glob("*.count"))

            seconds, held = sweep.until(lambda trials=trials: parked() == trials), sweep.memory()
            (sweep.folder / "go").touch()
            total = sweep.finish(trials)
            assert endpoint.ask()["calls"] == 2 * trials
        print(f"{trials:,} parked after {seconds:.0f} s in {held / GIB:.2f} GiB, and all finished after {total:.0f} s")
        yield verdict(f"peak memory with {trials:,} live", sweep.peak / GIB, "GiB", 4 if trials <= 250_000 else 16)


def streams(*sizes):
    for count in sizes or (10_000, 100_000):
        processes = max(2, math.ceil(count / (0.85 * min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 20_000))))
        with ExitStack() as stack:
            endpoints = [stack.enter_context(Endpoint(f"127.0.0.{n + 1}", "hold")) for n in range(processes)]
            sweep = stack.enter_context(sweeping([each.url for each in endpoints], count, count, workers=processes))

            def total(name, endpoints=endpoints):
                return sum(endpoint.ask()[name] for endpoint in endpoints)

            seconds, held = sweep.until(lambda count=count: total("open") == count), sweep.memory()
            for endpoint in endpoints:
                endpoint.ask("release")
            sweep.finish(count)
            lost = total("calls") - 2 * count
        print(f"{count:,} streams open after {seconds:.0f} s, on {processes} workers, in {held / GIB:.2f} GiB")
        yield verdict("streams lost and asked for again", lost, "", 0)


def flat(trials=1_000_000, result_bytes=100):
    """Memory rises and falls with each shard, so the peaks of whole stretches are compared."""
    with Endpoint() as endpoint, sweeping(endpoint.url, trials, 256, result_bytes=result_bytes) as sweep:
        peaks = []
        for fifth in range(1, 6):
            sweep.peak = 0
            sweep.until(lambda fifth=fifth: endpoint.ask()["calls"] >= 2 * trials * fifth // 5)
            peaks.append(sweep.peak)
        seconds = sweep.finish(trials)
    print(f"{trials:,} trials in {seconds:.0f} s; peak MiB by fifth: {', '.join(str(peak >> 20) for peak in peaks)}")
    yield verdict("peak in the last fifth against the second", peaks[4] / peaks[1], "x", 1.1)


RAY_ALONE = """
import threading, time
started = time.monotonic()
from rollmill.cluster.connect import _embed
with _embed(threading.Event()):
    import ray
    ray.get(ray.remote(num_cpus=0)(type("Idle", (), {"ping": lambda self: 1})).remote().ping.remote())
    print(time.monotonic() - started)
"""


def start():
    def first_call(trials, workers):
        with Endpoint() as endpoint, sweeping(endpoint.url, trials, 256, workers=workers) as sweep:
            return sweep.until(lambda: endpoint.ask()["calls"], step_s=0.005)

    def command(*arguments):
        started = time.monotonic()
        subprocess.run([*ROLLMILL, *arguments], check=True, capture_output=True)
        return time.monotonic() - started

    def typical(measure, *arguments):
        return median(measure(*arguments) for _ in range(3))

    yield verdict("--help", typical(command, "--help"), "s", 0.3)
    with Endpoint() as endpoint, sweeping(endpoint.url, 200, 256, workers=0) as sweep:
        sweep.finish(200)
        for name in ("status", "report"):
            yield verdict(f"{name} on 200 trials", typical(command, name, sweep.folder / "run"), "s", 1)
    small, huge = typical(first_call, 100, 0), typical(first_call, 100_000_000, 0)
    yield verdict("first call, workers: 0", small, "s", 1)
    yield verdict("the same with 100 million trials planned", huge / small, "x", 1.1)
    ray = typical(lambda: float(subprocess.check_output([sys.executable, "-c", RAY_ALONE])))
    yield verdict(f"first call, after Ray's own {ray:.2f} s", typical(first_call, 100, 2) - ray, "s", 1.5)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (live, streams, flat, start)}
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    sys.exit(not all(list(parts[sys.argv[1]](*map(int, sys.argv[2:])))))

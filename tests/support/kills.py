"""Killing a sweep at seeded random moments until it is done."""

import random
import time
from collections import Counter
from contextlib import suppress
from itertools import pairwise

import psutil

from rollmill.store.reader import StoredRun
from tests.support import concurrent_agent
from tests.support.counter import family, ray_workers, running, start, wait_until

# Small shards, so that commits and compactions are frequent; and a kill just before or after the n-th file operation.
PRELUDE = """
import os, signal, threading
import rollmill.store.recorder as recorder
import rollmill.store.retention as retention
recorder.SHARD_BYTES = retention.SEGMENT_BYTES = 4000
recorder.WORKER_BYTES = 0
countdown = {countdown}
def deadly(operation):
    def wrapped(*args, **kwargs):
        global countdown
        countdown -= threading.current_thread().name.startswith("rollmill-shards")
        if countdown == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return operation(*args, **kwargs)
    return wrapped
os.fsync, os.replace, os.unlink = map(deadly, (os.fsync, os.replace, os.unlink))
"""
AGENTS = {
    "built-in": {"run": {"concurrency": 10}},
    "concurrent": {
        "agent": {"model": "m", "strategy": concurrent_agent.__file__, "models": {"critic": "c"}},
        "run": {"concurrency": 5},
    },
}
"""Parts of a sweep, each with ten calls in flight."""

_NOTICE_S = 0.05
"""For this long the endpoint may go on answering a process that is gone."""


class Killer:
    """`moments` counts the kills by victim and moment."""

    def __init__(self, sweep, out, model, seed):
        self.sweep, self.out, self.model, self.random = sweep, out, model, random.Random(seed)
        self.log = out.with_suffix(".log")
        self.moments = Counter()
        self.kills_at = []
        """When each was struck, and when the last process that it ended was gone."""

    def launch(self, workers, countdown=-1):
        fresh = not (self.out / "run.json").exists()
        command = ["run", self.sweep, "--out", self.out] if fresh else ["resume", self.out]
        prelude = PRELUDE.format(countdown=countdown)
        with self.log.open("w") as log:
            return start(*command, "--set", f"run.workers={workers}", prelude=prelude, stdout=log, stderr=log)

    def strike(self, workers, moment, victim, worker_kills=0):
        """Start the sweep, and see it killed. Afterwards no process of it is left, and its rows are unique."""
        process = self.launch(workers, self.random.randint(1, 12) if moment == "commit" else -1)
        seen = set()

        def after(calls):
            target = self.model.total + calls
            wait_until(lambda: seen.update(family(process)) or self.model.total >= target or process.poll() is not None)

        if moment == "commit":
            after(10**9)
            victim = "driver"
        elif moment == "start-up":
            time.sleep(self.random.uniform(0, 6 if workers else 1))
        else:
            after(1 if moment == "replay" else self.random.randint(10, 80))
            for _ in range(worker_kills):
                if alive := ray_workers(process):
                    doomed = [self.random.choice(alive)]
                    self._kill(doomed, doomed, "one worker", "running")
                    after(self.random.randint(10, 80))
            time.sleep(self.random.uniform(0, 0.05))
        seen.update(family(process))
        assert process.poll() in (None, -9), f"the sweep ended before its kill: {self.log.read_text()}"
        driver = [] if process.poll() else [psutil.Process(process.pid)]
        self._kill(driver + (list(seen) if victim == "everything" else []), [*driver, *seen], victim, moment)
        process.wait()
        if (self.out / "run.json").exists():
            ids = StoredRun(self.out).trials.to_table(columns=["trial_id"])["trial_id"].to_pylist()
            assert len(ids) == len(set(ids))

    def finish(self):
        assert self.launch(0).wait() == 0, self.log.read_text()

    def _kill(self, processes, doomed, victim, moment):
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        struck = time.monotonic()
        wait_until(lambda: not running(doomed))
        self.kills_at.append((struck, time.monotonic() + _NOTICE_S))
        self.moments[victim, moment] += 1

    def oldest_repeat_s(self):
        """Of the replies that had to be asked for again, how long before its kill the oldest had arrived."""
        ages = [0.0]
        for times in self.model.answered_at.values():
            for answered, again in pairwise(times):
                ages += [struck - answered for struck, gone in self.kills_at if answered < gone and struck < again][:1]
        return max(ages)

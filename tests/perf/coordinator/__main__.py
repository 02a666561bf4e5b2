"""What the driver costs: the real coordinator, journal and shared quota, serving simulated workers through real Ray.

The workers live in two actors, which are not counted. All other processes are: the driver, the quota's actor and Ray's.
The exit status is 1 if the target for 1,000 workers is missed.
"""

import argparse
import asyncio
import gc
import os
import random
import resource
import sys
import time
from collections import Counter
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import uvloop

from rollmill.cluster.connect import open_fleet
from rollmill.runtime import launch
from rollmill.store.lock import Lock
from rollmill.store.reader import StoredRun
from rollmill.sweep.load import load_sweep
from rollmill.sweep.planner import make_plan
from tests.perf.harness import ROOT, descendants, scratch, verdict
from tests.support.counter import write_sweep

HOSTS = 2


class SimulatedFleet:
    """Its links are the real fleet's, each to its share of a host instead of an actor of its own."""

    shared, processes = True, 0

    def __init__(self, real, hosts, workers):
        self._real, self._hosts, self._linked, self.workers = real, hosts, 0, workers

    def link(self, worker_id, job):
        link, host = self._real.link(worker_id, job), self._hosts[self._linked % HOSTS]
        number, exchange = self._linked.to_bytes(4), host.exchange
        self._linked += 1

        async def start():
            await asyncio.sleep(random.random())

        link._actor = SimpleNamespace(
            exchange=SimpleNamespace(remote=lambda orders: exchange.remote(number + orders)), call=host.call
        )
        link.start, link.wake, link.close = start, lambda: None, lambda: asyncio.sleep(0)
        return link

    async def refresh(self, progress, cores):
        await self._real.refresh(progress, cores)


def usage():
    """By kind of process, CPU seconds so far and resident bytes. Shared libraries count once, with the driver."""
    cpu_s, rss = Counter(driver=time.process_time(), loop=time.thread_time()), Counter()
    rss["driver"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    for process in descendants():
        with suppress(psutil.Error):
            if "ray::Host" not in (command := " ".join(process.cmdline())):
                kind = "quota" if "_QuotaActor" in command else "ray"
                cpu_s[kind] += sum(process.cpu_times()[:2])
                rss[kind] += process.memory_full_info().uss
    return cpu_s, rss


async def serve(plan, out, real, options):
    """Fill the workers, and measure that many seconds of their traffic."""
    import ray

    from tests.perf.coordinator.workers import Host

    cell, filled, stop = plan.job.cells[0], asyncio.Event(), asyncio.Event()
    columns = {"suite": cell.suite, "arm": cell.arm, "factors": cell.factors, "task_hash": "0" * 32}
    actor = ray.remote(num_cpus=0, enable_task_events=False, max_concurrency=2 * options.workers)(Host)
    hosts = [actor.remote(columns, options.call_seconds, options.row_bytes, options.reply_bytes) for _ in range(HOSTS)]

    @asynccontextmanager
    async def simulated(*_):
        yield SimulatedFleet(real, hosts, options.workers)

    async def play(playing):
        return sum(await asyncio.gather(*(host.play.remote(playing) for host in hosts)), Counter())

    def watch(progress):
        if progress.live == options.live:
            filled.set()

    async def measure():
        try:
            await filled.wait()
            await asyncio.sleep(2)  # for the last openings
            (before, _), began = usage(), time.monotonic()
            while (await play(True))["worker_s"] < options.seconds * options.workers:
                await asyncio.sleep(0.5)
            counts, (after, _) = await play(False), usage()
            return counts, after - before, time.monotonic() - began, usage()[1]
        finally:
            stop.set()

    await play(False)
    measuring = asyncio.create_task(measure())
    with patch.object(launch, "open_fleet", simulated), patch.object(launch.Session, "checked_first", lambda _, s: s):
        outcome = await launch.execute(plan, str(out), on_progress=watch, stop=stop)
    assert measuring.done(), outcome.reason
    scored = sum(arm.scored for arm in outcome.progress.arms)
    assert StoredRun(out).trials.count_rows() == scored > 0.9 * measuring.result()[0]["rows"]
    return measuring.result()


async def main(options):
    with scratch() as folder:
        per_minute = options.live / options.call_seconds * 60
        sweep = write_sweep(
            folder,
            SimpleNamespace(url="http://127.0.0.1:9/v1"),
            tasks=100,
            repeats=options.live,
            endpoint={"limits": {"rpm": per_minute, "tpm": per_minute * 2000}},
            run={"workers": options.workers, "concurrency": options.live},
        )
        plan = make_plan(load_sweep(str(sweep), {}))
        async with open_fleet(plan, None) as real:
            counts, cpu_s, wall_s, rss = await serve(plan, folder / "run", real, options)
    seconds, loop_s = counts["worker_s"] / options.workers, cpu_s.pop("loop")
    print(
        f"{options.workers:,} workers, {options.live:,} live trials, {options.call_seconds:g} s a call, "
        f"rows of {options.row_bytes:,} bytes; {seconds:.0f} s of traffic took {wall_s:.0f} s\n"
        f"  each second: {counts['messages'] / seconds:,.0f} messages, {counts['rows'] / seconds:,.0f} rows, "
        f"{counts['unpacked'] / seconds / 1e6:.0f} MB sent as {counts['sent'] / seconds / 1e6:.0f}\n"
        f"  cores: the driver {cpu_s['driver'] / seconds:.2f} ({loop_s / seconds:.2f} on its event loop), "
        f"the quota's actor {cpu_s['quota'] / seconds:.2f}, Ray's processes {cpu_s['ray'] / seconds:.2f}\n"
        f"  CPU a message: {cpu_s.total() / counts['messages'] * 1e3:.2f} ms\n"
        f"  MiB: the driver's peak {rss['driver'] >> 20:,}, the quota's actor {rss['quota'] >> 20:,}, "
        f"Ray's processes {rss['ray'] >> 20:,}"
    )
    met = [
        verdict("CPU", cpu_s.total() / seconds, "cores", 1),
        verdict("memory", rss.total() / 2**30, "GiB", 1),
    ]
    return all(met) or options.workers > 1000


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--live", type=int, default=1_000_000)
    parser.add_argument("--call-seconds", type=float, default=30, help="How long a model call takes.")
    parser.add_argument("--row-bytes", type=int, default=16_000)
    parser.add_argument("--reply-bytes", type=int, default=400)
    parser.add_argument("--seconds", type=float, default=30, help="Of traffic to measure.")
    parser.add_argument("--no-shared-disk", action="store_true", help="Workers cannot reach the run directory.")
    options = parser.parse_args()
    if options.no_shared_disk:
        patch.object(Lock, "token", "not the one in the directory").start()
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])  # for the hosts
    gc.set_threshold(100_000)  # as the command does
    sys.exit(not uvloop.run(main(options)))

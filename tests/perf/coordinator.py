"""The real coordinator, recorder and quota service, serving simulated workers.

Each simulated worker reports as often as a real one would, with the replies and rows of that much time, so a message
holds the same on a busy machine as on an idle one. The simulation's own CPU time is taken out. Ray's cost in the driver
is measured apart, with real actors that answer with one of those messages.
"""

import argparse
import asyncio
import gc
import random
import resource
import sys
import time
from collections import deque
from contextlib import asynccontextmanager, suppress
from itertools import islice
from types import SimpleNamespace
from unittest.mock import patch

import msgspec
import psutil
import uvloop

from rollmill.cluster.connect import open_fleet
from rollmill.runtime import launch
from rollmill.sweep.load import load_sweep
from rollmill.sweep.planner import make_plan
from rollmill_workers.host.worker import POLL_S
from rollmill_workers.messages import JournalEntry, Load, Orders, Report, Waiting
from rollmill_workers.quota.messages import Ask, EndpointReport, QuotaReport, Traffic
from rollmill_workers.rows import Row
from tests.perf.harness import descendants, scratch, verdict
from tests.support.counter import write_sweep

CALLS = 8
TOKENS = 2000
REPLY_BYTES = 400
_decode, _encode = msgspec.msgpack.Decoder(Orders).decode, msgspec.msgpack.Encoder().encode


class Text:
    """Slices of seeded words, which compress about as well as transcripts do."""

    def __init__(self):
        self._random = random.Random(0)
        words = [self._random.randbytes(3).hex() for _ in range(300)]
        self._text = " ".join(self._random.choices(words, k=2_000_000)).encode()

    def take(self, size):
        start = self._random.randrange(len(self._text) - size)
        return self._text[start : start + size]


class SimulatedWorker:
    def __init__(self, fleet):
        self._fleet, self._live, self._units = fleet, deque(), {}
        self._woken = asyncio.Event()
        self._calls_due, self._rows_due, self._position = random.random(), random.random(), 0

    async def start(self):
        await asyncio.sleep(random.random())

    def wake(self):
        self._woken.set()

    async def close(self):
        pass

    async def exchange(self, message):
        if self._fleet.seconds >= self._fleet.until_s:  # storage may be behind, and gets no more to do
            await self._woken.wait()
            return _encode(Report(QuotaReport()))
        fleet, began = self._fleet, time.thread_time()
        orders = _decode(message)
        self._live += orders.leases
        for allowance in orders.quota.endpoints.get("local", ()):
            self._units[allowance.kind] = allowance.units
        seconds = 0 if orders.hurry or orders.stop else max(POLL_S, orders.gather_s)
        report = _encode(self._report(seconds * fleet.measuring))
        if fleet.measuring and seconds:
            fleet.messages += 1
            fleet.seconds += seconds / fleet.workers
            fleet.bytes += len(report)
            fleet.sample = message, report
        fleet.own_s += time.thread_time() - began
        await asyncio.sleep(seconds)
        return report

    def _report(self, seconds):
        fleet, live = self._fleet, self._live
        rate = len(live) / fleet.call_s
        calls, self._calls_due = divmod(self._calls_due + rate * seconds, 1)
        ended, self._rows_due = divmod(self._rows_due + rate * seconds / CALLS, 1)
        calls, rows = int(calls), [self._row(live.popleft()) for _ in range(int(ended))]
        speaking = islice(live, self._position, self._position + calls)
        replies = [JournalEntry(lease.trial_id, 0, fleet.text.take(REPLY_BYTES)) for lease in speaking]
        self._position = (self._position + calls) % max(1, len(live) - calls)
        fleet.rows += len(rows)
        traffic = Traffic(
            calls, replies=calls, tokens=calls * TOKENS, seconds=calls * fleet.call_s, in_flight=len(live)
        )
        asks = [
            Ask(
                "",
                kind,
                self._units.get(kind, 0),
                used=calls * call_units,
                want=int(rate * call_units) + 1,
                call_units=call_units,
            )
            for kind, call_units in (("rpm", 1), ("tpm", TOKENS))
        ]
        quota = QuotaReport({"local": EndpointReport({"m": traffic}, asks)}, spent_usd=calls * 1e-3)
        oldest = [Waiting(lease.trial_id, 60, "the agent's model") for lease in islice(live, 10)]
        return Report(quota, rows, [], replies, load=Load(10**6, busy=0.1, oldest=oldest))

    def _row(self, lease):
        cell = self._fleet.job.cells[lease.cell]
        return Row(
            trial_id=lease.trial_id,
            suite=cell.suite,
            task_id=lease.task_id,
            task_hash=lease.task_hash,
            arm=cell.arm,
            factors=cell.factors,
            repeat=lease.repeat,
            reward=1.0,
            passed=True,
            stop_reason="finished",
            cost_usd=CALLS * 1e-3,
            messages=b'["%s"]' % self._fleet.text.take(self._fleet.row_bytes),
        )


class SimulatedFleet:
    shared, processes = True, 0

    def __init__(self, job, options):
        self.job, self.workers, self.call_s = job, options.workers, options.call_seconds
        self.row_bytes, self.text, self.measuring = options.row_bytes, Text(), False
        self.until_s = options.seconds
        self.messages = self.rows = self.bytes = self.seconds = self.own_s = 0

    def link(self, worker_id, job):
        return SimulatedWorker(self)

    async def refresh(self, progress, cores):
        pass


def actor_cpu_s():
    """The shared quota's actor is a process of its own."""
    for process in descendants():
        with suppress(psutil.Error):
            if "_QuotaActor" in " ".join(process.cmdline()):
                return sum(process.cpu_times()[:2])
    raise RuntimeError("the shared quota's actor is not running")


async def serve(plan, out, options):
    """Fill the workers, then measure until the run is stopped and all of it is in Parquet."""
    fleet, stop, start = SimulatedFleet(plan.job, options), asyncio.Event(), SimpleNamespace()

    @asynccontextmanager
    async def simulated(plan, address, scratch):
        yield fleet

    def watch(progress):
        if not fleet.measuring and progress.live == options.live:
            print(f"filled {progress.workers:,} workers in {time.process_time() - cpu_s - fleet.own_s:.1f} CPU seconds")
            fleet.measuring, fleet.own_s, start.cpu_s, start.wall = True, 0, time.process_time(), time.monotonic()
            start.loop_s, start.actor_s = time.thread_time(), actor_cpu_s()
        if fleet.seconds >= options.seconds and not stop.is_set():
            fleet.wall_s, fleet.actor_s = time.monotonic() - start.wall, actor_cpu_s() - start.actor_s
            stop.set()

    cpu_s = time.process_time()
    with patch.object(launch, "open_fleet", simulated):
        outcome = await launch.execute(plan, str(out), on_progress=watch, stop=stop)
    assert sum(arm.scored for arm in outcome.progress.arms) == fleet.rows > 0, outcome.reason
    fleet.cpu_s = time.process_time() - start.cpu_s - fleet.own_s + fleet.actor_s
    fleet.loop_s = time.thread_time() - start.loop_s - fleet.own_s
    return fleet


async def ray_cost(fleet, orders, report, actors=4, calls=500):
    """The driver's CPU seconds for one exchange through `RayLink`, and the event loop's part of them."""
    import ray

    class Echo:
        async def start(self, *arguments):
            return True

        async def exchange(self, message):
            return report

    async def converse(link, count):
        for _ in range(count):
            await link.exchange(orders)

    fleet._setup.actor = ray.remote(num_cpus=0, enable_task_events=False)(Echo)
    links = [fleet.link(str(number)) for number in range(actors)]
    await asyncio.gather(*(link.start() for link in links))
    await asyncio.gather(*(converse(link, 20) for link in links))
    cpu_s, loop_s = time.process_time(), time.thread_time()
    await asyncio.gather(*(converse(link, calls) for link in links))
    return (time.process_time() - cpu_s) / actors / calls, (time.thread_time() - loop_s) / actors / calls


async def main(options):
    with scratch() as folder:
        per_minute = options.live / options.call_seconds * 60
        sweep = write_sweep(
            folder,
            SimpleNamespace(url="http://127.0.0.1:9/v1"),
            tasks=100,
            repeats=options.live,
            endpoint={"limits": {"rpm": per_minute, "tpm": per_minute * TOKENS}},
            run={"workers": options.workers, "concurrency": options.live},
        )
        plan = make_plan(load_sweep(str(sweep), {}))
        async with open_fleet(plan, None) as real:  # the shared quota is a real Ray actor
            fleet = await serve(plan, folder / "run", options)
            ray_s, ray_loop_s = await ray_cost(real, *fleet.sample)
    rate, own_s = fleet.messages / fleet.seconds, fleet.cpu_s / fleet.messages
    cores, loop = rate * (own_s + ray_s), rate * (fleet.loop_s / fleet.messages + ray_loop_s)
    print(
        f"{options.workers:,} workers, {options.live:,} live trials, {options.call_seconds:g} s a call, "
        f"rows of {options.row_bytes:,} bytes\n"
        f"  each second: {rate:,.0f} messages, {fleet.rows / fleet.seconds:,.0f} rows, "
        f"{fleet.bytes / fleet.seconds / 1e6:.0f} MB ({fleet.seconds:.0f} s of traffic took {fleet.wall_s:.0f} s)\n"
        f"  CPU a message: {own_s * 1e3:.2f} ms ({fleet.actor_s / fleet.messages * 1e3:.2f} of it the quota's actor)"
        f" + Ray {ray_s * 1e3:.2f} ms\n"
        f"  load: {cores:.2f} cores, {loop:.2f} of them on the event loop\n"
        f"  one core is full at {rate / cores:,.0f} such messages, or {fleet.rows / fleet.seconds / cores:,.0f} rows, "
        f"a second\n  peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10:,} MiB"
    )
    return verdict("coordinator, storage and quota, without Ray", rate * own_s, "cores", 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--live", type=int, default=1_000_000)
    parser.add_argument("--call-seconds", type=float, default=30, help="How long a model call takes.")
    parser.add_argument("--row-bytes", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=15, help="Of traffic to measure.")
    gc.set_threshold(100_000)  # as the command does
    sys.exit(not uvloop.run(main(parser.parse_args())))

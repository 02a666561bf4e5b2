"""Trials of 30 turns, whose conversation of 260 KB is their own, over every process.

python -m tests.perf.long [cpu] [memory] [live] [--agent built-in|function] [--sizes SMALL LARGE] [--live TRIALS]

LONG_TEXT=accents or emoji puts such a character in every message. The exit status is 1 if a target is missed.
"""

import argparse
import asyncio
import sys

import orjson
import uvloop

from tests.perf import harness
from tests.perf.long.text import REPLY_CHARACTERS, stretch
from tests.perf.loop8.mock import Mock, events
from tests.perf.loop8.suite import TASKS
from tests.perf.loop8.workload import SYSTEM, TOOLS, TURNS
from tests.support import loop_agent

AGENTS = {"built-in": "tool-calling", "function": loop_agent.__file__}
LIVE = 100
MOCK_CALLS = 5000
"""At once. The mock is one process, with a descriptor for each connection."""
CPU_SIZES, MEMORY_SIZES = (600, 3600), (1000, 3000)
HELD, PEAK = 1.25, 1.6
SHARED_BYTES = len(orjson.dumps([SYSTEM, TOOLS]))
GIB = 1 << 30


class LongMock(Mock):
    def __init__(self):
        super().__init__()
        self.last_requests, self.streams = [], True

    def events(self, turn):
        if turn == TURNS - 1:
            self.last_requests.append(self.last_request_bytes)
        text, step = stretch(REPLY_CHARACTERS), REPLY_CHARACTERS // 20
        if not self.streams:
            return [b"".join(events(turn, [text]))]
        return events(turn, [text[at : at + step] for at in range(0, len(text), step)])

    @property
    def conversation_bytes(self):
        """Of a last request, less what all trials have in common."""
        return sum(self.last_requests) / len(self.last_requests) - SHARED_BYTES


class Long:
    def __init__(self, mock, base_url):
        self.mock, self.base_url = mock, base_url

    async def bare(self, trials, live):
        with harness.scratch() as folder:
            command = [sys.executable, "-m", "tests.perf.long.bare", self.base_url, trials, live, folder / "out"]
            return await harness.measure(command)

    async def rollmill(self, agent, trials, live, workers=1, **options):
        suite = {"use": str(harness.ROOT / "tests/perf/long/suite.py"), **options}
        sweep = harness.sweep_for(suite, self.base_url, repeats=trials // TASKS, concurrency=live, workers=workers)
        sweep["agent"]["strategy"] = AGENTS[agent]
        sweep["run"]["tool_timeout"] = 3600
        if live > MOCK_CALLS:
            sweep["endpoints"]["mock"]["limits"] = {"max_in_flight": MOCK_CALLS}
        return await harness.measure_sweep(sweep, passes=trials, timeout=3600, max_rss=2 * GIB + live * 600_000)

    async def all_at_once(self, agent, trials, workers=1):
        """Bytes in use with every trial in its last tool, and the most until all have sent a request and ended."""
        with harness.scratch() as folder:
            parked, peak = None, 0
            run = asyncio.create_task(self.rollmill(agent, trials, trials, workers, park=str(folder)))
            while not run.done() and parked is None:
                if sum(int(count.read_text() or 0) for count in folder.glob("*.count")) == trials:
                    await asyncio.sleep(1)
                    parked = harness.total_rss(family := harness.descendants())
                await asyncio.sleep(0.02)
            (folder / "go").touch()
            while not run.done():
                peak = max(peak, harness.total_rss(family))
                await asyncio.sleep(0.01)
            return parked, max(peak, (await run).peak_rss)


async def cpu(long, options):
    small, large = options.sizes or CPU_SIZES

    async def slopes(run):
        low, high = await run(small), await run(large)
        driver_s = high.cpu_by_process["main"] - low.cpu_by_process["main"]
        return (high.cpu_s - low.cpu_s) / (large - small) * 1000, driver_s / (large - small) * 1000

    floor, _ = await slopes(lambda trials: long.bare(trials, LIVE))
    print(f"a conversation has {long.mock.conversation_bytes / 1000:.0f} KB; the bare loop takes {floor:.1f} ms")
    for agent in options.agent:
        ours, driver = await slopes(lambda trials, agent=agent: long.rollmill(agent, trials, LIVE))
        yield harness.verdict(f"{agent}: {ours:.1f} ms, against the bare loop", ours / floor, "x", 1)
        yield harness.verdict(f"{agent}: the driver's share of the CPU", 100 * driver / ours, "%", 3)


async def memory(long, options):
    sizes = options.sizes or MEMORY_SIZES
    for agent in options.agent:
        figures = []
        for trials in sizes:
            long.mock.hold = hold = harness.Hold(trials)
            parked, peak = await long.all_at_once(agent, trials)
            figures.append((parked, hold.rss, peak))
            long.mock.hold = None
        each = (sizes[1] - sizes[0]) * long.mock.conversation_bytes
        parked, calling, peak = ((high - low) / each for low, high in zip(*figures, strict=True))
        yield harness.verdict(f"{agent}: a live trial, in a tool", parked, "x", HELD)
        yield harness.verdict(f"{agent}: a live trial, in a model call", calling, "x", HELD)
        yield harness.verdict(f"{agent}: the peak, all at once", peak, "x", PEAK)


async def live(long, options):
    long.mock.streams = False  # which would take the mock most of the time
    parked, peak = await long.all_at_once(options.agent[0], options.live, workers=2)
    whole = options.live * long.mock.conversation_bytes
    print(f"{options.live:,} live at once in {parked / GIB:.2f} GiB, and {peak / GIB:.2f} at the peak, Ray included")
    yield harness.verdict("the peak, less a GiB for start-up", (peak - GIB) / whole, "x", PEAK)


async def main():
    parts = {part.__name__: part for part in (cpu, memory, live)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts), help="by default, all")
    parser.add_argument("--agent", nargs=1, choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--sizes", nargs=2, type=int, help=f"trials in the two runs of a slope, in {TASKS}s")
    parser.add_argument("--live", type=int, default=25_000)
    options = parser.parse_args()
    async with (mock := LongMock()).listen() as base_url:
        long = Long(mock, base_url)
        return not all([met for name in options.parts or parts async for met in parts[name](long, options)])


if __name__ == "__main__":
    sys.exit(uvloop.run(main()))

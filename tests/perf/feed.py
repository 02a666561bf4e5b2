"""The feed against whole batches, its memory over many groups, and what its sampler gains.

python -m tests.perf.feed stragglers [--seconds 60]
python -m tests.perf.feed memory [--groups 100000]
python -m tests.perf.feed sampler [--seeds 3]
"""

import argparse
import asyncio
import math
import random
import tempfile
import time
from itertools import cycle, islice, product
from statistics import fmean

import psutil

import rollmill
from tests.support.counter import serving
from tests.support.token_server import TokenServer, sweep_for, task_of

GROUP_SIZE = BATCH = 8
TRAIN_S = 0.5
MEDIAN_TURN_S = 0.2


class LongTail(TokenServer):
    """A turn's length is log-normal, with a standard deviation of `sigma` in the logarithm."""

    def __init__(self, sigma):
        super().__init__()
        self.keep_requests = False
        self.latency = lambda body: random.Random(body["seed"]).lognormvariate(math.log(MEDIAN_TURN_S), sigma)


async def train(batches, feed, seconds, max_staleness):
    """A trainer whose step takes TRAIN_S. The first batch, which holds the start-up, is not timed."""
    step, started, behind = 0, None, []
    while started is None or time.monotonic() - started < seconds:
        behind += [step - group.policy_version for group in await batches()]
        await asyncio.sleep(TRAIN_S)
        step += 1
        await feed.set_policy(step)
        started = started or time.monotonic()
    assert max(behind) <= max_staleness
    return (step - 1) * BATCH / (time.monotonic() - started) * 60, max(behind), fmean(behind)


async def compare(server, seconds, bounds):
    sweep = sweep_for(server, tasks=64, concurrency=BATCH * GROUP_SIZE)

    async def measure(bound):
        options = {"group_size": GROUP_SIZE, "drop_flat": False, "max_staleness": bound}
        with tempfile.TemporaryDirectory() as out:
            async with rollmill.Feed(sweep, out=out, **options) as feed:
                tasks = cycle(feed.task_ids())

                async def batches():
                    if bound is None:
                        return await feed.rollout(islice(tasks, BATCH))
                    return [await anext(feed) for _ in range(BATCH)]

                result = await train(batches, feed, seconds, bound or 0)
                return *result, feed.stats.drop_rate

    # Side by side, so that all meet the same machine.
    results = await asyncio.gather(*map(measure, [None, *bounds]))
    print("mode             groups/min  ratio  most behind  mean behind  dropped")
    for bound, (rate, most, mean, dropped) in zip([None, *bounds], results, strict=True):
        mode = "whole batches" if bound is None else f"max_staleness={bound}"
        print(f"{mode:16} {rate:10.0f} {rate / results[0][0]:6.2f} {most:12} {mean:12.2f} {dropped:8.1%}")


class Characters:
    """The least tokenizer."""

    def apply_chat_template(self, messages, **_):
        return "".join(message["content"] for message in messages)

    def encode(self, text, **_):
        return list(text.encode())

    def decode(self, ids, **_):
        return bytes(ids).decode()


async def coin(request):
    return rollmill.Sample(b"yes" if request.seed >> 7 & 1 else b"no!", [-0.5] * 3)


def memory(groups):
    """Workers run in this process, so that its memory is everything's."""
    tasks = [rollmill.Task(f"t{n}", "Yes or no? " * 20, says=["yes"]) for n in range(1000)]
    sweep = {"suites": [{"use": rollmill.Suite("coin", tasks=tasks)}], "run": {"concurrency": 512}}
    policy, process = rollmill.TokenPolicy(coin, Characters()), psutil.Process()
    with tempfile.TemporaryDirectory() as out:
        with rollmill.Feed(sweep, out=out, group_size=2, drop_flat=False, policy=policy) as feed:
            for count, _ in enumerate(islice(feed, groups), 1):
                if count % 100 == 0:
                    feed.set_policy()
                if count % (groups // 10) == 0:
                    print(f"{count:9,} groups {process.memory_info().rss / 2**20:6.0f} MiB", flush=True)
            stats = feed.stats
        print(f"{time.process_time() / stats.scored_trials * 1000:.2f} ms of CPU a trial; {stats}")
        print(f"{rollmill.open(out).trials.count_rows():,} rows")


def useful_share(server, tasks, seed, sampler):
    """Of the first 1,000 groups or so, in groups of four, with 16 groups under way."""
    sweep = sweep_for(server, tasks=tasks, concurrency=64, seed=seed)
    with tempfile.TemporaryDirectory() as out, rollmill.Feed(sweep, out=out, group_size=4, sampler=sampler) as feed:
        while (stats := feed.stats).scored_trials < 4000:
            next(feed)
    return 1 - stats.drop_rate


def compare_samplers(server, seeds):
    """On 23% of the tasks a trial passes half the time, so 20% of all groups have a signal. The rest never vary."""

    def choose(body):
        task = int(task_of(body)[1:])
        return body["seed"] >> 7 & 1 if task % 100 < 23 else task % 2

    server.choose, server.keep_requests = choose, False
    print(" tasks  seed  in order  SignalSampler  ratio")
    for tasks, seed in product([100, 10_000], range(seeds)):
        plain, steered = (useful_share(server, tasks, seed, one) for one in (None, rollmill.SignalSampler()))
        print(f"{tasks:6,} {seed:5} {plain:9.1%} {steered:14.1%} {steered / plain:6.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["stragglers", "memory", "sampler"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--sigma", type=float, default=1)
    parser.add_argument("--groups", type=int, default=100_000)
    arguments = parser.parse_args()
    if arguments.what == "memory":
        memory(arguments.groups)
    elif arguments.what == "sampler":
        with serving(TokenServer()) as served:
            compare_samplers(served, arguments.seeds)
    else:
        with serving(LongTail(arguments.sigma)) as served:
            asyncio.run(compare(served, arguments.seconds, [2, 4]))

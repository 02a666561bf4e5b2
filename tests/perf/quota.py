"""Whole sweeps on Ray against endpoints that enforce limits by the second: python -m tests.perf.quota [PART...]

Use is what the endpoint accepted, from the first request until 90% are in, over what its limit allows in that time.
"""

import asyncio
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import psutil
import ray

import rollmill
from rollmill.cluster import connect
from rollmill.simulator.behaviour import Behaviour, ServerFaults
from rollmill.simulator.server import Simulator
from rollmill_tasks.loader import SuiteRef
from rollmill_workers import pool
from rollmill_workers.models.retries import Replicas
from rollmill_workers.models.turn import Caller, Turn, Usage
from rollmill_workers.quota.client import QuotaClient
from rollmill_workers.settings import Limits, Price
from tests.perf.harness import scratch, sweep_for, verdict
from tests.support import quota_simulation
from tests.support.billing_endpoint import BillingModel, billed_sweep
from tests.support.budget_simulation import billed_share
from tests.support.counter import STEPS, Model, cli, family, serving, start, wait_until, write_sweep
from tests.support.limited_endpoint import TOKENS_PER_CALL, LimitedModel
from tests.support.paced_suite import call_times, paced_sweep
from tests.support.quota_simulation import Server, job_of, spec_of
from tests.support.rate_limiters import LIMITERS, SlidingWindow

PER_S = 100
SECONDS = 30
UNEVEN = """import asyncio
    Path(__file__).with_name(f"worker-{os.getpid()}").touch()
    rank = sorted(path.name for path in Path(__file__).parent.glob("worker-*")).index(f"worker-{os.getpid()}")
    await asyncio.sleep([0, 0.1, 0.5, 1][rank])"""
"""The tool takes a different time in each worker."""


def launch(folder, model, *, limits, calls, address=None, tool=UNEVEN, **run):
    run = {"workers": 4, "concurrency": 256} | run
    endpoint = {"limits": limits, "max_attempts": 8}
    sweep = write_sweep(folder, model, tasks=10, repeats=calls // STEPS // 10, tool=tool, endpoint=endpoint, run=run)
    suite = folder / "counter.py"
    suite.write_text(suite.read_text().replace("def add", "async def add"))
    return start("run", sweep, "--out", folder / "run", *(["--address", address] if address else []))


def finish(*processes):
    for process in processes:
        try:
            errors = process.communicate(timeout=300)[1]
        finally:
            process.kill()
        assert process.returncode == 0, errors


def judge(label, model, per_s, least_use, most_refused):
    # The last trials of a sweep are in their tools, so too few calls wait to fill any quota.
    use = model.rate(end=model.accepted[int(len(model.accepted) * 0.9)][0]) / per_s
    return all(
        [
            verdict(f"{label}: unused", 100 * (1 - use), "%", 100 * (1 - least_use)),
            verdict(f"{label}: refused", 100 * model.refused_share, "%", 100 * most_refused),
        ]
    )


def limited(label, limiter, limits, least_use, most_refused, amount=1):
    model = LimitedModel(LIMITERS[limiter](PER_S * amount), amount=amount, latency=0.05, retry_after=1)
    with scratch() as folder, serving(model):
        finish(launch(folder, model, limits=limits, calls=PER_S * SECONDS))
    return judge(f"{label}, {limiter}", model, PER_S * amount, least_use, most_refused)


def requests():
    return [limited("rpm", limiter, {"rpm": PER_S * 60}, 0.97, 0.001) for limiter in ("fixed", "sliding")]


def tokens():
    limits = {"tpm": PER_S * 60 * TOKENS_PER_CALL}
    return [limited("tpm", limiter, limits, 0.95, 0.03, TOKENS_PER_CALL) for limiter in ("fixed", "sliding")]


def undeclared():
    return [limited("undeclared", limiter, {}, 0.85, 0.03) for limiter in LIMITERS]


def two_sweeps():
    """Two processes on one cluster. Their shared quota actor is killed half-way."""
    model = LimitedModel(LIMITERS["fixed"](PER_S), latency=0.05)
    with scratch() as folder, serving(model), connect._embed(threading.Event()):
        address = ray.get_runtime_context().gcs_address
        settings = {"limits": {"rpm": PER_S * 60}, "address": address, "workers": 2}
        sweeps = [
            launch(folder / str(share), model, calls=share * PER_S * SECONDS // 2, **settings) for share in (1, 2)
        ]
        wait_until(lambda: len(model.accepted) > PER_S * SECONDS / 2)
        (actor,) = ray.util.list_named_actors(all_namespaces=True)
        ray.kill(ray.get_actor(**actor))
        finish(*sweeps)
        wait_until(lambda: not ray.util.list_named_actors(all_namespaces=True), timeout=60)
    return [judge("two sweeps, actor killed", model, PER_S, 0.9, 0.001)]


def _waiting(trials, rpm, workers):
    with scratch() as folder, serving(Model()) as model:
        process = launch(
            folder, model, limits={"rpm": rpm}, calls=100_000 * STEPS, concurrency=trials, workers=workers, tool=""
        )
        try:
            wait_until(
                lambda: model.total and rollmill.open(folder / "run").progress().waiting_for_quota > 0.9 * trials, 300
            )
            time.sleep(3)
            ours = [psutil.Process(process.pid), *family(process)]
            before, began = _cpu(ours), time.monotonic()
            time.sleep(20)
            used = {name: (cpu - before[name]) / (time.monotonic() - began) for name, cpu in _cpu(ours).items()}
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate()
    print("  " + ", ".join(f"{name} {100 * share:.1f}%" for name, share in used.items()))
    return 100 * sum(used.values())


def waiting():
    """The figures include the calls that do get through, and storing their trials."""
    return [
        verdict(f"{trials:,} waiting at {rpm} rpm, workers: {workers}", _waiting(trials, rpm, workers), "%", 5)
        for trials, rpm, workers in ((100_000, 600, 0), (100_000, 60, 2), (100_000, 600, 2), (100, 600, 2))
    ]


def _cpu(processes):
    seconds = {}
    for process in processes:
        with suppress(psutil.Error):
            seconds[process.name()] = seconds.get(process.name(), 0) + sum(process.cpu_times()[:2])
    return seconds


async def _office(behaviour, price=None, **run):
    simulator = Simulator([SuiteRef("office", {})], behaviour)
    with scratch() as folder:
        async with simulator.listen() as url:
            sweep = sweep_for({"use": "office", "limit": 100}, url, repeats=3, concurrency=1000, workers=4)
            sweep["endpoints"]["mock"] |= {"timeouts": {"idle": 3}}
            sweep["models"]["mock"]["price"] = price
            sweep["run"] |= run
            result = await rollmill.run_async(sweep, out=folder / "run", quiet=True)
            return result.trials.to_table().sort_by("trial_id").to_pylist(), simulator.stats


def headers():
    """An undeclared limit that the simulated model states in its headers."""
    stats = asyncio.run(_office(Behaviour(limits=Limits(rpm=2 * PER_S * 60))))[1]
    seconds = list(stats.per_second)[: len(stats.per_second) * 3 // 4]
    use = sum(second.calls - second.refused for second in seconds) / (seconds[-1].second - seconds[0].second + 1)
    return [
        verdict("undeclared, with headers: unused", 100 * (1 - use / (2 * PER_S)), "%", 15),
        verdict("undeclared, with headers: refused", 100 * stats.refused / stats.calls, "%", 3),
    ]


def faults():
    clean, _ = asyncio.run(_office(Behaviour()))
    faulty, stats = asyncio.run(_office(Behaviour(faults=ServerFaults.evenly(0.2))))
    print(f"  {len(clean)} trials; {stats.faults.total()} of {stats.calls} calls failed")
    rewards = {row["trial_id"]: row["reward"] for row in faulty}
    return [
        verdict("20% faults: rewards that differ", sum(rewards.get(r["trial_id"]) != r["reward"] for r in clean), "", 0)
    ]


def budget():
    def billed(stats):
        return (stats.input_tokens + 4 * stats.output_tokens) / 1e6

    price = {"input": 1, "output": 4}
    cap = billed(asyncio.run(_office(Behaviour(), price=price))[1]) / 3
    rows, stats = asyncio.run(_office(Behaviour(latency=0.05), price=price, budget_usd=cap))
    scored = sum(row[column] or 0 for row in rows for column in ("cost_usd", "user_cost_usd", "judge_cost_usd"))
    return [
        verdict("budget: billed", 100 * billed(stats) / cap, "%", 100),
        verdict("budget: not spent on scored trials", 100 * (1 - scored / cap), "%", 10),
    ]


def cap():
    """200 seeded runs of each kind on a fake clock, against a server that bills a reply whether it arrives or not."""
    killed, calm = (
        sorted(100 * quota_simulation.simulate(partial(billed_share, disturbed), seed) for seed in range(200))
        for disturbed in (True, False)
    )
    return [
        verdict("cap: the highest bill, with kills and bad usage", killed[-1], "%", 100),
        verdict("cap: the highest bill, undisturbed", calm[-1], "%", 100),
        verdict("cap: the most unused, undisturbed", 100 - calm[0], "%", 5),
    ]


def kills():
    """Real sweeps, in one process and on Ray, killed three times each or not at all."""
    results, usd = [], 3
    for seed, (workers, times, bad_usage) in enumerate(
        [(0, 0, 0), (2, 0, 0), *[(0, 3, 0), (0, 3, 0.02), (2, 3, 0)] * 2]
    ):
        with scratch() as folder, serving(BillingModel(seed, bad_usage)) as model:
            sweep = billed_sweep(folder, model, tasks=100, repeats=100, run={"budget_usd": usd, "workers": workers})
            for number in range(times):
                process = start("run", sweep, "--out", folder / "run")
                wait_until(lambda: model.billed_usd > usd * (number + 1) / 6 or process.poll() is not None)  # noqa: B023
                process.kill()
                process.communicate()
            assert cli("run", sweep, "--out", folder / "run").returncode == 3
        label = f"workers: {workers}, {times} kills, {bad_usage:.0%} bad usage"
        results.append(verdict(f"{label}: billed", 100 * model.billed_usd / usd, "%", 100))
        if not times:
            results.append(verdict(f"{label}: unused", 100 - 100 * model.billed_usd / usd, "%", 5))
    return results


def tools():
    with scratch() as folder, serving(Model()) as model:
        finish(start("run", paced_sweep(folder, model, repeats=10, run={"workers": 3}), "--out", folder / "run"))
        times = call_times(folder)
    use = 100 * (len(times) - 1) / (times[-1] - times[0]) / 10
    return [verdict("a paced tool on three workers: used", use, "%", 100)]


def overhead():
    """CPU around one call that nothing limits, with a client that answers at once."""

    async def main():
        job = job_of(spec := spec_of())
        turn, chat, caller = (
            Turn("", [], "stop", Usage(100, 10)),
            SimpleNamespace(size=400),
            Caller("", "", "", 0, "", 0),
        )

        async def send(*_):
            return turn

        client = SimpleNamespace(max_output_tokens=100, send=send)
        model = pool.Model(spec, client, QuotaClient(job, lambda: None).queue_for(spec), Replicas(1))
        began = time.process_time()
        for _ in range(200_000):
            await model.reply(chat, caller)
        return (time.process_time() - began) / 200_000

    return [verdict("no limits: CPU a call", 1e6 * asyncio.run(main()), "us", 10)]


def service():
    """The service's CPU for one report, with three limits and a budget, must not grow with the number of workers."""

    async def cost(workers):
        limits = {"rpm": 60 * 3 * workers, "tpm": 60 * 600 * workers, "max_in_flight": 10 * workers}
        job = job_of(spec_of(limits=limits, price=Price(input=1, output=1), max_tokens=100), budget_usd=1e6)
        server = Server(SlidingWindow(3 * workers), latency=1)
        quota = quota_simulation.cluster(job, server, [5 + index % 20 for index in range(workers)])[0].service
        exchange, seconds = quota.exchange, []

        async def timed(*message):
            began = time.thread_time()
            grant = await exchange(*message)
            seconds.append(time.thread_time() - began)
            return grant

        quota.exchange = timed
        await asyncio.sleep(15)
        use = server.rate(start=time.monotonic() - 10) / (3 * workers)
        mean = sum(seconds) / len(seconds)
        print(f"  {workers} workers: {1e6 * mean:.0f} us a report, {len(seconds) / 15:.0f} reports a second,", end=" ")
        print(f"{use:.1%} of the request quota used, {server.refused_share:.2%} refused")
        return mean

    few, many = (quota_simulation.simulate(partial(cost, workers)) for workers in (10, 1000))
    return [verdict("service: a report among 1,000 workers over 10", many / few, "x", 2)]


PARTS = {
    part.__name__: part
    for part in (
        overhead,
        service,
        requests,
        tokens,
        undeclared,
        headers,
        two_sweeps,
        waiting,
        faults,
        budget,
        cap,
        kills,
        tools,
    )
}

if __name__ == "__main__":
    results = [met for name in sys.argv[1:] or PARTS for met in PARTS[name]()]
    sys.exit(not all(results))

"""The real quota client, model and quota service on a fake clock, against an endpoint without HTTP."""

import asyncio
import math
import random
import selectors
import time
from contextlib import suppress
from functools import wraps
from types import SimpleNamespace
from unittest.mock import patch

from rollmill.quota.service import QuotaService
from rollmill.spend import Ledger
from rollmill_tasks.loader import SuiteRef
from rollmill_workers.job import Cell, Job, ModelSpec
from rollmill_workers.models import retries
from rollmill_workers.models.prices import cost_of
from rollmill_workers.models.turn import Caller, CallError, Remedy, Turn, Usage
from rollmill_workers.pool import Model
from rollmill_workers.quota.client import QuotaClient
from rollmill_workers.settings import AgentSettings, Endpoint, Limits, RunSettings, Sampling
from tests.support.rate_limiters import Record

SEED = 0


class _SkippingSelector(selectors.SelectSelector):
    now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock"
        self.now += timeout + 1e-7
        return []


def simulate(main, seed=0):
    """Run a coroutine function on a clock that jumps to the next timer."""
    selector = _SkippingSelector()
    random.seed(seed)
    retries._random.seed(seed)
    selector.now += random.random()
    with (
        patch("time.monotonic", lambda: selector.now),
        patch("rollmill.quota.service._authorities", {}),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner,
    ):
        return runner.run(main())


def simulated(test):
    """`python -m tests.perf.quota_seeds` runs these tests on other seeds."""

    @wraps(test)
    def on_a_fake_clock(*args, **kwargs):
        simulate(lambda: test(*args, **kwargs), SEED)

    return on_a_fake_clock


def spec_of(name="m", limits=None, model_limits=None, price=None, max_tokens=None, endpoint_name="e", **endpoint):
    endpoint = Endpoint(**{"base_url": "http://127.0.0.1:9/v1", "limits": limits or {}} | endpoint)
    sampling = Sampling(max_tokens=max_tokens)
    return ModelSpec(name, name, endpoint_name, endpoint, sampling, Limits(**model_limits or {}), price)


def job_of(*specs, keys=None, **run):
    cells = [Cell(s.name, "suite", s.name, {}, SuiteRef("office", {}), AgentSettings(), s) for s in specs]
    return Job(tuple(cells), RunSettings(**run), keys or {})


class Server(Record):
    def __init__(self, limiter=None, *, tokens=False, latency=0.05, slots=math.inf, retry_after=None, output=(20, 80)):
        super().__init__()
        self.limiter, self.tokens, self.latency, self.slots = limiter, tokens, latency, slots
        self.retry_after, self.output = retry_after, output
        self.in_flight = self.peak = 0
        self.billed_usd = 0.0
        self.headers = {}
        self.calls = []
        """(time, model, URL, caller) of each attempt."""

    def fault(self, caller, url):
        """The error that an attempt meets, if any."""

    def length(self):
        return random.randint(*self.output)

    def reported(self, usage):
        """What a reply says of its true usage."""
        return usage

    async def think(self):
        await asyncio.sleep(self.latency * random.uniform(0.5, 1.5))

    async def answer(self, spec, size, caller, url, on_headers, max_output):
        await asyncio.sleep(random.uniform(0.001, 0.006))
        self.calls.append((time.monotonic(), spec.name, url, caller))
        wanted = self.length()
        usage = Usage(size // 4, min(wanted, max_output))
        cost = cost_of(spec.price, usage) if spec.price else None
        if error := self.fault(caller, url):
            self.billed_usd += (cost or 0) * error.billable
            raise error
        full = self.in_flight >= self.slots
        if full:
            self.refused.append((time.monotonic(), 1))
        passed = not full and self.admit(
            self.limiter, usage.input + usage.output if self.tokens else 1, time.monotonic()
        )
        on_headers(self.headers)
        if not passed:
            await asyncio.sleep(0.002)
            raise CallError("HTTP 429", Remedy.SLOW_DOWN, retry_after=self.retry_after)
        self.billed_usd += cost or 0
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            await self.think()
        finally:
            self.in_flight -= 1
        usage, finish = self.reported(usage), "stop" if wanted <= max_output else "length"
        return Turn("ok", [], finish, usage, cost_usd=cost_of(spec.price, usage) if spec.price else None)


class Worker:
    def __init__(self, name, job, service, server):
        self.name, self.service, self.server = name, service, server
        self.wakes = self.exchanges = self.replies = 0
        self.connected = asyncio.Event()
        self.connected.set()
        self._due = asyncio.Event()
        self.quota = QuotaClient(job, self.wake)
        self.models = [self._model(cell.agent) for cell in job.cells]
        self.tasks = [asyncio.create_task(self._poll())]

    def _model(self, spec):
        limit = spec.sampling.max_tokens or 16_000

        def send(chat, caller, url, on_headers, max_output=None):
            return self.server.answer(spec, chat.size, caller, url, on_headers, max_output or limit)

        client = SimpleNamespace(max_output_tokens=limit, send=send)
        return Model(spec, client, self.quota.queue_for(spec), retries.Replicas(len(spec.endpoint.replicas)))

    def wake(self):
        self.wakes += 1
        self._due.set()

    async def _poll(self):
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), 0.5)
            await self.connected.wait()
            self._due.clear()
            report = self.quota.report()
            await asyncio.sleep(0.002)
            grant = await self.service.exchange(self.name, report)
            await asyncio.sleep(0.002)
            self.quota.apply(grant)
            self.exchanges += 1

    async def trial(self, turns=1, model=0, size=400, task_id="t"):
        caller, replies = Caller("suite", task_id, "arm", 0, "agent", 0), []
        for turn in range(turns):
            replies.append(await self.models[model].reply(SimpleNamespace(size=size + 100 * turn), caller))
            caller.under_way = True
            self.replies += 1
        return replies

    def keep_busy(self, trials, **trial):
        async def forever():
            while True:
                await self.trial(**trial)

        tasks = [asyncio.create_task(forever()) for _ in range(trials)]
        self.tasks += tasks
        return tasks

    async def die(self):
        for task in self.tasks:
            task.cancel()
        await self.service.forget(self.name)

    async def stop(self):
        for task in self.tasks:
            task.cancel()
        await asyncio.sleep(0)
        await self.service.exchange(self.name, self.quota.report())
        await self.service.forget(self.name)


def cluster(job, server, loads, **trial):
    """One worker for each load, keeping that many trials live."""
    service = QuotaService(job, Ledger(), shared=False)
    workers = [Worker(f"w{index}", job, service, server) for index in range(len(loads))]
    for worker, load in zip(workers, loads, strict=True):
        worker.keep_busy(load, **trial)
    return workers

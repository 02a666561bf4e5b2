"""Runs with a budget on the fake clock: admission and storing as the coordinator does them, and kills."""

import asyncio
import math
import random
import time

from rollmill.progress import Progress
from rollmill.quota.service import QuotaService
from rollmill.spend import Ledger, Spend
from rollmill_workers.models.turn import CallError, Remedy, Usage
from rollmill_workers.settings import Price
from tests.support.quota_simulation import Server, Worker, job_of, spec_of

PRICE = Price(input=1, output=4)
BAD_USAGE = [Usage(), Usage(None, 5), Usage(0, 0), Usage(1, 1), Usage(100, 0), Usage(10**9, 10**9)]


class BudgetedRun:
    """Each `play` is one process. Only `stored` and the trials left outlive it."""

    def __init__(self, server, budget_usd, *, trials=300, workers=3, spent_usd=0.0, **spec):
        self.server, self.trials, self._workers = server, trials, workers
        self.job = job_of(spec_of(price=PRICE, **spec), budget_usd=budget_usd)
        self.stored, self.written_at = Spend(spent_usd, spent_usd), []
        self.scored = []

    @property
    def scored_usd(self):
        return sum(turn.cost_usd for trial in self.scored for turn in trial)

    async def _store(self, ledger):
        while True:
            if time.monotonic() >= ledger.writable_at and (spend := ledger.to_store()):
                await asyncio.sleep(0.02)
                self.stored = spend
                self.written_at.append(time.monotonic())
                await asyncio.sleep(0.02)
                ledger.stored(spend, time.monotonic())
            await asyncio.sleep(0.25)

    async def play(self, kill_at_usd=math.inf, worker_dies_at_usd=math.inf):
        """Until the run stops, or the server has billed enough for a kill. Give the progress and the reason."""
        ledger = Ledger(self.stored)
        service, storing = QuotaService(self.job, ledger, shared=False), asyncio.create_task(self._store(ledger))
        hosts = [Worker(f"w{index}", self.job, service, self.server) for index in range(self._workers)]
        live = {}
        while not service.stop_reason and self.server.billed_usd < kill_at_usd:
            while self.trials > len(live) and service.admit(0):
                host = random.choice(hosts)
                host.tasks.append(trial := asyncio.create_task(host.trial(random.choice([1, 2, 3, 4, 5, 15]))))
                live[trial] = host
            if not live:
                break
            await asyncio.sleep(0.05)
            if self.server.billed_usd >= worker_dies_at_usd:
                worker_dies_at_usd = math.inf
                await hosts.pop().die()
                hosts.append(Worker("new", self.job, service, self.server))
            ended = [trial for trial in live if trial.done()]
            for trial in ended:  # results travel with a report
                live.pop(trial).wake()
            await asyncio.sleep(0.01)
            assert self.server.billed_usd <= self.stored.total_usd + 1e-9
            for trial in ended:
                turns = [] if trial.cancelled() or trial.exception() else trial.result()
                service.trial_ended(0, sum(turn.cost_usd or 0 for turn in turns), bool(turns))
                self.scored += [turns] if turns else []
                self.trials -= bool(turns)
        storing.cancel()
        reason, progress = service.stop_reason, Progress(arms=[])
        if self.server.billed_usd >= kill_at_usd:
            for task in (task for host in hosts for task in host.tasks):
                task.cancel()
        else:
            for host in hosts:
                await host.stop()
            await service.close()
            self.stored = ledger.to_store() or self.stored
        service.fill(progress)
        return progress, reason


class HeavyTailed(Server):
    """It bills a whole reply as soon as it is asked for it. Most replies are short, and a few reach any limit."""

    def __init__(self, bad_usage=0.0, broken=0.0):
        super().__init__(latency=random.choice([0.2, 1]))
        self._bad_usage, self._broken = bad_usage, broken

    def length(self):
        return int(60 * random.paretovariate(0.8))

    def reported(self, usage):
        return random.choice(BAD_USAGE) if random.random() < self._bad_usage else usage

    def fault(self, caller, url):
        return CallError("cut", Remedy.RETRY, billable=True) if random.random() < self._broken else None


async def billed_share(disturbed):
    """Of the budget, by a run that is drawn at random and has more trials than money."""
    server = HeavyTailed(random.choice([0, 0.02, 0.3, 1]), random.choice([0, 0.02])) if disturbed else HeavyTailed()
    budget, max_tokens = random.choice([(0.2, None), (1, None), (2, None), (0.3, 1000), (1, 4000)])
    run = BudgetedRun(server, budget, trials=10_000, workers=random.randint(1, 4), max_tokens=max_tokens)
    for at in sorted(random.uniform(0, 0.9 * budget) for _ in range(disturbed * random.randint(1, 4))):
        await run.play(kill_at_usd=at, worker_dies_at_usd=random.uniform(0, 2 * at))
    await run.play()
    return server.billed_usd / budget

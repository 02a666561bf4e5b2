"""A worker's client of the coordinator's quota service, and the one dispatcher that starts all its waiting calls."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable
from heapq import heappop, heappush

from rollmill_workers.job import Job, ModelSpec
from rollmill_workers.quota.budget import BudgetShare
from rollmill_workers.quota.estimator import Charge
from rollmill_workers.quota.messages import (
    ENDPOINT,
    KINDS,
    LEASE_S,
    Allowance,
    EndpointReport,
    Kind,
    QuotaGrant,
    QuotaReport,
)
from rollmill_workers.quota.meters import Meter, Slots, meter_for
from rollmill_workers.quota.queue import CallQueue
from rollmill_workers.quota.tools import ToolQueue
from rollmill_workers.settings import Limits

_SHORTEST_SLEEP_S = 0.001
_FUNDED_AT_ONCE = 256


def declared_limits(job: Job) -> dict[str, dict[tuple[str, Kind], float]]:
    """Each endpoint's limits by scope and kind. Of two aliases of one model, the stricter holds."""
    declared: dict[str, dict[tuple[str, Kind], float]] = {}
    for spec in (spec for cell in job.cells for spec in cell.models):
        limits = declared.setdefault(spec.endpoint_name, {})
        scopes: list[tuple[str, Limits]] = [(ENDPOINT, spec.endpoint.limits), (spec.name, spec.limits)]
        for scope, given in scopes:
            for kind in KINDS:
                if value := getattr(given, kind):
                    limits[scope, kind] = min(value, limits.get((scope, kind), math.inf))
    return declared


class _Endpoint:
    """The call queues of one endpoint, and the meters that limit them."""

    def __init__(self) -> None:
        self.queues: dict[str, CallQueue] = {}
        self.meters: dict[tuple[str, Kind], Meter] = {}
        self.expires_at = math.inf

    def set_limits(self, limits: list[tuple[str, Kind]], now: float) -> None:
        if self.meters.keys() != set(limits):
            self.meters = {key: self.meters.get(key) or meter_for(*key, now) for key in limits}
            for meter in self.meters.values():
                if isinstance(meter, Slots):
                    meter.busy = 0
            for name in self.queues:
                self.connect(name)

    def connect(self, name: str) -> None:
        queue, keys = self.queues[name], [(scope, kind) for scope in (name, ENDPOINT) for kind in KINDS]
        queue.meters = [self.meters[key] for key in keys if key in self.meters]
        for meter in queue.meters:
            if isinstance(meter, Slots):
                meter.busy += queue.in_flight

    def apply(self, allowances: list[Allowance], now: float) -> bool:
        """Say whether some share has shrunk, which the coordinator must hear before it can pass it on."""
        self.set_limits([(allowance.scope, allowance.kind) for allowance in allowances], now)
        shrunk = False
        for allowance in allowances:
            meter = self.meters[allowance.scope, allowance.kind]
            shrunk |= allowance.units < meter.units
            meter.apply(allowance, now)
        return shrunk

    def expire(self, now: float) -> None:
        if now >= self.expires_at:
            self.expires_at = math.inf
            for meter in self.meters.values():
                meter.resize(0, now)

    def report(self, lease_s: float, now: float) -> EndpointReport:
        self.expire(now)
        queued: Counter[Meter] = Counter()
        next_charge: dict[Meter, Charge] = {}
        for queue in self.queues.values():
            if call := queue.head():
                # Waiting calls count as demand on every limit, not only on the one that blocks them now, or shares
                # would oscillate. The exception: calls blocked by their model's limit need no more of the endpoint's.
                scope = queue.blocker.scope if isinstance(queue.blocker, Meter) else queue.blocker and ENDPOINT
                waiting = queue.waiting
                for meter in queue.meters:
                    next_charge[meter] = call.estimator.estimate(call.size)
                    if scope in (ENDPOINT, meter.scope) or not meter.units:
                        queued[meter] += waiting
                    if not meter.units:
                        break
                    if meter.scope != ENDPOINT and meter.kind == "rpm":  # no more than these can go soon
                        waiting = min(waiting, meter.units)
        asks = [meter.ask(queued[meter], next_charge.get(meter), now) for meter in self.meters.values()]
        return EndpointReport({name: queue.traffic(now) for name, queue in self.queues.items()}, asks, lease_s)


class QuotaClient:
    def __init__(self, job: Job, wake: Callable[[], None]) -> None:
        self._wake = wake
        self.tools = ToolQueue(wake)
        self._budget = None if job.run.budget_usd is None else BudgetShare()
        self._reported_at = now = time.monotonic()
        self._lease_s = self._next_lease_s = LEASE_S
        self._queues: list[CallQueue] = []
        self._endpoints: dict[str, _Endpoint] = {}
        for name, limits in declared_limits(job).items():
            self._endpoints[name] = _Endpoint()
            self._endpoints[name].set_limits(list(limits), now)
        self._dispatcher: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self._asked = False
        """The coordinator has been woken or is working on a report, so waking it again gains nothing."""

    @property
    def _waiting(self) -> bool:
        return any(queue.waiting for queue in self._queues)

    def queue_for(self, spec: ModelSpec) -> CallQueue:
        endpoint = self._endpoints[spec.endpoint_name]
        if spec.name not in endpoint.queues:
            queue = endpoint.queues[spec.name] = CallQueue(self._budget, self._wake_dispatcher, self._wake)
            self._queues.append(queue)
            endpoint.connect(spec.name)
        return endpoint.queues[spec.name]

    def report(self) -> QuotaReport:
        now = time.monotonic()
        self._lease_s, self._reported_at, self._asked = self._next_lease_s, now, True
        report = QuotaReport({name: endpoint.report(self._lease_s, now) for name, endpoint in self._endpoints.items()})
        for queue in self._queues:
            if queue.spent_usd is not None:
                report.spent_usd, queue.spent_usd = (report.spent_usd or 0.0) + queue.spent_usd, None
            while queue.estimated:
                why, usd = queue.estimated.popitem()
                report.estimated[why] = report.estimated.get(why, 0.0) + usd
        if self._budget:
            # Money comes after the shares of limits, or two workers could each hold what the other waits for.
            queues = [queue for queue in self._queues if all(meter.units for meter in queue.meters)]
            quotes = [call.quote(self._budget) for queue in queues if (call := queue.head())]
            # A crash is charged for what was asked for, so calls that a limit holds up anyway count for little.
            most = _FUNDED_AT_ONCE + 3 * self._budget.calls
            waiting = sum(min(q.waiting, 4 if isinstance(q.blocker, Meter) else most) for q in queues)
            report.funds = self._budget.funds(waiting, quotes)
        report.tools = self.tools.ask()
        return report

    def apply(self, grant: QuotaGrant) -> None:
        now = time.monotonic()
        # A lease runs from the report, so over a slow link it must be longer or it would expire on the way.
        self._next_lease_s, self._asked = max(LEASE_S, 3 * (now - self._reported_at)), False
        for name, allowances in grant.endpoints.items():
            endpoint = self._endpoints[name]
            endpoint.expires_at = self._reported_at + self._lease_s
            if endpoint.apply(allowances, now):
                self._wake()
        if self._budget and grant.payment:
            self._budget.apply(grant.payment)
        for queue in self._queues:
            queue.answered()
        self.tools.apply(grant.tools)
        self._wake_dispatcher()

    def _wake_dispatcher(self) -> None:
        self._changed.set()
        if not self._dispatcher and self._waiting:
            self._dispatcher = asyncio.get_running_loop().create_task(self._dispatch())

    async def _dispatch(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._changed.clear()
            wait = self._release_due()
            if not self._waiting:
                self._dispatcher = None
                return
            wait = min(wait, self._ask_for_more(), LEASE_S)
            timer = loop.call_later(max(wait, _SHORTEST_SLEEP_S), self._changed.set)
            await self._changed.wait()
            timer.cancel()

    def _release_due(self) -> float:
        """Let calls go while any may, and give the seconds until the next."""
        while True:
            now, soonest, ready = time.monotonic(), math.inf, []
            for endpoint in self._endpoints.values():
                endpoint.expire(now)
            for queue in self._queues:
                if call := queue.head():
                    if wait := queue.wait(call, now):
                        soonest = min(soonest, wait)
                    else:
                        ready.append(queue)
            if not ready:
                return soonest
            # In turn, and without a look at every model's queue for each call.
            turns = sorted((not queue.under_way, queue.served_at, at) for at, queue in enumerate(ready))
            while turns:
                queue = ready[at := heappop(turns)[-1]]
                if (call := queue.head()) and not queue.wait(call, now):
                    queue.release(now)
                    heappush(turns, (not queue.under_way, queue.served_at, at))
                    now = time.monotonic()

    def _ask_for_more(self) -> float:
        """Wake the coordinator if a larger grant may be had, or give the seconds until one may."""
        if self._asked:
            return math.inf
        again_s = min(
            (queue.blocker.again_s for queue in self._queues if queue.waiting and queue.blocker), default=math.inf
        )
        wait = self._reported_at + again_s - time.monotonic()
        if wait > 0:
            return wait
        self._asked = True
        self._wake()
        return math.inf

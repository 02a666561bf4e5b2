"""The coordinator's one contact for rate limits, outages and the budget."""

import asyncio
import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING
from uuid import uuid4
from weakref import WeakValueDictionary

import structlog

from rollmill.progress import Progress
from rollmill.quota.authority import Authority, Terms
from rollmill.quota.budget import Budget
from rollmill.quota.outage import OutageWatch
from rollmill.quota.tools import ToolPacer
from rollmill.spend import Ledger
from rollmill_envs.digest import digest
from rollmill_workers.job import Job
from rollmill_workers.quota.client import declared_limits
from rollmill_workers.quota.messages import Allowance, EndpointReport, Kind, QuotaGrant, QuotaReport

if TYPE_CHECKING:
    from rollmill.quota.shared import SharedAuthority

_PROTOCOL = 3
"""Part of the shared actor's name, so that versions that cannot understand each other do not meet."""
_USE_S = 3.0
"""The time over which the use of a limit is averaged for display."""

_log = structlog.get_logger()


_authorities: WeakValueDictionary[str, Authority] = WeakValueDictionary()
"""Sweeps in one process share these, and may run in different threads."""
_lock = threading.Lock()


class _Endpoint:
    """Its authority is in this process until there is a limit, declared or found, to share with a cluster."""

    def __init__(self, account: str, terms: Terms, shared: bool) -> None:
        self._account, self._terms, self._may_share = account, terms, shared
        self._sweep = uuid4().hex
        with _lock:
            self._own = _authorities.setdefault(account, Authority())
            self._own.declare(self._sweep, terms)
        self._shared: SharedAuthority | None = None

    async def exchange(self, worker_id: str, report: EndpointReport) -> list[Allowance] | None:
        worker = self._sweep + worker_id
        if self._may_share and (self._terms.limits or any(t.refused or t.advertised for t in report.models.values())):
            from rollmill.quota.shared import SharedAuthority

            self._may_share, self._shared = False, SharedAuthority(self._account, self._sweep, self._terms)
        if self._shared:
            return await self._shared.exchange(worker, report)
        with _lock:
            return self._own.exchange(self._sweep, worker, report, time.monotonic())

    def forget(self, worker_id: str) -> None:
        if self._shared:
            self._shared.forget(self._sweep + worker_id)
        with _lock:
            self._own.forget(self._sweep + worker_id, time.monotonic())

    async def close(self) -> None:
        with _lock:
            self._own.declare(self._sweep, None)
            if self._own.unused:
                _authorities.pop(self._account, None)
        if self._shared:
            await self._shared.close()


def _endpoints(job: Job, shared: bool) -> dict[str, _Endpoint]:
    specs = [spec for cell in job.cells for spec in cell.models]
    seen: Counter[str] = Counter()
    endpoints = {}
    for name, limits in sorted(declared_limits(job).items()):
        own = [spec for spec in specs if spec.endpoint_name == name]
        endpoint, timeouts = own[0].endpoint, own[0].endpoint.timeouts
        urls = sorted(url.strip().rstrip("/") for url in endpoint.replicas)
        account = digest([_PROTOCOL, urls, job.keys.get(name, "").strip()])
        seen[account] += 1  # a sweep that names one URL twice means two sets of limits
        terms = Terms(
            [(scope, kind, value) for (scope, kind), value in limits.items()],
            sorted({spec.name for spec in own}),
            min(timeouts.first_event_s, timeouts.attempt),
        )
        endpoints[name] = _Endpoint(f"quota-{account}-{seen[account]}", terms, shared)
    return endpoints


class QuotaService:
    def __init__(self, job: Job, ledger: Ledger, shared: bool, wake: Callable[[str], None] = lambda _: None) -> None:
        """`wake` makes a worker report."""
        self._endpoints = _endpoints(job, shared)
        self._tools = ToolPacer(wake)
        self._budget = None if job.run.budget_usd is None else Budget(job, job.run.budget_usd, ledger)
        self._ledger, self._priced = ledger, bool(self._budget or ledger.spent_usd)
        self._outages: dict[tuple[str, str], OutageWatch] = defaultdict(lambda: OutageWatch(job.run.concurrency))
        self._outage: str | None = None
        self._last_error: str | None = None
        self._warned: set[str] = set()
        self._told_of_slowdown = False
        self._calls = self._refusals = self._tokens = 0
        self._reports: dict[str, QuotaReport] = {}
        self._limits = {
            (name, *limit): value for name, limits in declared_limits(job).items() for limit, value in limits.items()
        }
        self._used: dict[tuple[str, str, Kind], float] = defaultdict(float)
        self._rates: dict[tuple[str, str, Kind], float] = defaultdict(float)
        self._filled_at = time.monotonic()

    @property
    def stop_reason(self) -> str | None:
        return self._outage or (self._budget.shortfall if self._budget else None)

    async def exchange(self, worker_id: str, report: QuotaReport) -> QuotaGrant:
        """An empty report gets a new worker its first grant."""
        self._reports[worker_id] = report
        grant = QuotaGrant()
        if self._budget:
            grant.payment = self._budget.pay(worker_id, report, time.monotonic())
            if not self._told_of_slowdown and (slowdown := self._budget.slowdown):
                self._told_of_slowdown = True
                _log.warning(slowdown)
        elif report.spent_usd is not None:
            self._ledger.reported_usd += report.spent_usd
            self._priced = True
        for name, endpoint in self._endpoints.items():
            part = report.endpoints.get(name) or EndpointReport()
            self._note(name, part)
            allowances = await endpoint.exchange(worker_id, part)
            if allowances is not None:
                grant.endpoints[name] = allowances
                for allowance in allowances:
                    if allowance.per_minute:
                        self._limits[name, allowance.scope, allowance.kind] = allowance.per_minute
        grant.tools = self._tools.exchange(worker_id, report.tools)
        return grant

    def _note(self, name: str, report: EndpointReport) -> None:
        for ask in report.asks:
            self._used[name, ask.scope, ask.kind] += ask.used
        for model, traffic in report.models.items():
            self._calls += traffic.sent
            self._refusals += traffic.refused
            self._tokens += traffic.tokens
            self._last_error = traffic.error or self._last_error
            if traffic.unreachable and name not in self._warned:
                self._warned.add(name)
                _log.warning("cannot reach an endpoint; trying again", endpoint=name, error=traffic.error)
            if not self._outage and (verdict := self._outages[name, model].verdict(traffic, time.monotonic())):
                self._outage = f"Endpoint {name} (model {model}) {verdict}: {traffic.error}"

    async def forget(self, worker_id: str) -> None:
        self._reports.pop(worker_id, None)
        self._tools.forget(worker_id)
        if self._budget:
            self._budget.forget(worker_id)
        for endpoint in self._endpoints.values():
            endpoint.forget(worker_id)

    def add_unreported(self, usd: float) -> None:
        """Count replies that a lost worker had not reported. A budget has charged all that the worker held instead."""
        if usd and not self._budget:
            self._ledger.reported_usd += usd
            self._priced = True

    def admit(self, cell_index: int) -> bool:
        """May one more trial start? True counts it as live until `trial_ended`."""
        return self._budget is None or self._budget.admit(cell_index)

    def trial_ended(self, cell_index: int, cost_usd: float | None, scored: bool) -> None:
        if self._budget:
            self._budget.trial_ended(cell_index, cost_usd, scored)

    def fill(self, progress: Progress) -> None:
        progress.calls, progress.refusals, progress.tokens = self._calls, self._refusals, self._tokens
        progress.waiting_for_quota = sum(
            traffic.waiting
            for report in self._reports.values()
            for part in report.endpoints.values()
            for traffic in part.models.values()
        )
        progress.spent_usd = self._ledger.spent_usd if self._priced else None
        progress.estimated_usd, progress.reserved_usd = self._ledger.estimated_usd, self._ledger.reserved_usd
        if self._budget:
            progress.budget_usd, progress.estimate_note = self._budget.total_usd, self._budget.estimate_note
        progress.last_error = progress.last_error or self._last_error
        progress.quota_use = self._use()

    def _use(self) -> dict[str, float]:
        now = time.monotonic()
        if (elapsed := now - self._filled_at) > 0:
            for key in self._limits:
                per_minute = self._used.pop(key, 0) / elapsed * 60
                self._rates[key] += (per_minute - self._rates[key]) * -math.expm1(-elapsed / _USE_S)
            self._filled_at = now
        busy: Counter[tuple[str, str, Kind]] = Counter()
        for report in self._reports.values():
            for name, part in report.endpoints.items():
                for ask in part.asks:
                    busy[name, ask.scope, ask.kind] += ask.busy
        return {
            " ".join(filter(None, key)): (busy if key[2] == "max_in_flight" else self._rates)[key] / limit
            for key, limit in self._limits.items()
        }

    async def close(self) -> None:
        if self._budget:
            self._budget.close()
        await asyncio.gather(*(endpoint.close() for endpoint in self._endpoints.values()))

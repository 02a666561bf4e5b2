"""Every limit at one endpoint, for all the workers that use it. No I/O, and the caller gives the time."""

import math
from dataclasses import dataclass, field

from msgspec import Struct

from rollmill.quota.discovery import RateFinder
from rollmill.quota.limits import Limit, limit_for
from rollmill.quota.queueing import ConcurrencyFinder
from rollmill_workers.quota.messages import ENDPOINT, KINDS, Allowance, Ask, EndpointReport, Kind

SILENCE_S = 20.0
"""Calls in flight outlast a lease, so their slots return only after this long without a word."""
_RATES = tuple(kind for kind in KINDS if kind != "max_in_flight")
_RECOUNT_S = 1.0
_WAKES_PER_S = 200
"""The most that all workers together wake their coordinators to ask for more."""


class Terms(Struct, array_like=True, frozen=True):
    """What one sweep says about an endpoint."""

    limits: list[tuple[str, Kind, float]]
    models: list[str]
    timeout_s: float
    """How long it waits for a reply to begin."""


@dataclass
class _Model:
    concurrency: ConcurrencyFinder
    rate: RateFinder = field(default_factory=RateFinder)
    advertised: dict[Kind, float] = field(default_factory=dict)
    accepted: int = 0
    in_flight: int = 0


@dataclass
class _Worker:
    report: EndpointReport
    seen_at: float
    forgotten: bool = False


class Authority:
    def __init__(self) -> None:
        self._terms: dict[str, Terms] = {}
        self._declared: dict[tuple[str, Kind], float] = {}
        self._models: dict[str, _Model] = {}
        self._limits: dict[str, dict[Kind, Limit]] = {ENDPOINT: {}}
        self._workers: dict[str, _Worker] = {}
        self._next_expiry_at = 0.0
        self._recount_until = 0.0

    @property
    def unused(self) -> bool:
        return not self._terms

    def declare(self, sweep: str, terms: Terms | None) -> None:
        """Add a sweep's terms, or with None withdraw them. Where sweeps differ, the stricter limit holds."""
        if self._terms.get(sweep) == terms:
            return
        if terms is None:
            del self._terms[sweep]
        else:
            self._terms[sweep] = terms
            for name in terms.models:
                self._models.setdefault(name, _Model(ConcurrencyFinder(terms.timeout_s)))
        self._declared = {}
        for scope, kind, value in (limit for terms in self._terms.values() for limit in terms.limits):
            self._declared[scope, kind] = min(value, self._declared.get((scope, kind), math.inf))
        for scope in (ENDPOINT, *self._models):
            self._set_limits(scope)

    def exchange(self, sweep: str, name: str, report: EndpointReport, now: float) -> list[Allowance]:
        if now >= self._next_expiry_at:
            self._expire_leases(now)
        if name not in self._workers and any(ask.units for ask in report.asks):
            # Its shares came from an authority that has since died. Others may too: grant nothing until they report.
            self._recount_until = now + _RECOUNT_S
        self._replace(name, _Worker(report, now))
        for scope, traffic in report.models.items():
            model = self._models[scope]
            before = (model.rate.rate, model.concurrency.cap, dict(model.advertised))
            model.advertised.update(traffic.advertised)
            known = any(limit.per_minute for where in (ENDPOINT, scope) for limit in self._limits[where].values())
            model.rate.observe(traffic, model.accepted, known, now)
            model.concurrency.observe(traffic, model.in_flight, now)
            if before != (model.rate.rate, model.concurrency.cap, model.advertised):
                self._set_limits(scope)

        asks = {(ask.scope, ask.kind): ask for ask in report.asks}
        soon_s = max(0.02, len(self._workers) / _WAKES_PER_S)
        allowances = []
        for scope in (ENDPOINT, *self._terms[sweep].models):
            held_until = self._models[scope].rate.held_until if scope in self._models else -math.inf
            may_grow = now >= max(self._recount_until, held_until)
            for kind, limit in self._limits[scope].items():
                ask = asks.get((scope, kind))
                if ask is None and report.models:
                    allowance = Allowance(scope, kind, 0)  # a new limit: each worker must first say what it needs
                else:
                    allowance = limit.grant(name, ask or Ask(scope, kind), may_grow, now)
                allowance.again_s = max(allowance.again_s, soon_s)
                allowances.append(allowance)
        return allowances

    def forget(self, name: str, now: float) -> None:
        """A worker that was busy when last heard may only be cut off, so its shares return when its lease ends."""
        if worker := self._workers.get(name):
            report = worker.report
            worker.forgotten = True
            if any(traffic.in_flight or traffic.waiting for traffic in report.models.values()):
                self._take_back(name, worker, (), now)
            else:
                self._take_back(name, worker, KINDS, now)

    def _expire_leases(self, now: float) -> None:
        self._next_expiry_at = now + 0.5
        for name, worker in list(self._workers.items()):
            silent_s = now - worker.seen_at
            if silent_s > worker.report.lease_s:
                self._take_back(name, worker, KINDS if worker.forgotten or silent_s > SILENCE_S else _RATES, now)

    def _take_back(self, name: str, worker: _Worker, kinds: tuple[Kind, ...], now: float) -> None:
        asks = {(ask.scope, ask.kind): ask for ask in worker.report.asks}
        for scope, limits in self._limits.items():
            for kind, limit in limits.items():
                if kind in kinds:
                    limit.take_back(name, asks.get((scope, kind)), now)
                else:
                    limit.shares.silence(name)
        if kinds:
            self._replace(name, None if kinds == KINDS else _Worker(EndpointReport(), worker.seen_at))

    def _replace(self, name: str, worker: _Worker | None) -> None:
        for sign, one in ((-1, self._workers.pop(name, None)), (1, worker)):
            for scope, traffic in one.report.models.items() if one else ():
                self._models[scope].accepted += sign * traffic.accepted
                self._models[scope].in_flight += sign * traffic.in_flight
        if worker:
            self._workers[name] = worker

    def _set_limits(self, scope: str) -> None:
        limits = self._limits.setdefault(scope, {})
        model = self._models.get(scope)
        for kind in KINDS:
            stated = self._declared.get((scope, kind), math.inf)
            found = math.inf
            if model:
                stated = min(stated, model.advertised.get(kind, math.inf))
                found = {"rpm": model.rate.rate, "max_in_flight": model.concurrency.cap}.get(kind) or math.inf
            if min(stated, found) == math.inf:
                limits.pop(kind, None)
            else:
                limits.setdefault(kind, limit_for(kind)).set(stated, found)

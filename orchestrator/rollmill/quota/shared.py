"""The authority for an endpoint as a named Ray actor, so that all sweeps on a cluster share its limits."""

import asyncio
import time
from contextlib import suppress
from typing import Any

import msgspec
import ray
import structlog
from ray.exceptions import RayError

from rollmill.quota.authority import SILENCE_S, Authority, Terms
from rollmill.threads import abandonable
from rollmill_workers.quota.messages import Allowance, EndpointReport

NAMESPACE = "rollmill"
_IDLE_S = 30.0
_ANSWER_S = 1.0
"""The longest that a worker's exchange waits for the actor. Without an answer its lease just runs out."""
_GATHER_S = 20e-6
_LONGEST_GATHER_S = 0.05
"""A call costs as much as several reports, so these gather for the first time for each worker, up to the second."""

_log = structlog.get_logger()
_encode = msgspec.msgpack.Encoder().encode


class _Batch(msgspec.Struct, array_like=True):
    sweep: str
    terms: Terms
    reports: list[tuple[str, EndpointReport]]
    forgotten: list[str]
    last: bool


class _QuotaActor:
    """It belongs to no sweep, and ends itself once none has called for a while."""

    def __init__(self, idle_s: float) -> None:
        self._authority = Authority()
        self._sweeps: dict[str, float] = {}
        self._called_at = time.monotonic()
        self._watch = asyncio.get_event_loop().create_task(self._end_when_idle(idle_s))

    async def exchange(self, message: bytes) -> bytes:
        batch, authority = msgspec.msgpack.decode(message, type=_Batch), self._authority
        self._called_at = self._sweeps[batch.sweep] = now = time.monotonic()
        authority.declare(batch.sweep, batch.terms)
        answers = [authority.exchange(batch.sweep, name, report, now) for name, report in batch.reports]
        for name in batch.forgotten:
            authority.forget(name, now)
        for sweep, seen_at in list(self._sweeps.items()):
            if now - seen_at > SILENCE_S or (batch.last and sweep == batch.sweep):
                authority.declare(sweep, None)
                del self._sweeps[sweep]
        return _encode(answers)

    async def _end_when_idle(self, idle_s: float) -> None:
        while (wait := self._called_at + idle_s - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        ray.kill(ray.get_runtime_context().current_actor)


def _settle(answer: asyncio.Future[list[Allowance] | None], allowances: list[Allowance] | None) -> None:
    if not answer.done():
        answer.set_result(allowances)


class SharedAuthority:
    """Reports that come in while a call is under way travel together in the next."""

    def __init__(self, name: str, sweep: str, terms: Terms) -> None:
        self._name, self._sweep, self._terms = name, sweep, terms
        self._actor: Any = None
        self._reports: dict[str, tuple[EndpointReport, asyncio.Future[list[Allowance] | None]]] = {}
        self._workers: set[str] = set()
        self._forgotten: list[str] = []
        self._closing = False
        self._sender: asyncio.Task[None] | None = None

    async def exchange(self, worker: str, report: EndpointReport) -> list[Allowance] | None:
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[list[Allowance] | None] = loop.create_future()
        self._reports[worker] = report, answer
        self._workers.add(worker)
        self._send_soon()
        timer = loop.call_later(_ANSWER_S, _settle, answer, None)
        try:
            return await answer
        finally:
            timer.cancel()

    def forget(self, worker: str) -> None:
        self._workers.discard(worker)
        self._forgotten.append(worker)
        self._send_soon()

    async def close(self) -> None:
        self._closing = True
        self._send_soon()
        assert self._sender
        with suppress(TimeoutError):
            await asyncio.wait_for(self._sender, _ANSWER_S)

    def _send_soon(self) -> None:
        if not self._sender or self._sender.done():
            self._sender = asyncio.create_task(self._send())

    async def _send(self) -> None:
        while True:
            await asyncio.sleep(min(len(self._workers) * _GATHER_S, _LONGEST_GATHER_S))
            pending, self._reports = self._reports, {}
            reports = [(worker, report) for worker, (report, _) in pending.items()]
            batch = _Batch(self._sweep, self._terms, reports, self._forgotten, self._closing)
            self._forgotten = []
            for (_, answer), allowances in zip(pending.values(), await self._call(batch), strict=True):
                _settle(answer, allowances)
            if batch.last or not (self._reports or self._forgotten or self._closing):
                return

    async def _call(self, batch: _Batch) -> list[list[Allowance] | None]:
        try:
            self._actor = self._actor or await abandonable(self._find_actor)
            answer = await self._actor.exchange.remote(_encode(batch))
        except (RayError, ValueError) as error:  # ValueError: it died between Ray's look-up and its use of the name
            _log.warning("lost the shared quota; starting it again", error=str(error).partition("\n")[0])
            self._actor = None
            await asyncio.sleep(0.1)
            return [None] * len(batch.reports)
        return msgspec.msgpack.decode(answer, type=list[list[Allowance] | None])

    def _find_actor(self) -> Any:
        # On the head, it neither leaves with a pre-empted node nor keeps an idle one from being removed.
        actor: Any = ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001})(_QuotaActor)
        named = actor.options(name=self._name, namespace=NAMESPACE, lifetime="detached", get_if_exists=True)
        return named.remote(_IDLE_S)

"""Finds the limits that nobody declared, from refusals and from latency. No I/O, and the caller gives the time."""

import math
from dataclasses import dataclass

from rollmill_workers.quota.messages import Traffic

_ROUND_S = 1.0
_FIRST_LOOK_S = 0.08
_SETTLE_S = 0.7
"""After a cut, refusals still come from the calls and the second before it."""
_HOLD_S = 0.92
"""The burst that found the limit has used up this second, so nothing more is sent in it."""
_LONGEST_ROUND_S = 10.0
_FEWEST_CALLS = 4
_LOWEST_RATE = 0.1
_IDLE_ROUNDS = 30
_VAIN_CUTS = 3
_JITTER = 0.04
_MARGIN = 1.25
"""The share that comes by chance is itself an estimate."""


@dataclass
class _Span:
    """The calls since some moment."""

    began_at: float
    sent: int = 0
    refused: int = 0
    solid: int = 0
    walled: bool = False
    peak: float = 0
    """The most that were accepted in one second."""

    def add(self, calls: "Traffic | _Span") -> None:
        self.sent += calls.sent
        self.refused += calls.refused
        self.solid += calls.solid
        self.walled |= calls.walled

    @property
    def refused_share(self) -> float:
        return self.refused / max(1, self.sent, self.refused)

    @property
    def scattered(self) -> bool:
        """A burst that meets a limit is refused call after call."""
        return self.solid < max(2, 0.25 * self.refused)

    def accepted_per_s(self, now: float) -> float:
        return max(0, self.sent - self.refused) / (now - self.began_at)


class RateFinder:
    """Round by round, cuts the request rate to just under what was accepted or raises it by ever larger steps.

    Some endpoints refuse a share of calls at any rate. When cut after cut does not help, they are all undone, and
    that share is expected from then on.
    """

    def __init__(self) -> None:
        self.rate: float | None = None
        """Requests a second."""
        self.held_until = -math.inf
        self._round: _Span | None = None
        self._step = 0.0
        self._idle_rounds = 0
        self._safe_rate = 0.0
        """What was accepted before the last cut."""
        self._since_cut = _Span(0)
        self._chance = 0.0
        self._at_safe_rate = _Span(0)
        self._vain_cuts = 0
        self._rate_before_cuts: float | None = None

    def observe(self, traffic: Traffic, accepted: float, limit_known: bool, now: float) -> None:
        """`accepted` is the whole cluster's count for the last second."""
        self._since_cut.add(traffic)
        calls = self._round = self._round or (_Span(now) if traffic.refused else None)
        if calls is None or now < calls.began_at:
            return
        calls.add(traffic)
        calls.peak = max(calls.peak, accepted)
        # Under a known limit, a few refusals come from jitter in the network, which a lower rate would not cure.
        expected = max(self._chance * _MARGIN, _JITTER * (limit_known and not self.rate)) * max(calls.sent, calls.peak)
        too_fast = calls.refused > expected + 2.5 * math.sqrt(expected) + (expected > 0)
        above_safe_rate = self.rate is None or self.rate > self._safe_rate
        # Scattered refusals may be chance, and a few beyond the expected say little: both need a whole round.
        plain = bool(self.rate and not expected) if calls.scattered else bool(self.rate or not limit_known)
        if not self._round_is_over(calls, too_fast and above_safe_rate and plain, now):
            return
        if self.rate is None and not (too_fast and calls.refused >= _FEWEST_CALLS):
            if self._chance:
                self._chance += (calls.refused_share - self._chance) / 5
            self._round = None
            return
        if too_fast and not calls.scattered:
            self._chance = 0.0
        if not too_fast and self.rate:
            self._speed_up(self.rate, calls, now)
        elif self.rate:
            self._slow_down(self.rate, calls, self._capacity(self.rate, calls, accepted, now))
        else:
            self._first_cut(calls)
            self.held_until = now + _HOLD_S * (not (limit_known or calls.scattered))
        if too_fast:
            self._since_cut = _Span(now)
            now = max(now, self.held_until) + _SETTLE_S
        self._round = _Span(now) if self.rate else None

    def _round_is_over(self, calls: _Span, urgent: bool, now: float) -> bool:
        seconds = now - calls.began_at
        if seconds < (_FIRST_LOOK_S if urgent else _ROUND_S):
            return False
        evidence = calls.sent if self.rate else calls.refused
        return evidence >= (1 if seconds >= _LONGEST_ROUND_S or self._step == 1 else _FEWEST_CALLS)

    def _capacity(self, rate: float, calls: _Span, accepted: float, now: float) -> float:
        """What the endpoint takes each second, as far as a round with refusals shows."""
        if now - calls.began_at >= 2 * _ROUND_S:
            accepted = calls.accepted_per_s(now)
        # Trials that are backing off send nothing, which must not pass for a lower limit.
        accepted = max(accepted, calls.peak * (1 - 3 * calls.refused_share))
        if rate > self._safe_rate and accepted > 0.7 * rate:
            # No squeeze, just a step too far. Allowance saved up at the lower rate may have paid for several.
            accepted = max(self._since_cut.accepted_per_s(now), 0.98 * rate / (1 + min(self._step, 0.15)))
        return min(rate, max(accepted, rate / 4))

    def _first_cut(self, calls: _Span) -> None:
        self._vain_cuts, self._at_safe_rate, self._rate_before_cuts = 0, _Span(0), None
        self._safe_rate, self._step, self.rate = calls.peak, 0.015, max(1.0, 0.9 * calls.peak)

    def _slow_down(self, rate: float, calls: _Span, capacity: float) -> None:
        if calls.walled and calls.refused_share > 0.8:
            # A blackout. Each worker's brake keeps calls few while it lasts, and afterwards the rate doubles.
            self.rate, self._safe_rate, self._step = max(min(rate, 1.0), rate / 4), 0.0, 1.0
            return
        if self._chance:
            self._chance = (self._chance + calls.refused_share) / 2
        if calls.walled or (rate > self._safe_rate and (self._vain_cuts < 2 or not calls.scattered)):
            self._vain_cuts, self._at_safe_rate, self._rate_before_cuts = 0, _Span(0), rate
        elif rate <= self._safe_rate and calls.scattered:
            self._vain_cuts += 1
            if self._vain_cuts > 1:  # the first may be a squeeze, or the first burst's doing
                self._at_safe_rate.add(calls)
        if self._vain_cuts >= _VAIN_CUTS and self._at_safe_rate.refused >= _FEWEST_CALLS:
            # From few calls, so on the high side: too low a share would start the cuts all over again.
            safe = self._at_safe_rate
            self._chance = max(self._chance, safe.refused_share * (1 + 1.5 / math.sqrt(safe.refused)))
            self.rate, self._safe_rate, self._step = self._rate_before_cuts, 0.0, 0.1
        else:
            self.rate, self._safe_rate = max(_LOWEST_RATE, 0.96 * capacity), capacity
            self._step = (0.04 if calls.walled else 0.01) + self._chance

    def _speed_up(self, rate: float, calls: _Span, now: float) -> None:
        if rate <= self._safe_rate:
            safe = self._at_safe_rate
            if not calls.refused and safe.refused_share * calls.sent >= 2:  # chance would hardly have spared them all
                self._vain_cuts = 0
            safe.add(calls)
            if safe.refused < self._chance * safe.sent / 2 - 1:
                self._chance = safe.refused_share
        if calls.sent / (now - calls.began_at) >= rate / 2:
            self.rate, self._step, self._idle_rounds = (
                rate * (1 + self._step),
                min(1.0, self._step * (1.3 if self._step < 0.03 else 1.6)),
                0,
            )
        elif self._idle_rounds < _IDLE_ROUNDS:
            self._idle_rounds += 1
        else:
            self.rate, self._idle_rounds, self._step = None, 0, 0.0


class CrowdFinder:
    """Caps calls in flight at a server that queues what it cannot serve, before the queue makes calls time out."""

    def __init__(self, patience_s: float) -> None:
        self.cap: int | None = None
        self._slow_s = patience_s / 4
        self._best_s = math.inf
        self._throughput_before_cut = 0.0
        self._began_at: float | None = None
        self._replies = self._ended = 0
        self._seconds = 0.0

    def observe(self, traffic: Traffic, in_flight: int, now: float) -> None:
        """`in_flight` is the whole cluster's count."""
        if self._began_at is None or (not in_flight and not self._ended):
            self._began_at = now
        if self.cap and in_flight > self.cap:
            self._began_at = now + self._slow_s / 2  # until the queue has drained, latency says nothing about the cap
        if now < self._began_at:
            return
        self._replies += traffic.replies
        self._ended += traffic.replies + traffic.failed - traffic.unreachable
        self._seconds += traffic.seconds
        if self._ended >= 2 * _FEWEST_CALLS and now - self._began_at >= min(_ROUND_S, self._slow_s):
            self._judge(self._seconds / self._ended, self._replies / (now - self._began_at), in_flight)
            self._began_at, self._replies, self._ended, self._seconds = now, 0, 0, 0.0

    def _judge(self, latency_s: float, replies_per_s: float, in_flight: int) -> None:
        before, self._throughput_before_cut = self._throughput_before_cut, 0.0
        if replies_per_s < 0.6 * before:  # fewer calls got less done, so replies are slow, not queued
            self.cap, self._best_s = None, latency_s
        elif latency_s > max(self._slow_s, 3 * self._best_s):
            # At the server's present throughput, this many calls would take half the time that counts as slow.
            enough = max(_FEWEST_CALLS, math.ceil(replies_per_s * self._slow_s / 2))
            if enough <= in_flight / 2:
                self.cap, self._throughput_before_cut = enough, replies_per_s
        elif self.cap and latency_s < max(self._slow_s, 3 * self._best_s) * 0.75:
            self.cap = math.ceil(self.cap * 1.25) if in_flight > self.cap / 4 else None
        if replies_per_s:
            self._best_s = min(self._best_s, latency_s)

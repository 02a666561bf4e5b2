"""Finds the limits that nobody declared, from refusals and from latency. No I/O, and the caller gives the time.

Both finders are congestion control for one model, over all workers. `RateFinder` treats refusals (429, 529) as TCP
treats lost packets. `ConcurrencyFinder` watches latency, for servers that refuse nothing and queue instead.
"""

import math
from dataclasses import dataclass

from rollmill_workers.quota.messages import Traffic

_ROUND_S = 1.0
"""Calls are counted for a round, and then the limit is adjusted once. Providers enforce limits by the second."""
_URGENT_ROUND_S = 0.08
"""A round ends this early when its refusals leave no doubt."""
_SETTLE_S = 0.7
"""Refusals are ignored for this long after a cut, since the old rate still causes them."""
_HOLD_S = 0.92
"""The burst that first met the limit has used up that second's quota, so nothing is granted for this long."""
_LONGEST_ROUND_S = 10.0
_FEWEST_CALLS = 4
"""A round with less evidence goes on, up to the longest round."""
_LOWEST_RATE = 0.1
_IDLE_ROUNDS = 30
"""A found rate is dropped after this many rounds that used under half of it."""
_FUTILE_CUTS = 3
"""Refusals that outlast this many cuts are taken to be random."""
_JITTER = 0.04
"""The share of calls that network jitter may get refused under a known limit."""
_MARGIN = 1.25
"""Allowed on top of the share of random refusals, which is only an estimate."""


@dataclass
class _Sample:
    """The calls since some moment."""

    began_at: float
    sent: int = 0
    refused: int = 0
    consecutive: int = 0
    blocked: bool = False
    peak: float = 0
    """The most that were accepted in one second."""

    def add(self, calls: "Traffic | _Sample") -> None:
        self.sent += calls.sent
        self.refused += calls.refused
        self.consecutive += calls.consecutive
        self.blocked |= calls.blocked

    @property
    def refused_share(self) -> float:
        return self.refused / max(1, self.sent, self.refused)

    @property
    def scattered(self) -> bool:
        """Few of the refusals came in streaks. A real limit refuses call after call, so these may be random."""
        return self.consecutive < max(2, 0.25 * self.refused)

    def accepted_per_s(self, now: float) -> float:
        return max(0, self.sent - self.refused) / (now - self.began_at)


class RateFinder:
    """Round by round, cuts the request rate to just under what was accepted or raises it by ever larger steps.

    Some endpoints refuse a share of calls at any rate. When cut after cut does not help, they are all undone, and
    that share is expected from then on.
    """

    def __init__(self) -> None:
        self.rate: float | None = None
        """Requests a second. None until a limit has been met."""
        self.held_until = -math.inf
        """No worker's share grows before this time."""
        self._round: _Sample | None = None
        self._step = 0.0
        """The fraction by which the next good round raises the rate."""
        self._idle_rounds = 0
        self._safe_rate = 0.0
        """What was accepted before the last cut."""
        self._since_cut = _Sample(0)
        self._random_share = 0.0
        """The share of calls that the endpoint refuses at any rate."""
        self._at_safe_rate = _Sample(0)
        """Calls made at or under the safe rate, whose refusals measure that share."""
        self._futile_cuts = 0
        self._rate_before_cuts: float | None = None

    def observe(self, traffic: Traffic, accepted: float, limit_known: bool, now: float) -> None:
        """`accepted` is the whole cluster's count for the last second."""
        self._since_cut.add(traffic)
        calls = self._round = self._round or (_Sample(now) if traffic.refused else None)
        if calls is None or now < calls.began_at:
            return
        calls.add(traffic)
        calls.peak = max(calls.peak, accepted)
        # Under a known limit, a few refusals come from jitter in the network, which a lower rate would not cure.
        expected_share = max(self._random_share * _MARGIN, _JITTER * (limit_known and not self.rate))
        expected = expected_share * max(calls.sent, calls.peak)
        # More refusals than expected, by 2.5 standard deviations of a Poisson count.
        too_fast = calls.refused > expected + 2.5 * math.sqrt(expected) + (expected > 0)
        above_safe_rate = self.rate is None or self.rate > self._safe_rate
        # Wait for the whole round if the refusals may be random, or may be jitter under a known limit.
        conclusive = bool(self.rate and not expected) if calls.scattered else bool(self.rate or not limit_known)
        if not self._round_is_over(calls, too_fast and above_safe_rate and conclusive, now):
            return
        if self.rate is None and not (too_fast and calls.refused >= _FEWEST_CALLS):
            # No sign of a limit: only keep the share of random refusals up to date.
            if self._random_share:
                self._random_share += (calls.refused_share - self._random_share) / 5
            self._round = None
            return
        if too_fast and not calls.scattered:  # a real limit, which may explain the earlier refusals too
            self._random_share = 0.0
        if not too_fast and self.rate:
            self._speed_up(self.rate, calls, now)
        elif self.rate:
            self._slow_down(self.rate, calls, self._capacity(self.rate, calls, accepted, now))
        else:
            self._first_cut(calls)
            self.held_until = now + _HOLD_S * (not (limit_known or calls.scattered))
        if too_fast:
            self._since_cut = _Sample(now)
            now = max(now, self.held_until) + _SETTLE_S
        self._round = _Sample(now) if self.rate else None

    def _round_is_over(self, calls: _Sample, urgent: bool, now: float) -> bool:
        seconds = now - calls.began_at
        if seconds < (_URGENT_ROUND_S if urgent else _ROUND_S):
            return False
        # While the rate doubles after an outage, one call is enough: at so low a rate more would take long.
        evidence = calls.sent if self.rate else calls.refused
        return evidence >= (1 if seconds >= _LONGEST_ROUND_S or self._step == 1 else _FEWEST_CALLS)

    def _capacity(self, rate: float, calls: _Sample, accepted: float, now: float) -> float:
        """What the endpoint takes each second, as far as a round with refusals shows."""
        if now - calls.began_at >= 2 * _ROUND_S:
            accepted = calls.accepted_per_s(now)
        # Trials that are backing off send nothing, which must not pass for a lower limit.
        accepted = max(accepted, calls.peak * (1 - 3 * calls.refused_share))
        if rate > self._safe_rate and accepted > 0.7 * rate:
            # The limit has not fallen: the rate has overshot it. A token bucket that filled at the lower rate can hide
            # that for several steps, so take the mean since the last cut, or else undo about one step.
            accepted = max(self._since_cut.accepted_per_s(now), 0.98 * rate / (1 + min(self._step, 0.15)))
        return min(rate, max(accepted, rate / 4))

    def _first_cut(self, calls: _Sample) -> None:
        self._futile_cuts, self._at_safe_rate, self._rate_before_cuts = 0, _Sample(0), None
        self._safe_rate, self._step, self.rate = calls.peak, 0.015, max(1.0, 0.9 * calls.peak)

    def _slow_down(self, rate: float, calls: _Sample, capacity: float) -> None:
        if calls.blocked and calls.refused_share > 0.8:
            # Nearly everything is refused, which says nothing of the limit. Each worker's back-off keeps calls few
            # while that lasts, and afterwards the rate doubles each round.
            self.rate, self._safe_rate, self._step = max(min(rate, 1.0), rate / 4), 0.0, 1.0
            return
        if self._random_share:
            self._random_share = (self._random_share + calls.refused_share) / 2
        # Refusals above the safe rate are a real limit's. Scattered ones under it show that the last cut was futile.
        if calls.blocked or (rate > self._safe_rate and (self._futile_cuts < 2 or not calls.scattered)):
            self._futile_cuts, self._at_safe_rate, self._rate_before_cuts = 0, _Sample(0), rate
        elif rate <= self._safe_rate and calls.scattered:
            self._futile_cuts += 1
            if self._futile_cuts > 1:  # the first may be due to a limit that fell, or to the opening burst
                self._at_safe_rate.add(calls)
        if self._futile_cuts >= _FUTILE_CUTS and self._at_safe_rate.refused >= _FEWEST_CALLS:
            # Undo the cuts. The share comes from few calls, so round it up: too low a one would start them again.
            safe = self._at_safe_rate
            self._random_share = max(self._random_share, safe.refused_share * (1 + 1.5 / math.sqrt(safe.refused)))
            self.rate, self._safe_rate, self._step = self._rate_before_cuts, 0.0, 0.1
        else:
            self.rate, self._safe_rate = max(_LOWEST_RATE, 0.96 * capacity), capacity
            self._step = (0.04 if calls.blocked else 0.01) + self._random_share

    def _speed_up(self, rate: float, calls: _Sample, now: float) -> None:
        if rate <= self._safe_rate:
            safe = self._at_safe_rate
            if not calls.refused and safe.refused_share * calls.sent >= 2:  # random refusals would have shown
                self._futile_cuts = 0
            safe.add(calls)
            if safe.refused < self._random_share * safe.sent / 2 - 1:  # the share was overestimated
                self._random_share = safe.refused_share
        if calls.sent / (now - calls.began_at) >= rate / 2:  # a rate that is hardly used has not been tested
            self.rate, self._step, self._idle_rounds = (
                rate * (1 + self._step),
                min(1.0, self._step * (1.3 if self._step < 0.03 else 1.6)),
                0,
            )
        elif self._idle_rounds < _IDLE_ROUNDS:
            self._idle_rounds += 1
        else:
            self.rate, self._idle_rounds, self._step = None, 0, 0.0


class ConcurrencyFinder:
    """Caps calls in flight at a server that queues what it cannot serve, before the queue makes calls time out."""

    def __init__(self, timeout_s: float) -> None:
        """`timeout_s` is how long a call waits for its reply to begin."""
        self.cap: int | None = None
        self._slow_s = timeout_s / 4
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
            self._adjust(self._seconds / self._ended, self._replies / (now - self._began_at), in_flight)
            self._began_at, self._replies, self._ended, self._seconds = now, 0, 0, 0.0

    def _adjust(self, latency_s: float, replies_per_s: float, in_flight: int) -> None:
        before, self._throughput_before_cut = self._throughput_before_cut, 0.0
        if replies_per_s < 0.6 * before:  # fewer calls got less done, so replies are slow, not queued
            self.cap, self._best_s = None, latency_s
        elif latency_s > max(self._slow_s, 3 * self._best_s):
            # By Little's law, this many calls in flight would each take half the time that counts as slow.
            enough = max(_FEWEST_CALLS, math.ceil(replies_per_s * self._slow_s / 2))
            if enough <= in_flight / 2:
                self.cap, self._throughput_before_cut = enough, replies_per_s
        elif self.cap and latency_s < max(self._slow_s, 3 * self._best_s) * 0.75:
            # Latency is fine again: raise the cap, or drop one that is far from being reached.
            self.cap = math.ceil(self.cap * 1.25) if in_flight > self.cap / 4 else None
        if replies_per_s:
            self._best_s = min(self._best_s, latency_s)

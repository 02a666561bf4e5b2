"""Notices a server that refuses nothing and queues instead. No I/O, and the caller gives the time."""

import math

from rollmill_workers.quota.messages import Traffic

_ROUND_S = 1.0
_FEWEST_CALLS = 4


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
            # The first figure after a cut may still count calls from before it, so the comparison is made again.
            self._throughput_before_cut = max(self._throughput_before_cut, before)
        elif self.cap and latency_s < max(self._slow_s, 3 * self._best_s) * 0.75:
            # Latency is fine again: raise the cap, or drop one that is far from being reached.
            self.cap = math.ceil(self.cap * 1.25) if in_flight > self.cap / 4 else None
        if replies_per_s:
            self._best_s = min(self._best_s, latency_s)

"""Three ways in which an endpoint may enforce a limit by the second, and a record of what it let through."""

import math
from collections import deque


class FixedWindow:
    def __init__(self, per_s):
        self.per_s, self._second, self._used = per_s, None, 0

    def admit(self, amount, now):
        if math.floor(now) != self._second:
            self._second, self._used = math.floor(now), 0
        if self._used + amount > self.per_s:
            return False
        self._used += amount
        return True


class SlidingWindow:
    def __init__(self, per_s):
        self.per_s, self._log, self._used = per_s, deque(), 0

    def admit(self, amount, now):
        while self._log and self._log[0][0] <= now - 1:
            self._used -= self._log.popleft()[1]
        if self._used + amount > self.per_s:
            return False
        self._log.append((now, amount))
        self._used += amount
        return True


class Bucket:
    def __init__(self, per_s, holds_s=1):
        self.per_s, self._holds_s, self.level, self._at = per_s, holds_s, math.inf, 0

    def admit(self, amount, now):
        self.level = min(self.per_s * self._holds_s, self.level + (now - self._at) * self.per_s)
        self._at = now
        if self.level < amount:
            return False
        self.level -= amount
        return True


LIMITERS = {"fixed": FixedWindow, "sliding": SlidingWindow, "bucket": Bucket}


class Record:
    def __init__(self):
        self.accepted = []
        """(time, amount) of each request that passed."""
        self.refused = []

    def admit(self, limiter, amount, now):
        passed = limiter is None or limiter.admit(amount, now)
        (self.accepted if passed else self.refused).append((now, amount))
        return passed

    @property
    def refused_share(self):
        return len(self.refused) / (len(self.refused) + len(self.accepted))

    def rate(self, start=None, end=None):
        """The amount accepted each second; by default from the first request to the last."""
        start = self.accepted[0][0] if start is None else start
        end = self.accepted[-1][0] if end is None else end
        return sum(amount for at, amount in self.accepted if start <= at < end) / (end - start)

"""How many groups may be under way, so that few are stale by the time that the trainer asks for them."""

import math
from collections import Counter

_SMOOTHING = 1 / 16
_LEAST_YIELD = 1 / 64


class Pace:
    """A group that starts now is of use for so many updates, and in each the trainer takes a batch."""

    def __init__(self, max_staleness: int | None, batch_size: int | None, version: int) -> None:
        self._max_staleness = max_staleness
        self._learns_batch = batch_size is None
        self.batch_size = batch_size
        """Groups for each update: as given, or as in the last one."""
        self.version = version
        self._stride = 1
        self._taken = 0
        self._wants_more = False
        self._yield = 1.0
        """The share of groups that have a signal."""
        self._open: Counter[int] = Counter()
        """Groups under way, by the version at their start."""

    def is_stale(self, version: int) -> bool:
        return self._max_staleness is not None and self.version - version > self._max_staleness

    def has_room(self, ready: int) -> bool:
        fresh = sum(count for version, count in self._open.items() if not self.is_stale(version))
        return ready + fresh * max(self._yield, _LEAST_YIELD) < self._demand()

    def opened(self, version: int) -> None:
        self._open[version] += 1

    def closed(self, version: int, *, useful: bool) -> None:
        self._open[version] -= 1
        if not self._open[version]:
            del self._open[version]
        self._yield += (useful - self._yield) * _SMOOTHING

    def asked(self, *, served: bool) -> None:
        self._wants_more |= self.batch_size is not None and self._taken >= self.batch_size
        self._taken += served

    def advance(self, version: int) -> None:
        if version == self.version:
            return
        if version > self.version and self._taken:
            self._stride = version - self.version
            if self._learns_batch:
                self.batch_size = self._taken
        self.version, self._taken, self._wants_more = version, 0, False

    def _demand(self) -> float:
        if self._max_staleness is None or self.batch_size is None:
            return math.inf
        # A trainer that asks past its batch has a larger one than we thought, and must not starve.
        batch = 2 * self._taken if self._wants_more else self.batch_size
        return (self._max_staleness // self._stride + 1) * batch - self._taken

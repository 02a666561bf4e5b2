"""The three sorts of limit. A unit that moves between workers takes its recent use along. No I/O."""

import bisect
import math

from rollmill.quota.shares import Shares
from rollmill_workers.quota.messages import Allowance, Ask, Kind


class Limit:
    """Calls in flight."""

    def __init__(self) -> None:
        self.shares = Shares(0)
        self.period_s = 1.0
        self.per_minute: float | None = None

    def set(self, stated: float, found: float) -> None:
        """Either may be infinite."""
        self.shares.capacity = int(min(stated, found))

    def grant(self, worker: str, ask: Ask, may_grow: bool, now: float) -> Allowance:
        units = self.shares.divide(worker, ask, may_grow, now)
        again_s = self.shares.again_s(worker, now)
        return Allowance(ask.scope, ask.kind, units, self.period_s, again_s, self.per_minute)

    def take_back(self, worker: str, last: Ask | None, now: float) -> None:
        self.shares.remove(worker, now)


class _Rate(Limit):
    pace: float
    """The share of a stated limit that is used. The rest absorbs jitter between us and the provider's clock."""

    def set(self, stated: float, found: float) -> None:
        per_s = min(stated / 60, found / self.pace)
        # A found rate is rounded up: with a period under a second, one second could hold more than the rate.
        self.shares.capacity = max(1, int(min(stated / 60, math.ceil(per_s))))
        self.period_s = self.shares.capacity / (per_s * self.pace)
        self.per_minute = None if stated == math.inf else stated

    def grant(self, worker: str, ask: Ask, may_grow: bool, now: float) -> Allowance:
        allowance = super().grant(worker, ask, may_grow, now)
        if ask.want:  # asking many times between one call and the next gains nothing
            allowance.again_s = max(allowance.again_s, 0.4 * self.period_s * ask.call_units / self.shares.capacity)
        return allowance


class RequestRate(_Rate):
    """A unit is good for one request each period, whoever holds it, so no period can be overfilled."""

    pace = 0.985

    def __init__(self) -> None:
        super().__init__()
        self._ready_at: list[float] = []
        """For the free units that were used within the last period, in order."""

    def grant(self, worker: str, ask: Ask, may_grow: bool, now: float) -> Allowance:
        allowance = super().grant(worker, ask, may_grow, now)
        self._rest(ask.ready_in_s, now)
        if allowance.units > ask.units:
            count = max(0, len(self._ready_at) - max(0, self.shares.free))
            allowance.ready_in_s = [at - now for at in self._ready_at[:count]]
            del self._ready_at[:count]
        return allowance

    def take_back(self, worker: str, last: Ask | None, now: float) -> None:
        held = self.shares.remove(worker, now)
        # When its requests left is unknown: take them as evenly spread, and a little late.
        used = 0 if last is None else held if last.want > last.units else int(last.owing)
        self._rest([self.period_s * min(1, (index + 1) / used + 0.1) for index in range(used)], now)

    def _rest(self, ready_in_s: list[float], now: float) -> None:
        del self._ready_at[: bisect.bisect(self._ready_at, now)]
        if ready_in_s:
            self._ready_at = sorted([*self._ready_at, *(now + seconds for seconds in ready_in_s)])


class TokenRate(_Rate):
    """A call may take more tokens than its worker's units allow. Whoever holds them next waits off the excess."""

    pace = 0.975

    def __init__(self) -> None:
        super().__init__()
        self._owed = self._owed_at = 0.0

    def grant(self, worker: str, ask: Ask, may_grow: bool, now: float) -> Allowance:
        self._owe(ask.owed, now)
        allowance = super().grant(worker, ask, may_grow, now)
        taken, free = max(0, allowance.units - ask.units), self.shares.free
        if allowance.units:
            allowance.owed = self._owed * (taken / (taken + free) if free > 0 else 1)
            self._owed -= allowance.owed
        return allowance

    def take_back(self, worker: str, last: Ask | None, now: float) -> None:
        self._owe(last.owing if last else 0, now)
        super().take_back(worker, last, now)

    def _owe(self, tokens: float, now: float) -> None:
        paid = max(0, self.shares.free) / self.period_s * (now - self._owed_at)
        self._owed, self._owed_at = max(0, max(0, self._owed - paid) + tokens), now


def limit_for(kind: Kind) -> Limit:
    return {"rpm": RequestRate, "max_in_flight": Limit}.get(kind, TokenRate)()

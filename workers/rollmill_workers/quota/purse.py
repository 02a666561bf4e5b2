"""A worker's part of the budget. Each call reserves its greatest possible cost, and pays its real one."""

import math

from rollmill_workers.quota.messages import Funds, Payment
from rollmill_workers.quota.tariff import Quote

_ROUNDING = 1 + 1e-9
_LEAST_BATCH = 16
"""Waiting calls to ask for at once. The ask doubles from there, because money held by a crashed run is lost."""


class Purse:
    def __init__(self) -> None:
        self.again_s = 0.0
        self.left_usd = math.inf
        self._held = 0.0
        self._share = math.inf
        self._reserved = self._peak = self._spent = self._dearest = 0.0
        self._calls = 0

    def covers(self, usd: float) -> bool:
        limit = min(self._held, self._share) if self._calls else self._held
        return not usd or self._reserved + usd <= limit * _ROUNDING

    def reserve(self, quote: Quote) -> None:
        self._calls += 1
        self._reserved += quote.usd
        self._peak = max(self._peak, self._reserved)
        self._dearest = max(self._dearest, quote.least_usd)

    def settle(self, reserved: float, cost: float) -> None:
        self._calls -= 1
        self._reserved = self._reserved - reserved if self._calls else 0.0
        self._held -= cost
        self.left_usd -= cost
        self._spent += cost

    def funds(self, waiting: int, next_calls: list[Quote]) -> Funds:
        """Give back what is not about to be used."""
        first = min(next_calls, key=lambda quote: quote.least_usd, default=Quote(0, 0))
        need, want = first.usd, 0.0
        if self._calls or next_calls:
            batch = min(waiting, _LEAST_BATCH + self._calls) * max((quote.usd for quote in next_calls), default=0)
            want = max(self._peak, self._reserved + batch) * 1.25 + 2 * self._spent
        # Too little for the next call is no use here, and may be what another worker lacks.
        spare = min(self._held, want, self._share) if self.covers(need) else 0.0
        self._held = max(self._reserved, spare)
        self._peak, self._spent = self._reserved, 0.0
        return Funds(self._held, want, need, first.least_usd, self._dearest)

    def apply(self, payment: Payment) -> None:
        self._held += payment.usd
        self._share, self.left_usd, self.again_s = payment.share_usd, payment.left_usd, payment.again_s

"""A worker's part of the budget. Each call reserves its greatest possible cost out of what the worker was paid."""

import math

from rollmill_workers.quota.estimator import Quote
from rollmill_workers.quota.messages import Funds, Payment

_ROUNDING = 1 + 1e-9


class BudgetShare:
    def __init__(self) -> None:
        self.again_s = 0.0
        self.left_usd = math.inf
        self.calls = 0
        """In flight."""
        self._held = self._reserved = self._peak = 0.0
        self._share = math.inf
        self._spent = self._costliest = 0.0

    def covers(self, quote: Quote) -> bool:
        limit = min(self._held, self._share) if self.calls else self._held
        return not quote.usd or self._reserved + quote.usd <= limit * _ROUNDING

    def reserve(self, quote: Quote) -> None:
        self.calls += 1
        self._reserved += quote.usd
        self._peak = max(self._peak, self._reserved)
        self._costliest = max(self._costliest, quote.least_usd)

    def settle(self, quote: Quote, cost: float) -> None:
        self.calls -= 1
        self._reserved = self._reserved - quote.usd if self.calls else 0.0  # sums of floats drift
        self._held -= cost
        self.left_usd -= cost
        self._spent += cost

    def funds(self, waiting: int, next_calls: list[Quote]) -> Funds:
        """Ask for enough to start `waiting` more calls, and give back what is not about to be used."""
        first = min(next_calls, key=lambda quote: quote.least_usd, default=Quote(0, 0))
        greatest = max((quote.usd for quote in next_calls), default=0)
        want = 0.0
        if self.calls or next_calls:
            want = 1.25 * max(self._peak, self._reserved + waiting * greatest) + 2 * self._spent
        # Too little for the next call is no use here, and may be what another worker lacks.
        spare = min(self._held, want, self._share) if self.covers(first) else 0.0
        self._held, self._peak, self._spent = max(self._reserved, spare), self._reserved, 0.0
        return Funds(self._held, want, first.usd, first.least_usd, self._costliest)

    def apply(self, payment: Payment) -> None:
        self._held += payment.usd
        self._share, self.left_usd, self.again_s = payment.share_usd, payment.left_usd, payment.again_s

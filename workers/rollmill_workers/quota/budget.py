"""A worker's part of the budget. Each call reserves its greatest possible cost, and pays its real one.

A reservation is many times what a call usually costs, so a crash must not be charged all of it. The worker therefore
also reports its exposure, the most that it is likely to spend before its next report, and stays within it. That is what
the budget is charged if the worker is lost. A higher exposure applies only once the coordinator has answered.
"""

import math

from rollmill_workers.quota.estimator import Quote
from rollmill_workers.quota.messages import Funds, Payment

_ROUNDING = 1 + 1e-9
_MAX_EXPOSURE = 0.5
"""Of the worker's share of what is left, unless one call needs more."""
_LEAST_BATCH = 16
"""Waiting calls to ask for at once. The ask doubles from there, because a crash is charged for them."""


class _Total:
    """A sum over the calls in flight."""

    def __init__(self) -> None:
        self.usd = self._peak = 0.0

    def add(self, usd: float) -> None:
        self.usd += usd
        self._peak = max(self._peak, self.usd)

    def forecast(self, more_usd: float) -> float:
        """What it may come to before the next report."""
        most, self._peak = max(self._peak, self.usd + more_usd), self.usd
        return most * 1.25


class BudgetShare:
    def __init__(self) -> None:
        self.again_s = 0.0
        self.left_usd = math.inf
        self._held = self._exposure = self._reported_exposure = 0.0
        self._share = math.inf
        self._reserved, self._likely = _Total(), _Total()
        self._spent = self._costliest = 0.0
        self._usd_per_s = self._usd_by_start = 0.0
        self._calls = 0

    def covers(self, quote: Quote) -> bool:
        within = self._spent + self._likely.usd + quote.likely_usd <= self._exposure * _ROUNDING
        return not quote.usd or (within and self._holds(quote.usd))

    def _holds(self, usd: float) -> bool:
        limit = min(self._held, self._share) if self._calls else self._held
        return not usd or self._reserved.usd + usd <= limit * _ROUNDING

    def reserve(self, quote: Quote, now: float) -> None:
        self._count(quote, now, 1)
        self._costliest = max(self._costliest, quote.least_usd)

    def settle(self, quote: Quote, sent_at: float, cost: float) -> None:
        self._count(quote, sent_at, -1)
        if not self._calls:  # sums of floats drift
            self._reserved.usd = self._likely.usd = self._usd_per_s = self._usd_by_start = 0.0
        self._held -= cost
        self.left_usd -= cost
        self._spent += cost

    def _count(self, quote: Quote, sent_at: float, sign: int) -> None:
        self._calls += sign
        self._reserved.add(sign * quote.usd)
        self._likely.add(sign * quote.likely_usd)
        self._usd_per_s += sign * quote.usd_per_s
        self._usd_by_start += sign * quote.usd_per_s * sent_at

    def funds(self, waiting: int, next_calls: list[Quote], now: float) -> Funds:
        """Give back what is not about to be used."""
        first = min(next_calls, key=lambda quote: quote.least_usd, default=Quote(0, 0))
        batch = min(waiting, _LEAST_BATCH + self._calls)
        greatest = max((quote.usd for quote in next_calls), default=0)
        likely = max((quote.likely_usd for quote in next_calls), default=0)
        want = self._reserved.forecast(batch * greatest)
        affordable = min(batch, 1 + self.left_usd / greatest) if greatest else 0
        exposure = self._likely.forecast(affordable * likely) + 2 * self._spent
        if self._calls or next_calls:
            want += 2 * self._spent
            exposure = max(self._likely.usd, likely, min(exposure, _MAX_EXPOSURE * min(self._share, self.left_usd)))
        else:
            want = exposure = 0.0
        # Too little for the next call is no use here, and may be what another worker lacks.
        spare = min(self._held, want, self._share) if self._holds(first.usd) else 0.0
        self._held, self._spent = max(self._reserved.usd, spare), 0.0
        self._exposure, self._reported_exposure = min(self._exposure, exposure), exposure
        written_usd = max(0, self._usd_per_s * now - self._usd_by_start)
        return Funds(self._held, want, first.usd, first.least_usd, self._costliest, exposure + written_usd)

    def apply(self, payment: Payment) -> None:
        self._held += payment.usd
        self._exposure = self._reported_exposure
        self._share, self.left_usd, self.again_s = payment.share_usd, payment.left_usd, payment.again_s

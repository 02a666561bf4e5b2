"""The budget as a cap. No I/O, and the caller gives the time.

Workers spend only what they were paid, and are paid only out of what the stored ledger already counts as spent. A trial
starts only if it can finish.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

from rollmill.spend import Ledger
from rollmill_envs.errors import InputError
from rollmill_workers.job import Cell, Job
from rollmill_workers.models.prices import price_of
from rollmill_workers.quota.messages import Funds, Payment, QuotaReport, Unreported

_GUESSED_PROMPT_TOKENS = 8000
_GUESSED_REPLY_TOKENS = 500
_MOST_RESERVED = 0.1
"""Of the budget, unless two calls need more. A crash forfeits what is reserved."""
_MOST_UNUSED = 0.04
_CROWDED = 3
_ROUNDING = 1e-13
_DEMAND_S = 2.0
"""The reserve follows the demand and the spending of about this long, because it is stored only now and then."""
_CAUSES: dict[Unreported, str] = {
    "no usage": "replies that reported no usage",
    "incredible usage": "replies whose usage cannot be true",
    "broken off": "calls that broke off",
    "lost": "calls that a crash or an earlier stop left unreported",
}


def require_prices(job: Job) -> None:
    """Refuse a budget that could not be kept."""
    if job.run.budget_usd is None:
        return
    for spec in (spec for cell in job.cells for spec in cell.models):
        if price_of(spec) is None:
            raise InputError(
                f"run.budget_usd: the price of {spec.name!r} is unknown, so the budget cannot be kept. "
                f"Set models.{spec.alias}.price to {{input: ..., output: ...}} in USD per million tokens."
            )


def calls_at_once(total_usd: float, call_usd: float) -> int:
    """How many a budget lets be in flight, if each reserves so much."""
    return max(2, int(_MOST_RESERVED * total_usd / call_usd))


@dataclass(slots=True)
class _Cell:
    guess_usd: float
    projected_usd: float
    live: int = 0
    scored: int = 0
    scored_usd: float = 0.0
    squares: float = 0.0


def _guess(cell: Cell) -> float:
    """Until one of its trials is scored, a cell's trials are taken to use all their steps on long prompts."""
    prices = [price for spec in cell.models if (price := price_of(spec))]
    step = sum(_GUESSED_PROMPT_TOKENS * price.input + _GUESSED_REPLY_TOKENS * price.output for price in prices)
    return step * cell.behaviour.max_steps / 1e6


class Budget:
    def __init__(self, job: Job, total_usd: float, ledger: Ledger) -> None:
        self.total_usd, self._ledger = total_usd, ledger
        self._spent_before = ledger.spent_usd
        self._estimated: dict[Unreported, float] = defaultdict(float, {"lost": ledger.estimated_usd})
        self._workers: dict[str, Funds] = {}
        self._held = self._want = self._costliest = 0.0
        self._demand = self._recent_usd = self._greatest = self._paid_at = 0.0
        self._wanting = 0
        self._line: dict[str, float] = {}
        """Workers that hold nothing, in turn, with what their next call needs."""
        self._stuck: dict[str, float] = {}
        """Workers whose next call costs more than is left."""
        self._cells = [_Cell(guess, guess) for guess in map(_guess, job.cells)]
        self._live = self._ended = 0
        self._projected_usd = self._guessed_usd = self._ended_usd = 0.0

    @property
    def _left(self) -> float:
        return self.total_usd - self._ledger.spent_usd

    @property
    def estimate_note(self) -> str | None:
        """What part of the spending nobody reported, and why."""
        causes = [f"${usd:,.4f} for {_CAUSES[why]}" for why, usd in self._estimated.items() if usd > 1e-9]
        if not causes:
            return None
        return (
            f"Of the budget, ${self._ledger.reported_usd:,.4f} is reported as spent. Other calls are charged the most "
            f"that they could have cost, as an estimate: {', '.join(causes)}. A lower max_tokens lowers such estimates."
        )

    @property
    def shortfall(self) -> str | None:
        """Set when no call is in flight and none that waits can ever be paid for."""
        if not self._stuck or len(self._stuck) < self._wanting or any(self._workers[w].held for w in self._stuck):
            return None
        return (
            f"The budget of ${self.total_usd:g} is used up: ${max(0, self._left):.4g} is left, "
            f"and the next call could cost ${min(self._stuck.values()):.4g}. Raise run.budget_usd and resume."
        )

    @property
    def slowdown(self) -> str | None:
        """Set when far more calls wait than may be reserved for, although money is left."""
        most = max(_MOST_RESERVED * self.total_usd, 2 * self._greatest)
        if not (self._greatest and self._want > _CROWDED * most and self._left > most):
            return None
        return (
            f"run.budget_usd lets only about {calls_at_once(self.total_usd, self._greatest)} calls run at once, since "
            f"each reserves the most that it could cost, ${self._greatest:.2g}. A lower max_tokens lets more run."
        )

    def pay(self, worker: str, report: QuotaReport, now: float) -> Payment:
        ledger, funds, before = self._ledger, report.funds or Funds(), self._ledger.spent_usd
        ledger.reported_usd += report.spent_usd or 0.0
        for why, usd in report.estimated.items():
            self._estimate(why, usd)
        self._costliest = max(self._costliest, funds.costliest)
        self._remove(worker)
        left = self._left
        need = min(funds.need, left) if funds.least <= left else funds.need
        self._greatest = max(self._greatest, funds.need)
        most = min(left, max(_MOST_RESERVED * (self.total_usd - ledger.estimated_usd), 2 * self._greatest))

        share = max(need, most * funds.want / (self._want + funds.want)) if funds.want else math.inf
        free = min(most, ledger.durable_usd - ledger.spent_usd) - self._held + _ROUNDING * self.total_usd
        first, first_need = next(iter(self._line.items()), (worker, 0.0))
        free -= first_need * (first != worker)
        held = max(funds.held, min(funds.want, share, free))
        if held < need * (1 - 1e-9):
            held = funds.held
        self._workers[worker] = Funds(held, funds.want)
        self._count(self._workers[worker], 1)
        if need > max(0, left):
            self._stuck[worker] = funds.least
        if held or not 0 < need <= left:
            self._line.pop(worker, None)
        else:
            self._line[worker] = need

        kept, self._paid_at = math.exp(min(0, self._paid_at - now) / _DEMAND_S), now
        self._demand = max(self._want, self._demand * kept)
        self._recent_usd = self._recent_usd * kept + ledger.spent_usd - before
        ledger.reserved_usd = max(0.0, self._held, min(most, round(self._demand + self._recent_usd, 12)))
        again_s = max(0.005 if held >= funds.want else 0.05, len(self._workers) / 200)
        return Payment(held - funds.held, share, left, again_s)

    def forget(self, worker: str) -> None:
        """A worker that stops has handed back all that it held. One that is lost may have spent it."""
        held = self._remove(worker)
        self._line.pop(worker, None)
        self._estimate("lost", held)
        self._ledger.reserved_usd = max(0.0, self._held, self._ledger.reserved_usd - held)

    def close(self) -> None:
        for worker in list(self._workers):
            self.forget(worker)
        self._ledger.reserved_usd = 0.0

    def _estimate(self, why: Unreported, usd: float) -> None:
        self._estimated[why] += usd
        self._ledger.estimated_usd += usd

    def _remove(self, worker: str) -> float:
        self._stuck.pop(worker, None)
        funds = self._workers.pop(worker, Funds())
        self._count(funds, -1)
        if not self._wanting:  # sums of floats drift
            self._want = 0.0
        return funds.held

    def _count(self, funds: Funds, sign: int) -> None:
        self._held += sign * funds.held
        self._want += sign * funds.want
        self._wanting += sign * (funds.want > 0)

    def admit(self, index: int) -> bool:
        cell = self._cells[index]
        room = self._left - self._costliest
        if not cell.projected_usd:
            fits = True
        elif not self._live:
            # One dear trial among a few must not end the run with much of its money left.
            mean_usd = cell.scored_usd / cell.scored if cell.scored else 0
            fits = room > mean_usd or self._left > _MOST_UNUSED * self.total_usd
        elif not (cell.scored or cell.live):
            # One trial replaces the guess, which would keep the cell out for as long as others have trials live.
            fits = room - self._projected_usd > min(cell.guess_usd, _MOST_UNUSED * self.total_usd)
        else:
            # Cheap trials end first, so the mean is too low while most have not ended or much spending is unexplained.
            spent_usd = self._ledger.spent_usd - self._spent_before
            unexplained = spent_usd / self._ended_usd if self._ended_usd else 1
            projected = (self._projected_usd + cell.projected_usd) * max(1, unexplained)
            doubted = projected * (1 + self._live / max(1, self._ended))
            fits = room >= max(projected, min(doubted, self._guessed_usd + cell.guess_usd))
        if fits:
            cell.live += 1
            self._live += 1
            self._guessed_usd += cell.guess_usd
            self._projected_usd += cell.projected_usd
        return fits

    def trial_ended(self, index: int, cost_usd: float | None, scored: bool) -> None:
        cell = self._cells[index]
        self._projected_usd -= cell.live * cell.projected_usd
        cell.live -= 1
        self._live -= 1
        self._ended += scored
        self._guessed_usd -= cell.guess_usd
        self._ended_usd += cost_usd or 0
        if scored and cost_usd:
            cell.scored += 1
            cell.scored_usd += cost_usd
            cell.squares += cost_usd**2
            # Costly trials stay live longer, so a live trial's cost is the mean weighted by cost.
            cell.projected_usd = cell.squares / cell.scored_usd * (1 + 2 / math.sqrt(cell.scored))
        self._projected_usd += cell.live * cell.projected_usd

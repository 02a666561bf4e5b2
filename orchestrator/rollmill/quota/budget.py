"""The budget as a cap: workers spend only what they were paid, and a trial starts only if it can finish. No I/O."""

import math
from dataclasses import dataclass

from rollmill_envs.errors import InputError
from rollmill_workers.job import Cell, Job
from rollmill_workers.models.prices import price_of
from rollmill_workers.quota.messages import Funds, Payment

_GUESSED_PROMPT_TOKENS = 8000
_GUESSED_REPLY_TOKENS = 500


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
    def __init__(self, job: Job, total_usd: float, spent_usd: float) -> None:
        self.total_usd = total_usd
        self.spent_usd = self._spent_before = spent_usd
        self._workers: dict[str, Funds] = {}
        self._held = self._exposure = self._want = self._costliest = 0.0
        self._wanting = 0
        self._stuck: dict[str, float] = {}
        """Workers whose next call costs more than is left."""
        self._cells = [_Cell(guess, guess) for guess in map(_guess, job.cells)]
        self._live = self._ended = 0
        self._projected_usd = self._guessed_usd = self._ended_usd = 0.0

    @property
    def committed_usd(self) -> float:
        return self.spent_usd + max(0, self._exposure)

    @property
    def shortfall(self) -> str | None:
        """Set when no call is in flight and none that waits can ever be paid for."""
        if not self._stuck or len(self._stuck) < self._wanting or any(self._workers[w].held for w in self._stuck):
            return None
        return (
            f"The budget of ${self.total_usd:g} is used up: ${max(0, self.total_usd - self.spent_usd):.4g} is left, "
            f"and the next call could cost ${min(self._stuck.values()):.4g}. Raise run.budget_usd and resume."
        )

    def pay(self, worker: str, spent_usd: float, funds: Funds) -> Payment:
        self.spent_usd += spent_usd
        self._costliest = max(self._costliest, funds.costliest)
        self._remove(worker)
        left = self.total_usd - self.spent_usd
        need = min(funds.need, left) if funds.least <= left else funds.need
        share = max(need, left * funds.want / (self._want + funds.want)) if funds.want else math.inf
        held = max(funds.held, min(funds.want, share, left - self._held))
        if held < need * (1 - 1e-9):
            held = funds.held
        self._workers[worker] = Funds(held, funds.want, exposure=min(held, funds.exposure))
        self._count(self._workers[worker], 1)
        if need > max(0, left):
            self._stuck[worker] = funds.least
        again_s = max(0.005 if held >= funds.want else 0.05, len(self._workers) / 200)
        return Payment(held - funds.held, share, left, again_s)

    def charge_lost_worker(self, worker: str) -> None:
        """A lost worker may have spent all of its exposure."""
        self.spent_usd += self._remove(worker)

    def _remove(self, worker: str) -> float:
        self._stuck.pop(worker, None)
        funds = self._workers.pop(worker, Funds(exposure=0))
        self._count(funds, -1)
        if not self._wanting:  # sums of floats drift
            self._want = 0.0
        return funds.exposure

    def _count(self, funds: Funds, sign: int) -> None:
        self._held += sign * funds.held
        self._exposure += sign * funds.exposure
        self._want += sign * funds.want
        self._wanting += sign * (funds.want > 0)

    def admit(self, index: int) -> bool:
        cell = self._cells[index]
        room = self.total_usd - self.spent_usd - self._costliest
        if not cell.projected_usd:
            fits = True
        elif not self._live:
            fits = room > (cell.scored_usd / cell.scored if cell.scored else 0)
        else:
            # Cheap trials end first, so the mean is too low while most have not ended or much spending is unexplained.
            unexplained = (self.spent_usd - self._spent_before) / self._ended_usd if self._ended_usd else 1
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
        if scored and cost_usd is not None:
            cell.scored += 1
            cell.scored_usd += cost_usd
            cell.squares += cost_usd**2
            # Costly trials stay live longer, so a live trial's cost is the mean weighted by cost.
            cell.projected_usd = cell.squares / (cell.scored_usd or 1) * (1 + 2 / math.sqrt(cell.scored))
        self._projected_usd += cell.live * cell.projected_usd

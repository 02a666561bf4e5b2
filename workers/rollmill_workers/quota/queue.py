"""One worker's calls to one model: those that wait, those in flight, and how they went."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Mapping

from msgspec import Struct

from rollmill_workers.models.turn import CallError, Remedy, Turn
from rollmill_workers.quota.budget import BudgetShare
from rollmill_workers.quota.estimator import Charge, Quote, UsageEstimator
from rollmill_workers.quota.headers import Advertised
from rollmill_workers.quota.messages import Traffic, Unreported
from rollmill_workers.quota.meters import Meter, Pace, Slots, TokenPace
from rollmill_workers.quota.ramp import Ramp

_HEADERS_EVERY_S = 0.05
_UNREPORTED_SHARE = 0.02
"""Of the last second's calls, so many may be refused before the coordinator must hear of it."""
_CALLS_LEARNT_FROM = 16
"""Without a limit or a budget: the first so many, and then one in so many."""
_FREE = Quote(0, 0)


class Call(Struct, gc=False):
    """One attempt."""

    estimator: UsageEstimator
    size: int
    may_lower_limit: bool
    number: int = -1
    """Its place among the queue's calls, once it may go."""
    sent_at: float = 0.0
    charge: Charge | None = None
    reserved: Quote = _FREE

    def quote(self, budget: BudgetShare) -> Quote:
        return self.estimator.quote(self.size, budget.left_usd, self.may_lower_limit)


Waiter = tuple[Call, asyncio.Future[None]]


class CallQueue:
    def __init__(
        self, budget: BudgetShare | None, wake_dispatcher: Callable[[], None], wake: Callable[[], None]
    ) -> None:
        self.meters: list[Meter] = []
        """The model's, then the endpoint's. All workers gather shares in this order, so none blocks another."""
        self.blocker: Meter | BudgetShare | None = None
        self.waiting = 0
        self.replied_at = self.served_at = -math.inf
        self.spent_usd: float | None = None
        self.estimated: dict[Unreported, float] = {}
        self.under_way: deque[Waiter] = deque()
        self._new: deque[Waiter] = deque()
        self._budget = budget
        self._wake_dispatcher, self._wake = wake_dispatcher, wake
        self._ramp = Ramp()
        self._halted = False
        """Calls were refused, and no more start until the coordinator has heard of it and answered."""
        self._advertised = Advertised()
        self._headers_at = -math.inf
        self._traffic = Traffic()
        self._calls = 0
        self._in_flight: dict[int, None] = {}
        """The numbers of the calls in flight, oldest first."""
        self._sent: deque[float] = deque()
        self._refused: deque[float] = deque()

    @property
    def in_flight(self) -> int:
        return len(self._in_flight)

    def try_start(self, call: Call, now: float) -> bool:
        """Start the call at once if nothing limits it, and say whether it started."""
        if self.meters or self.waiting or self._halted or len(self._in_flight) >= self._ramp.ceiling:
            return False
        if self._budget and not self._budget.covers(call.quote(self._budget)):
            return False
        self.start(call, now)
        return True

    async def queue(self, call: Call, under_way: bool) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        (self.under_way if under_way else self._new).append((call, turn))
        self.waiting += 1
        if self.waiting == 1 or (under_way and self.blocker is self._budget):
            self._wake_dispatcher()
        try:
            await turn
        except asyncio.CancelledError:
            if call.number >= 0:
                self._finish(call, None)
            elif turn.cancelled():
                self.waiting -= 1
                self._wake_dispatcher()
            raise

    def head(self) -> Call | None:
        for waiters in (self.under_way, self._new):
            while waiters and waiters[0][1].done():
                waiters.popleft()
            if waiters:
                return waiters[0][0]
        return None

    def wait(self, call: Call, now: float) -> float:
        """Seconds until the first call in the queue may start. `blocker` says what holds it."""
        longest, blocker = 0.0, None
        for meter in self.meters:
            if (wait := meter.wait(now)) > longest:
                longest, blocker = wait, meter
        if longest:
            self.blocker = blocker
            return longest
        if self._budget and not self._budget.covers(call.quote(self._budget)):
            self.blocker = self._budget
            return math.inf
        if self._halted:
            wait = math.inf
        elif any(isinstance(meter, Pace) for meter in self.meters):  # a rate already spaces the calls out
            wait = 0
        else:
            wait = self._ramp.wait(self.in_flight, now)
        if wait:
            self.blocker = None
        return wait

    def release(self, now: float) -> None:
        """Let the first call in the queue go, or fail it if no wait would get it through."""
        call, turn = (self.under_way or self._new).popleft()
        self.waiting -= 1
        self.served_at = now
        if self.meters:
            call.charge = call.estimator.estimate(call.size)
            if error := self._too_large(call.charge):
                self._traffic.abandoned += self.replied_at == -math.inf
                self._traffic.error = str(error)
                turn.set_exception(error)
                return
            for meter in self.meters:
                meter.take(call.charge)
        self.start(call, now)
        turn.set_result(None)

    def _too_large(self, charge: Charge) -> CallError | None:
        for meter in self.meters:
            if meter.kind in ("tpm", "input_tpm") and charge.input_tpm > (meter.per_minute or math.inf):
                return CallError(
                    f"A prompt of about {charge.input_tpm:,.0f} tokens is more than a whole minute's limit "
                    f"({meter.kind}: {meter.per_minute:,.0f}). Raise the limit, or shorten the prompt.",
                    Remedy.FAIL_ATTEMPT,
                )
        return None

    def start(self, call: Call, now: float) -> None:
        if self._budget:
            call.reserved = call.quote(self._budget)
            self._budget.reserve(call.reserved)
        call.number, call.sent_at = self._calls, now
        self._calls += 1
        self._in_flight[call.number] = None
        self._traffic.sent += 1
        self._sent.append(now)

    def read_headers(self, headers: Mapping[str, str]) -> None:
        """Only a sample is parsed: the time of the latest call serves as the clock."""
        if self._sent and self._sent[-1] >= self._headers_at + _HEADERS_EVERY_S:
            self._headers_at = self._sent[-1]
            self._advertised.read(headers)

    def replied(self, call: Call, turn: Turn, now: float) -> None:
        usage, traffic = turn.usage, self._traffic
        self.replied_at = now
        traffic.replies += 1
        traffic.seconds += now - call.sent_at - turn.queued_s
        traffic.tokens += (usage.input or 0) + (usage.output or 0)
        if self.meters or self._budget:
            self._count(call, turn, now)
        else:
            if call.number < _CALLS_LEARNT_FROM or not call.number % _CALLS_LEARNT_FROM:  # in case a limit is found
                self._learn(call, turn)
            self._finish(call, turn.cost_usd)

    def _learn(self, call: Call, turn: Turn) -> Charge | None:
        return call.estimator.actual(call.size, turn.usage) if call.estimator.credible(call.size, turn) else None

    def _count(self, call: Call, turn: Turn, now: float) -> None:
        """Correct what the call was estimated to take of limits and of the budget."""
        actual, cost = self._learn(call, turn), turn.cost_usd
        if call.charge and actual:
            for meter in self.meters:
                if isinstance(meter, TokenPace):
                    meter.settle(call.charge, actual, now)
        uncounted = turn.usage.input is None or turn.usage.output is None
        if not self._budget:
            self._finish(call, cost)
        # A cost without counts is the provider's own figure, or nil for a request that was turned away.
        elif cost is not None and (actual or (uncounted and (cost or not (turn.text or turn.calls)))):
            call.estimator.paid(call.size, cost)
            self._finish(call, cost)
        else:
            turn.cost_usd = None  # trials are admitted by what earlier ones cost
            self._forfeit(call, "no usage" if uncounted else "incredible usage")

    def failed(self, call: Call, error: CallError, now: float) -> None:
        traffic = self._traffic
        traffic.error = str(error)
        self.interrupted(call, error.billable, now)
        if error.remedy is Remedy.SLOW_DOWN:
            traffic.refused += 1
            self._refused.append(now)
            self._advertised.refused()
            if self._must_report:
                self._halted = True
                self._wake()
        else:
            traffic.failed += 1
            traffic.unreachable += error.unreachable
            traffic.seconds += now - call.sent_at

    @property
    def _must_report(self) -> bool:
        return self._traffic.refused > len(self._sent) * _UNREPORTED_SHARE

    def answered(self) -> None:
        """The coordinator has answered the last report."""
        if self._halted and not self._must_report:
            self._halted, self._ramp = False, Ramp(self.in_flight + 1)

    def interrupted(self, call: Call, billable: bool, now: float) -> None:
        if self._budget and billable:
            self._forfeit(call, "broken off")
        else:
            self._finish(call, None)

    def _forfeit(self, call: Call, why: Unreported) -> None:
        """What the call cost is unknown, so its whole reservation counts as spent."""
        usd = call.reserved.usd
        self.estimated[why] = self.estimated.get(why, 0.0) + usd
        self._finish(call, None, usd)

    def abandoned(self, call: Call, began_at: float) -> None:
        """Failures are quicker than replies, so one says nothing about the endpoint while an older call may succeed."""
        self._traffic.abandoned += self.replied_at < began_at and next(iter(self._in_flight), math.inf) > call.number

    def _finish(self, call: Call, cost: float | None, estimated_usd: float = 0.0) -> None:
        del self._in_flight[call.number]
        if cost is not None:
            self.spent_usd = (self.spent_usd or 0.0) + cost
        for meter in self.meters:
            if isinstance(meter, Slots):
                meter.busy -= 1
                if meter.busy == meter.units:  # the slots that it was told to give up are now free
                    self._wake()
        if self._budget:
            self._budget.settle(call.reserved, cost or estimated_usd)
        if self.waiting or self.meters or self._budget:
            self._wake_dispatcher()

    def traffic(self, now: float) -> Traffic:
        for times in (self._sent, self._refused):
            while times and times[0] <= now - 1:
                times.popleft()
        traffic, self._traffic = self._traffic, Traffic()
        traffic.accepted = max(0, len(self._sent) - len(self._refused))
        traffic.in_flight, traffic.waiting = self.in_flight, self.waiting
        traffic.advertised = dict(self._advertised.limits)
        return traffic

"""A worker's share of one limit. No I/O, and the caller gives the time."""

import math
from abc import ABC, abstractmethod
from collections import deque

from rollmill_workers.quota.estimator import Charge
from rollmill_workers.quota.messages import Allowance, Ask, Kind

_DEMAND_S = 0.5
"""How quickly the measure of a worker's use follows a change."""
_CATCH_UP_S = 0.06
"""How much unused time may be made up for, since timers fire late."""


class Meter(ABC):
    def __init__(self, scope: str, kind: Kind, now: float) -> None:
        self.scope, self.kind = scope, kind
        self.units = 0
        self.again_s = 0.0
        self.per_minute: float | None = None
        self._used = 0.0

    @abstractmethod
    def wait(self, now: float) -> float:
        """Seconds until a call may start; infinite if that takes a grant or the end of another call."""

    @abstractmethod
    def take(self, charge: Charge) -> None: ...

    @abstractmethod
    def ask(self, queued: int, next_charge: Charge | None, now: float) -> Ask:
        """`queued` calls are held up by this meter. `next_charge` is for a call that is on its way to it."""

    def apply(self, allowance: Allowance, now: float) -> None:
        self.resize(allowance.units, now)
        self.again_s, self.per_minute = allowance.again_s, allowance.per_minute

    def resize(self, units: int, now: float) -> None:
        self.units = units


class Slots(Meter):
    """Calls in flight."""

    def __init__(self, scope: str, kind: Kind, now: float) -> None:
        super().__init__(scope, kind, now)
        self.busy = 0
        self._peak = 0

    def wait(self, now: float) -> float:
        return 0 if self.busy < self.units else math.inf

    def take(self, charge: Charge) -> None:
        self.busy += 1
        self._used += 1
        self._peak = max(self._peak, self.busy)

    def ask(self, queued: int, next_charge: Charge | None, now: float) -> Ask:
        want = max(self._peak, self.busy + max(queued, next_charge is not None))
        ask = Ask(self.scope, self.kind, self.units, self.busy, self._used, want)
        self._peak, self._used = self.busy, 0
        return ask


class Pace(Meter):
    """A rate. A call starts when earlier ones are paid off, so one of any size gets its turn."""

    def __init__(self, scope: str, kind: Kind, now: float) -> None:
        super().__init__(scope, kind, now)
        self._period_s = 1.0
        self._owed = 0.0
        self._paid_at = self._asked_at = now
        self._rate = 0.0
        self._call_units = 0.0

    def wait(self, now: float) -> float:
        if not self.units:
            return math.inf
        self._pay(now)
        return max(0, self._owed) * self._period_s / self.units

    def take(self, charge: Charge) -> None:
        amount = getattr(charge, self.kind)
        self._owed += amount
        self._used += amount
        self._call_units += (amount - self._call_units) * (0.1 if self._call_units else 1)

    def ask(self, queued: int, next_charge: Charge | None, now: float) -> Ask:
        if (elapsed := now - self._asked_at) > 0:
            self._rate += (self._used / elapsed - self._rate) * -math.expm1(-elapsed / _DEMAND_S)
            if queued:  # the average lags behind a worker that is speeding up
                self._rate = max(self._rate, min(self._used / elapsed, self.units / self._period_s))
        call_units = max(1, math.ceil(self._call_units or (getattr(next_charge, self.kind) if next_charge else 0)))
        want = max(round(self._rate * self._period_s) + queued * call_units, call_units if next_charge else 0)
        ask = Ask(self.scope, self.kind, self.units, 0, self._used, want, call_units)
        self._asked_at, self._used = now, 0
        return ask

    def apply(self, allowance: Allowance, now: float) -> None:
        super().apply(allowance, now)
        self._period_s = allowance.period_s

    def resize(self, units: int, now: float) -> None:
        self._pay(now)
        if units < self.units:
            self._owed *= units / self.units
        self.units = units

    def _pay(self, now: float) -> None:
        if self.units:
            rate = self.units / self._period_s
            self._owed = max(self._owed - rate * (now - self._paid_at), -rate * _CATCH_UP_S)
        self._paid_at = now


class TokenPace(Pace):
    """Like requests, tokens have a window that keeps catching up from overfilling any one period."""

    def __init__(self, scope: str, kind: Kind, now: float) -> None:
        super().__init__(scope, kind, now)
        self._handed_on = 0.0
        self._window: deque[tuple[float, float]] = deque()
        self._in_window = 0.0

    def wait(self, now: float) -> float:
        while self._window and self._window[0][0] + self._period_s <= now:
            self._in_window -= self._window.popleft()[1]
        full = self._window and self._in_window >= self.units
        return max(super().wait(now), self._window[0][0] + self._period_s - now if full else 0)

    def take(self, charge: Charge) -> None:
        super().take(charge)
        self._log(self._paid_at, getattr(charge, self.kind))

    def _log(self, at: float, tokens: float) -> None:
        self._window.append((at, tokens))
        self._in_window += tokens

    def settle(self, reserved: Charge, actual: Charge, now: float) -> None:
        self._pay(now)
        difference = getattr(actual, self.kind) - getattr(reserved, self.kind)
        self._owed += difference
        self._used += difference
        self._log(now, difference)

    def ask(self, queued: int, next_charge: Charge | None, now: float) -> Ask:
        ask = super().ask(queued, next_charge, now)
        self._pay(now)
        if not self.units:
            self._handed_on, self._owed = self._handed_on + self._owed, 0
        ask.owing, ask.owed, self._handed_on = max(0, self._owed), self._handed_on, 0
        return ask

    def apply(self, allowance: Allowance, now: float) -> None:
        super().apply(allowance, now)
        self._owed += allowance.owed

    def resize(self, units: int, now: float) -> None:
        self._pay(now)
        before = self._owed
        if units < self.units:
            self._window = deque((at, tokens * units / self.units) for at, tokens in self._window)
            self._in_window = sum(tokens for _, tokens in self._window)
        super().resize(units, now)
        self._handed_on += before - self._owed


class RequestPace(Pace):
    """The pace spreads requests out, and the window keeps catching up from overfilling any one period."""

    def __init__(self, scope: str, kind: Kind, now: float) -> None:
        super().__init__(scope, kind, now)
        self._window: deque[float] = deque()
        """When the last period's requests left."""
        self._handed_on: list[float] = []

    def wait(self, now: float) -> float:
        if not self.units:
            return math.inf
        full = self._in_window(now) >= self.units
        return max(super().wait(now), self._window[-self.units] + self._period_s - now if full else 0)

    def take(self, charge: Charge) -> None:
        super().take(charge)
        self._window.append(self._paid_at)

    def _in_window(self, now: float) -> int:
        while self._window and self._window[0] + self._period_s <= now:
            self._window.popleft()
        return len(self._window)

    def ask(self, queued: int, next_charge: Charge | None, now: float) -> Ask:
        ask = super().ask(queued, next_charge, now)
        ask.owing = self._in_window(now)
        ask.ready_in_s, self._handed_on = [at + self._period_s - now for at in self._handed_on], []
        return ask

    def apply(self, allowance: Allowance, now: float) -> None:
        super().apply(allowance, now)
        if allowance.ready_in_s:
            inherited = (now + seconds - allowance.period_s for seconds in allowance.ready_in_s)
            self._window = deque(sorted([*self._window, *inherited]))

    def resize(self, units: int, now: float) -> None:
        """Hand on the requests that no longer fit, picked evenly so that what stays is still spread out."""
        super().resize(units, now)
        if (used := self._in_window(now)) > units:
            kept, times = {index * used // units for index in range(units)}, list(enumerate(self._window))
            self._window = deque(at for index, at in times if index in kept)
            self._handed_on += [at for index, at in times if index not in kept]


def meter_for(scope: str, kind: Kind, now: float) -> Meter:
    return {"rpm": RequestPace, "max_in_flight": Slots}.get(kind, TokenPace)(scope, kind, now)

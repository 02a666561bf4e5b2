"""One limit, divided among workers in whole units. No I/O; a message costs the same however many workers there are."""

import math
from collections import OrderedDict
from dataclasses import dataclass

from rollmill_workers.quota.messages import Ask

_TURN_S = 5.0
"""How long a worker keeps its units when there are too few to go round."""
_TOLERANCE = 0.8
"""Moving a unit wastes a little of it, so none is moved for a worker that has this much of its due."""
_FRONT = 3
"""Workers this near the front of the line may soon get units, so they ask often."""


@dataclass(slots=True)
class _Holder:
    units: int = 0
    held: int = 0
    """The most that it may be using: a cut counts only once the worker has confirmed it."""
    want: int = 0
    least: int = 0
    short: int = 0
    using_since: float | None = None


class Shares:
    """Each worker that wants any is due one call's worth, and the rest goes in proportion to what they want."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._holders: dict[str, _Holder] = {}
        self._units = self._held = self._want = self._least = self._short = self._unmet = 0
        self._line: OrderedDict[str, int] = OrderedDict()
        """Workers that want units and have none, each with its number in the line."""
        self._numbers = 0
        self._moved_at = -math.inf

    @property
    def free(self) -> int:
        return self.capacity - self._held

    def divide(self, name: str, ask: Ask, may_grow: bool, now: float) -> int:
        """The worker's new units."""
        holder = self._holders.setdefault(name, _Holder())
        before = holder.units, holder.held, holder.short > 0
        self._count(holder, -1)
        if ask.used and holder.using_since is None:
            holder.using_since = now
        call_units = min(ask.call_units, self.capacity)
        holder.want, holder.least = ask.want, call_units if ask.want else 0
        due = self._due(holder)
        units = self._after_giving_up(holder, ask, due, call_units, now)
        if units == ask.units and may_grow:
            units += self._to_take(name, ask, due, call_units)

        holder.units, holder.held = units, max(units, ask.units, ask.busy)
        holder.short = due - units if units < due * _TOLERANCE else 0
        self._count(holder, 1)
        if before != (holder.units, holder.held, holder.short > 0):
            self._moved_at = now
        if not units:
            holder.using_since = None
        if units or not ask.want:
            self._line.pop(name, None)
        elif name not in self._line:
            self._line[name] = self._numbers
            self._numbers += 1
        return units

    def again_s(self, name: str, now: float) -> float:
        """How soon it could help this worker to ask for more. The longer nothing has moved, the later."""
        holder = self._holders[name]
        if holder.units >= holder.want:
            return 0
        hopeful = self._place(name) < _FRONT if name in self._line else holder.short or self.free > 0
        return 0.2 * (now - self._moved_at) if hopeful else math.inf

    def _due(self, holder: _Holder) -> int:
        want = self._want + holder.want
        if want <= self.capacity:
            return holder.want
        rest = max(0, self.capacity - self._least - holder.least)
        return holder.least + rest * max(0, holder.want - holder.least) // max(1, want - self._least - holder.least)

    def _after_giving_up(self, holder: _Holder, ask: Ask, due: int, call_units: int, now: float) -> int:
        units = ask.units
        spare = self.capacity - self._units - units  # what is free or soon will be
        unwanted = min(units - max(ask.want, due), self._unmet - spare)
        undue = min(units - due, self._short - spare)
        units -= max(0, unwanted, undue)
        spare += ask.units - units
        if self._least + holder.least > self.capacity and spare < call_units:
            turn_over = self._line and holder.using_since is not None and now - holder.using_since >= _TURN_S
            if turn_over or (spare < 0 and units <= call_units):
                return 0
        return units if units >= call_units or units == ask.units else 0

    def _to_take(self, name: str, ask: Ask, due: int, call_units: int) -> int:
        free = self.free - ask.units
        if not ask.units and self._line and free < (self._place(name) + 1) * call_units:
            return 0
        unclaimed = free - self._short
        # While the limit is far off, a margin lets a worker speed up without asking first.
        margin = (self.capacity - self._want - ask.want) // ((4 if ask.want else 16) * len(self._holders))
        more = min(ask.want + margin - ask.units, unclaimed - self._unmet)
        if ask.want > ask.units:
            more = max(more, due - ask.units, min(unclaimed, max(ask.want - ask.units, ask.units)))
        more = max(0, min(free, more))
        return more if ask.units or more >= call_units else 0

    def _place(self, name: str) -> int:
        """At least the number of workers ahead of this one in the line."""
        return self._line[name] - next(iter(self._line.values())) if name in self._line else len(self._line)

    def silence(self, name: str) -> None:
        """Stop counting a worker's demand, but leave it what it holds."""
        self._line.pop(name, None)
        if holder := self._holders.get(name):
            self._count(holder, -1)
            holder.want = holder.least = holder.short = 0
            self._count(holder, 1)

    def remove(self, name: str, now: float) -> int:
        """Give the units that the worker held."""
        self._line.pop(name, None)
        holder = self._holders.pop(name, _Holder())
        self._count(holder, -1)
        if holder.held:
            self._moved_at = now
        return holder.held

    def _count(self, holder: _Holder, sign: int) -> None:
        self._units += sign * holder.units
        self._held += sign * holder.held
        self._want += sign * holder.want
        self._least += sign * holder.least
        self._short += sign * holder.short
        self._unmet += sign * max(0, holder.want - holder.units)

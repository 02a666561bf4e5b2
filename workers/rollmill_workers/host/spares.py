"""Leases that a worker holds in reserve, so that a slot is filled again without a round trip to the coordinator."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence

from rollmill_workers.messages import Lease


class Spares:
    """A slot stays with its group of models, or a slow endpoint would collect the slots of a quick one."""

    def __init__(self, model_groups: Sequence[int]) -> None:
        self._groups = model_groups
        self._leases: defaultdict[int, deque[Lease]] = defaultdict(deque)
        self._vacant: Counter[int] = Counter()
        self.started: list[str] = []
        """The ids of those that were used since the last report."""

    def add(self, leases: list[Lease]) -> list[Lease]:
        """Return those that start at once, in slots that came free while the orders were on their way."""
        for lease in leases:
            self._leases[self._groups[lease.cell]].append(lease)
        vacant, self._vacant = self._vacant, Counter()
        return list(filter(None, map(self._fill, vacant.elements())))

    def after(self, scored: Lease) -> Lease | None:
        """The trial that takes this one's slot."""
        return self._fill(self._groups[scored.cell])

    def report(self) -> list[str]:
        """Give up the unused leases and the free slots, and return `started`."""
        started, self.started = self.started, []
        self._leases.clear()
        self._vacant.clear()
        return started

    def _fill(self, group: int) -> Lease | None:
        if not (leases := self._leases.get(group)):
            self._vacant[group] += 1
            return None
        self.started.append(leases[0].trial_id)
        return leases.popleft()

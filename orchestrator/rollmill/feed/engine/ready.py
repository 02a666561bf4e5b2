"""Finished groups on their way to the trainer. No I/O."""

import heapq
from collections.abc import Callable, Iterator

from rollmill.feed.engine.records import Finished


class ReadyGroups:
    """The oldest policy's groups go first, as they are the next to turn stale."""

    def __init__(self) -> None:
        self._ready: list[tuple[int, int, Finished]] = []
        self._arrivals = 0
        self.lent: dict[int, Finished] = {}
        """Handed out, and not yet acknowledged."""

    def __len__(self) -> int:
        return len(self._ready)

    def __iter__(self) -> Iterator[Finished]:
        yield from self.lent.values()
        yield from (group for _, _, group in self._ready)

    def add(self, group: Finished) -> None:
        self._arrivals += 1
        heapq.heappush(self._ready, (group.oldest_version, self._arrivals, group))

    def lend(self) -> Finished:
        group = heapq.heappop(self._ready)[2]
        self.lent[group.id] = group
        return group

    def remove_ready(self, chosen: Callable[[Finished], bool]) -> list[Finished]:
        removed = [entry[2] for entry in self._ready if chosen(entry[2])]
        if removed:
            self._ready = [entry for entry in self._ready if not chosen(entry[2])]
            heapq.heapify(self._ready)
        return removed

"""Hands out the turns of paced tools, to all of a run's workers."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable

from rollmill_envs.pacing import Pace
from rollmill_workers.quota.messages import ToolTurns

_Tool = tuple[str, float]


class ToolPacer:
    def __init__(self, wake: Callable[[str], None]) -> None:
        """`wake` makes a worker report, so that its turns can go back with the answer."""
        self._wake = wake
        self._paces: dict[_Tool, Pace] = {}
        self._asked: dict[str, Counter[_Tool]] = defaultdict(Counter)
        self._due: dict[str, Counter[_Tool]] = {}
        self._waits: dict[tuple[str, _Tool], asyncio.Task[None]] = {}

    def exchange(self, worker: str, asked: ToolTurns) -> ToolTurns:
        for name, rpm, count in asked:
            self._asked[worker][tool := (name, rpm)] += count
            if (worker, tool) not in self._waits:
                self._waits[worker, tool] = asyncio.create_task(self._wait_for_turns(worker, tool))
        return [(*tool, count) for tool, count in self._due.pop(worker, {}).items()]

    async def _wait_for_turns(self, worker: str, tool: _Tool) -> None:
        asked, pace = self._asked[worker], self._paces.setdefault(tool, Pace(tool[1]))
        while asked[tool]:
            await pace.wait()
            asked[tool] -= 1
            if worker not in self._due:
                self._due[worker] = Counter()
                self._wake(worker)
            self._due[worker][tool] += 1
        del self._waits[worker, tool]

    def forget(self, worker: str) -> None:
        self._due.pop(worker, None)
        for tool in self._asked.pop(worker, ()):
            if wait := self._waits.pop((worker, tool), None):
                wait.cancel()

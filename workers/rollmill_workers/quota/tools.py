"""A worker's calls to paced tools. Each waits for a turn from the coordinator, which keeps the run's rate."""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Callable

from rollmill_workers.quota.messages import ToolTurns


class ToolQueue:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._waiting: dict[tuple[str, float], deque[asyncio.Future[None]]] = defaultdict(deque)
        self._unasked: Counter[tuple[str, float]] = Counter()

    async def turn(self, tool: str, rpm: float) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        waiting = self._waiting[tool, rpm]
        waiting.append(turn)
        self._unasked[tool, rpm] += 1
        if len(waiting) == self._unasked[tool, rpm]:  # otherwise a turn is on its way, and the ask goes back with that
            self._wake()
        await turn

    def ask(self) -> ToolTurns:
        asked = [(tool, rpm, count) for (tool, rpm), count in self._unasked.items()]
        self._unasked.clear()
        return asked

    def apply(self, turns: ToolTurns) -> None:
        for tool, rpm, count in turns:
            waiting = self._waiting[tool, rpm]
            for _ in range(count):
                if not (turn := waiting.popleft()).done():
                    turn.set_result(None)
            if waiting and len(waiting) == self._unasked[tool, rpm]:
                self._wake()

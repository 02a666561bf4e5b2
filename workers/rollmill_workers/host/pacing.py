"""When very many tools return at once, their agents go on in batches, one to each turn of the event loop.

The first then get their replies, and free their memory, before the last have built their requests.
"""

import asyncio
from collections import deque
from collections.abc import Callable

_BATCH = 1024
"""Of turns in all, since a request and a row are as large as their conversation. Each trial counts as at least 4."""
_BACKED_UP_S = 0.005


class Pacing:
    def __init__(self, backed_up: Callable[[], bool]) -> None:
        """`backed_up` says whether rows are being made faster than they are handed in."""
        self._loop, self._backed_up = asyncio.get_running_loop(), backed_up
        self._returned = 0
        self._held: deque[tuple[int, asyncio.Future[None]]] = deque()

    def go_on(self, turns: int) -> asyncio.Future[None] | None:
        if not self._returned:
            self._loop.call_soon(self._next_batch)
        weight, is_room = max(4, turns), self._returned < _BATCH
        self._returned += weight
        if is_room and not self._held:
            return None
        self._held.append((weight, turn := self._loop.create_future()))
        return turn

    def _next_batch(self) -> None:
        if not self._held:
            self._returned = 0
        elif self._backed_up():
            self._loop.call_later(_BACKED_UP_S, self._next_batch)
        else:
            self._returned = 0
            while self._held and self._returned < _BATCH:
                weight, turn = self._held.popleft()
                self._returned += weight
                if not turn.cancelled():
                    turn.set_result(None)
            self._loop.call_soon(self._next_batch)

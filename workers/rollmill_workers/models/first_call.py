"""A model's first call goes out alone, so that a setting that the server refuses costs one request, not a crowd."""

import asyncio
from collections import deque

ALONE_S = 2.0
"""A refusal comes quickly. Whatever becomes of the first call, the others wait no longer than this."""


class FirstCall:
    def __init__(self) -> None:
        self.is_over = False
        self.caller: object = None
        """Whose call is out alone."""
        self._waiting: deque[tuple[object, asyncio.Future[None]]] = deque()
        self._timer: asyncio.TimerHandle | None = None

    async def wait(self, caller: object) -> None:
        """Return once `caller` is the one to go alone, which must then `pass_on`, or once all may go."""
        loop = asyncio.get_running_loop()
        self._timer = self._timer or loop.call_later(ALONE_S, self.end)
        if self.caller is None:
            self.caller = caller
            return
        turn = loop.create_future()
        self._waiting.append((caller, turn))
        try:
            await turn
        except asyncio.CancelledError:
            if self.caller is caller:
                self.pass_on()
            raise

    def pass_on(self) -> None:
        """Let the next call go alone, if any still waits."""
        self.caller = None
        while self._waiting and self.caller is None:
            caller, turn = self._waiting.popleft()
            if not turn.done():
                self.caller = caller
                turn.set_result(None)

    def end(self) -> None:
        self.is_over = True
        if self._timer:
            self._timer.cancel()
        while self._waiting:
            self.pass_on()
        self.caller = None

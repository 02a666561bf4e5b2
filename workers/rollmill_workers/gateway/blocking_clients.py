"""Refuses a synchronous client on the gateway's own event loop, where it would wait for itself.

It would hold up every trial until it timed out, and an agent that caught that would be scored without its model.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_ADVICE = (
    "The agent called trial.gateway with a synchronous client, which blocks the event loop that would answer it. "
    "Use an async client, or run that code with asyncio.to_thread."
)
_watched: dict[tuple[int, object], Callable[[str], None]] = {}
"""By the loop's thread and the gateway's port."""


@contextmanager
def refusing_blocking_clients(port: int, on_refusal: Callable[[str], None]) -> Iterator[None]:
    """On this thread. `on_refusal` is told why, in the client's context."""
    _add_hook()
    _watched[key := (threading.get_ident(), port)] = on_refusal
    try:
        yield
    finally:
        del _watched[key]


@cache
def _add_hook() -> None:
    sys.addaudithook(_audit)  # it cannot be removed again
    os.register_at_fork(after_in_child=_watched.clear)  # a child's thread has the same id, and blocks no loop


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "socket.connect":
        return
    client, address = arguments
    is_local = isinstance(address, tuple) and address[0] in ("127.0.0.1", "localhost")
    if is_local and client.getblocking() and (on_refusal := _watched.get((threading.get_ident(), address[1]))):
        on_refusal(_ADVICE)
        raise ConnectionRefusedError(_ADVICE)

"""Noticing a forgotten `await`. A coroutine is true, so `assert judge.ask(...)` would always hold."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_dropped: ContextVar[list[str] | None] = ContextVar("dropped", default=None)
_warn = warnings._warn_unawaited_coroutine  # type: ignore[attr-defined]


def _note(coroutine: Any) -> None:
    if (dropped := _dropped.get()) is None:
        _warn(coroutine)
    else:
        dropped.append(coroutine.__qualname__)


# Python calls this as it frees a coroutine that never ran. The warning itself would not do: any filter can hide it.
warnings._warn_unawaited_coroutine = _note  # type: ignore[attr-defined]


@contextmanager
def awaiting_all(grader: str) -> Iterator[None]:
    """Raise if the code within, on whichever thread, drops a coroutine that it never awaited."""
    dropped: list[str] = []
    token = _dropped.set(dropped)
    try:
        yield
    finally:
        _dropped.reset(token)
    if dropped:
        raise TypeError(
            f"The grader {grader} called {dropped[0]} and never awaited it. "
            "Make the grader `async def`, and put `await` before the call."
        )

"""Noticing a forgotten `await`. A coroutine is true, so `assert judge.ask(...)` would always hold."""

import warnings
from contextvars import ContextVar
from typing import Any

from rollmill_envs.errors import InfrastructureError

_dropped: ContextVar[list[str] | None] = ContextVar("dropped", default=None)
_warn = warnings._warn_unawaited_coroutine  # type: ignore[attr-defined]


def _note(coroutine: Any) -> None:
    if (dropped := _dropped.get()) is None:
        _warn(coroutine)
    else:
        dropped.append(coroutine.__qualname__)


# Python calls this as it frees a coroutine that never ran. The warning itself would not do: any filter can hide it.
warnings._warn_unawaited_coroutine = _note  # type: ignore[attr-defined]


class AllAwaited:
    """Raises if the code within, on whichever thread, drops a coroutine that it never awaited."""

    __slots__ = ("_coroutines", "_kind", "_name", "_token")

    def __init__(self, kind: str, name: str) -> None:
        self._kind, self._name = kind, name
        self._coroutines: list[str] = []

    def __enter__(self) -> None:
        self._token = _dropped.set(self._coroutines)

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        _dropped.reset(self._token)
        if self._coroutines and raised in (None, StopIteration):
            raise InfrastructureError(
                f"The {self._kind} {self._name} called {self._coroutines[0]} and never awaited it. "
                "Put `await` before the call, in an `async def`."
            )

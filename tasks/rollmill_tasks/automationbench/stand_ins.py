"""What upstream's code sees in place of chance, the clock, the environment and the OpenAI client."""

import datetime
import os
import random
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NoReturn

from rollmill_tasks.upstream.private_import import module_like

START = datetime.datetime(2026, 8, 3, 9, tzinfo=datetime.UTC)
"""Later than every task's own date, as the wall clock is for upstream."""

_TICK_S = 0.001


class Chance:
    """One trial's random numbers and clock."""

    __slots__ = ("_ticks", "random")

    def __init__(self, seed: int | str) -> None:
        self.random = random.Random(seed)
        self._ticks = 0

    def time(self) -> float:
        """Each reading is later than the last, since Slack's message ids are made from it."""
        self._ticks += 1
        return START.timestamp() + self._ticks * _TICK_S

    def wait_a_second(self) -> None:
        self._ticks += round(1 / _TICK_S)

    @contextmanager
    def in_effect(self) -> Iterator[None]:
        token = _chance.set(self)
        try:
            yield
        finally:
            _chance.reset(token)


_chance: ContextVar[Chance] = ContextVar("chance")


class _PassesForBase(type):
    """A class that passes for its base: calling it, `isinstance` and pydantic all deal in the base."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[0](*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.__bases__[0])

    def __get_pydantic_core_schema__(cls, source: object, handler: Callable[[type], Any]) -> Any:
        return handler(cls.__bases__[0])


class _Datetime(datetime.datetime, metaclass=_PassesForBase):
    @classmethod
    def now(cls, tz: datetime.tzinfo | None = None) -> Any:
        moment = datetime.datetime.fromtimestamp(_chance.get().time(), tz or datetime.UTC)
        return moment if tz else moment.replace(tzinfo=None)


class _SortingSets(_PassesForBase):
    def __call__(cls, items: Any = ()) -> Any:
        return sorted(items, key=str) if isinstance(items, set) else list(items)


class SetSortingList(list[Any], metaclass=_SortingSets):
    """Acts as `list`, but sorts a set, whose own order differs from one process to the next."""


def _refuse_client(*args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError("This tool needs an OpenAI model, and none is connected.")


def _seeded(method: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: getattr(_chance.get().random, method)(*args, **kwargs)


class _Dataset(list[dict[str, Any]]):
    """All that the task loaders use of Hugging Face's `datasets`."""

    @classmethod
    def from_list(cls, rows: list[dict[str, Any]]) -> "_Dataset":
        return cls(rows)


STAND_INS: dict[str, object] = {
    "datetime": module_like(datetime, datetime=_Datetime),
    "time": module_like(time, time=lambda: _chance.get().time()),
    "random": module_like(random, **{name: _seeded(name) for name in random.__all__ if hasattr(random.Random, name)}),
    "uuid": module_like(uuid, uuid4=lambda: uuid.UUID(int=_chance.get().random.getrandbits(128), version=4)),
    # With a key in the environment, the simulated ChatGPT and Salesforce apps would make real, billed calls.
    "os": module_like(os, environ={}, getenv=lambda name, default=None: default),
    "openai": SimpleNamespace(OpenAI=_refuse_client),
    "atexit": SimpleNamespace(register=lambda function: function),  # It would print a summary among our results.
    "datasets": SimpleNamespace(Dataset=_Dataset, concatenate_datasets=None),
    "automationbench.runner": SimpleNamespace(AutomationBenchEnv=None),
}

"""Calling the trainer's `score` function, away from the loop that runs the trials."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from rollmill.feed.engine.records import Finished
from rollmill.feed.errors import FeedError, failure_of
from rollmill.feed.groups import Group, make_group
from rollmill.feed.trainer_calls import Loop, Raised, call_function
from rollmill_envs.errors import InputError

Score = Callable[[Group], Iterable[float] | Awaitable[Iterable[float]]]


class Scorer:
    """A plain function runs on a thread, a call at a time. An async one runs on `home`, the trainer's loop."""

    def __init__(self, score: Score, home: Loop) -> None:
        self._score, self._home = score, home
        self._thread = ThreadPoolExecutor(1, "rollmill-score")
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, group: Finished, done: Callable[[FeedError | None], None]) -> None:
        """Give the rows their training rewards, and then call `done`."""
        task = asyncio.create_task(self._run(group, done))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _run(self, group: Finished, done: Callable[[FeedError | None], None]) -> None:
        rewards = await call_function(partial(self._call, group), self._thread, self._home)
        if isinstance(rewards, Raised):
            done(failure_of(f"score, on task {group.rows[0].task_id},", rewards.error))
        else:
            for row, reward in zip(group.rows, rewards, strict=True):
                row.training_reward = reward
            done(None)

    def _call(self, group: Finished) -> list[float] | Awaitable[Any]:
        result, count = self._score(make_group(group.id, group.oldest_version, group.rows)), len(group.rows)
        return _awaited(result, count) if inspect.isawaitable(result) else _checked(result, count)


async def _awaited(result: Awaitable[Any], count: int) -> list[float]:
    return _checked(await result, count)


def _checked(result: Any, count: int) -> list[float]:
    values = list(result) if isinstance(result, Iterable) and not isinstance(result, Mapping | Set | bytes) else []
    rewards = [float(value) for value in values if hasattr(value, "__float__")]
    if not (len(rewards) == len(values) == count and all(map(math.isfinite, rewards))):
        raise InputError(
            f"it should give {count} finite numbers, one for each trial, and gave {values or result!r:.200}."
        )
    return rewards

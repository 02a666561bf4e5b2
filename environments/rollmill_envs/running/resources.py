"""A suite's `resources`, as an attachment."""

import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from rollmill_envs.blocking.scope import Scope
from rollmill_envs.errors import InputError
from rollmill_envs.protocol import TrialContext
from rollmill_envs.task import Task, private_task

_HOW = "Give an `async def` that takes the task and yields once, with @contextlib.asynccontextmanager above it."


class Resources:
    def __init__(self, function: Callable[[Task], Any], scope: Scope) -> None:
        plain = (inspect.isasyncgenfunction, inspect.iscoroutinefunction, inspect.isgeneratorfunction)
        is_manager = isinstance(function, AbstractAsyncContextManager)
        if not callable(function) or is_manager or any(test(function) for test in plain):
            raise InputError(f"resources must make an async context manager for each trial. {_HOW}")
        self._function, self._scope = function, scope

    def __call__(self, task: Task, trial: TrialContext) -> AbstractAsyncContextManager[Any]:
        self._scope.apply()
        manager = self._function(private_task(task))
        if not isinstance(manager, AbstractAsyncContextManager):
            raise InputError(f"resources gave a {type(manager).__name__}, not an async context manager. {_HOW}")
        return manager

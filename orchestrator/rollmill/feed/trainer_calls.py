"""Calling the functions that a trainer hands in. Whatever they raise is an error, and never a score."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, Executor
from typing import Any, NamedTuple

from rollmill_workers.models.apis.reply import aborted
from rollmill_workers.models.turn import Remedy
from rollmill_workers.trial.crashes import GenerateFailed, ParseFailed

Loop = asyncio.AbstractEventLoop | None
_PARSE_TRIES = 3


class Raised(NamedTuple):
    """As a value, since a future cannot carry a StopIteration, and a SystemExit would end the event loop."""

    error: BaseException


async def call_function(function: Callable[[], Any], thread: Executor, home: Loop) -> Any:
    """Its result, or `Raised`. A plain function runs on `thread`, and an async one on `home`, the trainer's loop."""
    if inspect.iscoroutinefunction(function):
        return await _finish(_call(function), home)
    return await _finish(await asyncio.wrap_future(thread.submit(_call, function)), home)


async def call_generate(generate: Callable[[], Any], thread: Executor, home: Loop) -> Any:
    if not isinstance(result := await call_function(generate, thread, home), Raised):
        return result
    if isinstance(result.error, asyncio.CancelledError | CancelledError):  # how some engines abort a request
        raise aborted("the policy's generate was cancelled")
    raise GenerateFailed(f"the policy's generate raised {result.error!r}", Remedy.FAIL_ATTEMPT) from result.error


async def call_parse(parse: Callable[[], Any]) -> Any:
    """Further tries read the same sample. A new one would spare the policy what it wrote."""
    for _ in range(_PARSE_TRIES):
        if not isinstance(result := await _finish(_call(parse), None), Raised):
            return result
    raise ParseFailed(f"the policy's parse raised {result.error!r}") from result.error


def _call(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except BaseException as error:
        return Raised(error)


async def _finish(result: Any, loop: Loop) -> Any:
    """In a task of its own, so that to cancel that is not to cancel the caller."""
    if not isinstance(result, Awaitable):
        return result
    caller = asyncio.current_task()
    assert caller
    cancellations = caller.cancelling()
    try:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_awaited(result), loop or caller.get_loop()))
    except (asyncio.CancelledError, KeyboardInterrupt) as error:
        if caller.cancelling() > cancellations:
            raise
        return Raised(error)


async def _awaited(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except asyncio.CancelledError:
        raise
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
            raise  # the trainer's Ctrl-C
        return Raised(error)

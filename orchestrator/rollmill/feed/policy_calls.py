"""Calling a policy's `generate` and `parse`. Whatever they raise is an error of the trial, and never its score."""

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


class _Raised(NamedTuple):
    """As a value, since a future cannot carry a StopIteration, and a SystemExit would end the event loop."""

    error: BaseException


async def call_generate(generate: Callable[[], Any], thread: Executor, home: Loop) -> Any:
    """A plain function runs on `thread`, and an async one on `home`, to which the trainer's clients belong."""
    if inspect.iscoroutinefunction(generate):
        result = _call(generate)
    else:
        result = await asyncio.wrap_future(thread.submit(_call, generate))
    if not isinstance(result := await _finish(result, home), _Raised):
        return result
    if isinstance(result.error, asyncio.CancelledError | CancelledError):  # how some engines abort a request
        raise aborted("the policy's generate was cancelled")
    raise GenerateFailed(f"the policy's generate raised {result.error!r}", Remedy.FAIL_ATTEMPT) from result.error


async def call_parse(parse: Callable[[], Any]) -> Any:
    """Further tries read the same sample. A new one would spare the policy what it wrote."""
    for _ in range(_PARSE_TRIES):
        if not isinstance(result := await _finish(_call(parse), None), _Raised):
            return result
    raise ParseFailed(f"the policy's parse raised {result.error!r}") from result.error


def _call(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except BaseException as error:
        return _Raised(error)


async def _finish(result: Any, loop: Loop) -> Any:
    """In a task of its own, so that to cancel that is not to cancel the trial."""
    if not isinstance(result, Awaitable):
        return result
    trial = asyncio.current_task()
    assert trial
    cancellations = trial.cancelling()
    try:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_awaited(result), loop or trial.get_loop()))
    except asyncio.CancelledError as error:
        if trial.cancelling() > cancellations:
            raise
        return _Raised(error)


async def _awaited(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except asyncio.CancelledError:
        raise
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
            raise  # the trainer's Ctrl-C
        return _Raised(error)

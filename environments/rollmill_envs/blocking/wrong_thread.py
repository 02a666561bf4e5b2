"""Exceptions that come from the thread on which code ran, and so say nothing about the model."""

import threading

_SIGNALS = (
    "Signal handlers need the main thread, and a suite's code runs on another. "
    "Use run.block_timeout for a time limit, or do this in a subprocess."
)
_LOOP = (
    "Synchronous code of a suite runs on a thread without an event loop. "
    "Use asyncio.run(...), or do this in an async function."
)
_BOUND = (
    "The object belongs to another thread. What a suite makes at import serves synchronous functions that are not "
    "parallel, unless one of them is stuck past run.block_timeout. Make the object inside the call, or open an "
    "SQLite connection with check_same_thread=False."
)
# Python has no exception types for these.
_BY_MESSAGE = {
    "signal only works in main thread": _SIGNALS,
    "set_wakeup_fd only works in main thread": _SIGNALS,
    "There is no current event loop in thread": _LOOP,
    "no running event loop": _LOOP,
    "SQLite objects created in a thread": _BOUND,
}


def thread_advice(error: BaseException) -> str | None:
    """The cause and the fix, if `error`, or one that it was raised for, came from running on the wrong thread."""
    pending, seen = [(error, False)], set()
    while pending:
        error, handled = pending.pop()
        if id(error) in seen:
            continue
        seen.add(id(error))
        if advice := _advice(error, handled):
            return advice
        if isinstance(error, BaseExceptionGroup):
            pending += [(inner, handled) for inner in error.exceptions]
        if earlier := error.__cause__ or error.__context__:
            pending.append((earlier, handled or error.__cause__ is None))
    return None


def _advice(error: BaseException, handled: bool) -> str | None:
    """Code often looks for a loop or a thread-local and goes on in the `except`, so those count only if unhandled."""
    if isinstance(error, AttributeError):
        return _BOUND if isinstance(error.obj, threading.local) and not handled else None
    if isinstance(error, ValueError | RuntimeError) or type(error).__module__ == "sqlite3":
        message = str(error)
        for start, advice in _BY_MESSAGE.items():
            if message.startswith(start) and not (handled and advice is _LOOP):
                return advice
    return None

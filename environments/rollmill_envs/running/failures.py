"""Whether an exception in a tool is the model's doing, and what the model is told."""

import errno
import os
import re
import traceback
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from pydantic_core import ValidationError

from rollmill_envs.disk.snapshot import DiskSnapshot
from rollmill_envs.errors import BadPicture, InfrastructureError, ToolError
from rollmill_envs.signatures import innermost
from rollmill_envs.state.snapshot import Snapshot

# By name, so that no client library is imported: requests, urllib3, httpx, aiohttp, the model SDKs, redis, the stdlib.
OUTAGE_TYPES = frozenset({
    "APIConnectionError", "BrokenExecutor", "ChunkedEncodingError", "ClientConnectionError", "ClientPayloadError",
    "ConnectionError", "IncompleteRead", "MaxRetryError", "MemoryError", "NetworkError", "ProtocolError", "RetryError",
    "SSLError", "Timeout", "TimeoutError", "TimeoutException", "TimeoutExpired", "TransportError", "URLError",
    "gaierror",
})  # fmt: skip
_STATUS_ERRORS = frozenset({"APIStatusError", "ClientResponseError", "HTTPError", "HTTPStatusError"})
_OUTAGE_ERRNOS = frozenset({
    errno.EAGAIN, errno.EDQUOT, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.EIO, errno.EMFILE, errno.ENETDOWN,
    errno.ENETUNREACH, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.ENOSPC, errno.ESTALE,
})  # fmt: skip
# SQLite raises one type for these and for a mistake in a query, and Python has none for a lack of threads.
_OUTAGE_MESSAGES = (
    "database is locked", "database table is locked", "database schema is locked", "database or disk is full",
    "database disk image is malformed", "disk I/O error", "unable to open database file", "file is not a database",
    "can't start new thread",
)  # fmt: skip


def is_outage(error: BaseException) -> bool:
    """Whether the machine or a service failed, here or in an exception that this one was raised for."""
    return any(map(_is_outage, _chain(error)))


def is_broken(error: BaseException, tool: Callable[..., Any], arguments: dict[str, Any]) -> bool:
    """Whether the tool's code needs a name or a package that is not there.

    A tool may run code that the model wrote. What is missing is then in the arguments, and missed outside the tool.
    """
    own_file = getattr(getattr(innermost(tool), "__code__", None), "co_filename", None)
    for link in _chain(error):
        # An UnboundLocalError depends on the path taken, and so on the arguments.
        missing = isinstance(link, NameError | ImportError) and not isinstance(link, UnboundLocalError)
        if missing or (isinstance(link, AttributeError) and isinstance(link.obj, ModuleType)):
            code = [frame.f_code for frame, _ in traceback.walk_tb(link.__traceback__)][-1:]
            name = getattr(link, "name", None)
            spelled_there = any(last.co_filename == own_file and name in last.co_names for last in code)
            if not name or spelled_there or not _holds_word(arguments, name):
                return True
    return False


def has_bad_picture_of_its_own(error: BaseException, arguments: dict[str, Any], db: Snapshot) -> bool:
    """Whether the tool failed on a picture that the model had no say in, such as a missing file of the suite's."""
    for link in _chain(error):
        if isinstance(link, BadPicture):
            if link.path is None:
                chosen = bool(arguments) or isinstance(db, DiskSnapshot)
            else:
                in_its_copy = isinstance(db, DiskSnapshot) and db.without_own_paths(link.path) != link.path
                chosen = in_its_copy or any(
                    os.path.normpath(str(value)) in os.path.normpath(link.path) for value in leaves(arguments)
                )
            if not chosen:
                return True
    return False


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def _holds_word(value: Any, word: str) -> bool:
    pattern = re.compile(rf"\b{re.escape(word)}\b", re.IGNORECASE)
    return any(isinstance(leaf, str) and pattern.search(leaf) for leaf in leaves(value))


def _chain(error: BaseException) -> Iterator[BaseException]:
    """It and those behind it. A ToolError or an HTTP status is an answer, whatever came before."""
    pending, seen = [error], set()
    while pending:
        error = pending.pop()
        if id(error) in seen or isinstance(error, ToolError):
            continue
        seen.add(id(error))
        yield error
        if isinstance(error, BaseExceptionGroup):
            pending += error.exceptions
        if (earlier := error.__cause__ or error.__context__) and not _status(error):
            pending.append(earlier)


def _is_outage(error: BaseException) -> bool:
    if status := _status(error):
        return status in (408, 429) or status >= 500
    names = {kind.__name__ for kind in type(error).__mro__}
    return (
        (isinstance(error, InfrastructureError) and not isinstance(error, BadPicture))
        or bool(names & OUTAGE_TYPES)
        or (isinstance(error, OSError) and error.errno in _OUTAGE_ERRNOS)
        or (bool(names & {"DatabaseError", "RuntimeError"}) and str(error).startswith(_OUTAGE_MESSAGES))
        or ("OperationalError" in names and type(error).__module__.startswith("psycopg"))
    )


def error_text(error: Exception) -> str:
    if isinstance(error, ToolError):
        return str(error)
    if isinstance(error, ValidationError):
        return f"Error: invalid arguments. {validation_problems(error)}"
    if isinstance(error, StopIteration):  # From a bare next().
        return "Error: nothing matches"
    if isinstance(error, KeyError) and len(error.args) == 1 and " " not in str(error.args[0]):
        return f"Error: {error} was not found."
    return f"Error: {str(error) or type(error).__name__}"


def validation_problems(error: ValidationError) -> str:
    problems = error.errors(include_url=False, include_input=False)[:10]
    return " ".join(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}." for problem in problems)


def _status(error: BaseException) -> int | None:
    if _STATUS_ERRORS.isdisjoint(kind.__name__ for kind in type(error).__mro__):
        return None
    return getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)

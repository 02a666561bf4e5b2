"""Whether an exception in a tool is the model's doing, and what the model is told."""

import errno

from pydantic_core import ValidationError

from rollmill_envs.errors import InfrastructureError, ToolError

# By name, so that no client library is imported: requests, urllib3, httpx, aiohttp, the model SDKs, redis, the stdlib.
_OUTAGES = frozenset({
    "APIConnectionError", "ChunkedEncodingError", "ClientConnectionError", "ClientPayloadError", "ConnectionError",
    "IncompleteRead", "MaxRetryError", "MemoryError", "NetworkError", "ProtocolError", "RetryError", "SSLError",
    "Timeout", "TimeoutError", "TimeoutException", "TransportError", "URLError", "gaierror",
})  # fmt: skip
_STATUS_ERRORS = frozenset({"APIStatusError", "ClientResponseError", "HTTPError", "HTTPStatusError"})
_OUTAGE_ERRNOS = frozenset({errno.EHOSTUNREACH, errno.EMFILE, errno.ENETDOWN, errno.ENETUNREACH, errno.ENOSPC})


def is_outage(error: BaseException) -> bool:
    if isinstance(error, ToolError):
        return False
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_outage, error.exceptions))
    names = {kind.__name__ for kind in type(error).__mro__}
    if names & _STATUS_ERRORS and (status := _status(error)):
        return status in (408, 429) or status >= 500
    return (
        isinstance(error, InfrastructureError)
        or bool(names & _OUTAGES)
        or (isinstance(error, OSError) and error.errno in _OUTAGE_ERRNOS)
        or (error.__cause__ not in (None, error) and is_outage(error.__cause__))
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
    return getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)

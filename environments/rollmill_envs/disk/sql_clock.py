"""A clock that stands still. SQLite has no setting for its own, so the functions that read it are replaced."""

import sqlite3
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache, partial
from typing import Any

from rollmill_envs.errors import InputError

_TIMES_AT: dict[str, tuple[int, ...]] = {
    "date": (0,),
    "time": (0,),
    "datetime": (0,),
    "julianday": (0,),
    "strftime": (1,),
}
"""Which arguments of each function are times."""
_TIMES_AT |= {"unixepoch": (0,)} if sqlite3.sqlite_version_info >= (3, 38) else {}
_TIMES_AT |= {"timediff": (0, 1)} if sqlite3.sqlite_version_info >= (3, 43) else {}
_KEYWORDS = {"current_date": "date", "current_time": "time", "current_timestamp": "datetime"}
_SUBSECOND = ("subsec", "subsecond") if sqlite3.sqlite_version_info >= (3, 42) else ()

_lock = threading.Lock()


def in_utc(now: str | datetime) -> str:
    """A time without a zone is in UTC already."""
    try:
        moment = now if isinstance(now, datetime) else datetime.fromisoformat(now)
    except (TypeError, ValueError):
        raise InputError(f'now must be a date and a time, such as "2025-03-01 09:00", not {now!r}.') from None
    return (moment.astimezone(UTC) if moment.tzinfo else moment).replace(tzinfo=None).isoformat(" ", "milliseconds")


def stop_clock(connection: sqlite3.Connection, now: str, on_call: Callable[[], object]) -> None:
    def evaluate(name: str, *arguments: Any) -> Any:
        on_call()
        values = list(arguments)
        if len(values) == _TIMES_AT[name][0]:  # A time that is left out is now.
            values.append("now")
        for at in reversed(_TIMES_AT[name]):
            if at < len(values) and (word := str(values[at]).lower()) in ("now", *_SUBSECOND):
                values[at : at + 1] = [now] if word == "now" else [now, word]
        with _lock:
            return _untouched().execute(f"SELECT {name}({','.join('?' * len(values))})", values).fetchone()[0]

    for name in _TIMES_AT:
        connection.create_function(name, -1, partial(evaluate, name), deterministic=True)
    for keyword, name in _KEYWORDS.items():
        connection.create_function(keyword, 0, partial(evaluate, name), deterministic=True)


@cache
def _untouched() -> sqlite3.Connection:
    return sqlite3.connect(":memory:", check_same_thread=False)

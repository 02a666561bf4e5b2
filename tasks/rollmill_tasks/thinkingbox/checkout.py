"""The version of the user's checkout, and the clock that its code sees."""

import subprocess
from contextvars import ContextVar
from datetime import datetime, tzinfo
from pathlib import Path
from types import ModuleType
from typing import Any

pinned_time: ContextVar[datetime | None] = ContextVar("pinned_time", default=None)
"""What modules given to `pin_clock` take for the present. None leaves them the real time."""


class _PinnedDatetime:
    """Acts as the class `datetime`, and makes only real datetimes."""

    def now(self, tz: tzinfo | None = None) -> datetime:
        moment = pinned_time.get()
        if moment is None:
            return datetime.now(tz)
        return moment.astimezone(tz) if tz else moment.replace(tzinfo=None)

    def __call__(self, *args: Any, **kwargs: Any) -> datetime:
        return datetime(*args, **kwargs)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, datetime)

    def __getattr__(self, name: str) -> Any:
        return getattr(datetime, name)


def pin_clock(module: ModuleType) -> None:
    """Make `datetime.now()` follow `pinned_time` in a module that did `from datetime import datetime`."""
    if vars(module).get("datetime") is datetime:
        vars(module)["datetime"] = _PinnedDatetime()


def version_of(checkout: Path) -> str:
    """The checkout's commit, and its tag if it has one."""
    try:
        command = ["git", f"--git-dir={checkout / '.git'}", "describe", "--tags", "--always", "--long"]
        described = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "an unknown commit"
    tag, exact, commit = described.rpartition("-0-g")
    return f"{tag} ({commit})" if exact else described

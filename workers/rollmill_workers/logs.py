"""Workers' logs. A line that is written on behalf of a trial carries its id, and goes to the run's log file."""

from collections import deque
from collections.abc import MutableMapping
from contextvars import ContextVar
from typing import Any

import structlog

from rollmill_envs.secret_filter import hide_in_error

_MOST_LINES = 2000
"""Between two reports. Beyond that the oldest are dropped."""


class LogBuffer:
    """Lines of JSON that wait for the next report. Any thread may add one."""

    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=_MOST_LINES)

    def add(self, level: str, event: MutableMapping[str, Any]) -> None:
        for processor in _RENDER:
            event = processor(None, level, event)  # type: ignore[assignment]
        self._lines.append(hide_in_error(str(event)))

    def take(self) -> list[str]:
        return [self._lines.popleft() for _ in range(len(self._lines))]


_RENDER: list[structlog.typing.Processor] = [
    structlog.processors.add_log_level,
    structlog.processors.TimeStamper(fmt="iso"),
    structlog.processors.format_exc_info,
    structlog.processors.JSONRenderer(skipkeys=True),
]
current_trial: ContextVar[tuple[LogBuffer, str]] = ContextVar("current_trial")


def divert_trial_lines(_logger: Any, level: str, event: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
    """A structlog processor, which lets other lines pass."""
    if trial := current_trial.get(None):
        trial[0].add(level, {"trial_id": trial[1], **event})
        raise structlog.DropEvent
    return event


def log_everything_to(buffer: LogBuffer) -> None:
    """For a process that is only a worker."""

    def divert(_logger: Any, level: str, event: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
        buffer.add(level, event)
        raise structlog.DropEvent

    structlog.configure([divert_trial_lines, divert], structlog.make_filtering_bound_logger("info"))


log = structlog.wrap_logger(
    structlog.ReturnLogger(), [divert_trial_lines], structlog.make_filtering_bound_logger("info")
)
"""For our own lines about a trial, however the program has set structlog up."""

"""What the simulated model has served."""

from collections import Counter, deque

from msgspec import Struct, field

_SECONDS_KEPT = 3600


class Counts(Struct):
    calls: int = 0
    """Well-formed requests, refused and failed ones included."""
    refused: int = 0
    """Those that were over a limit."""
    input_tokens: int = 0
    output_tokens: int = 0


class Second(Counts):
    second: int = 0
    """Since the server started."""


class Stats(Counts):
    faults: Counter[str] = field(default_factory=Counter)
    in_flight: int = 0
    peak_in_flight: int = 0
    per_second: deque[Second] = field(default_factory=lambda: deque(maxlen=_SECONDS_KEPT))
    """The latest seconds that had a call."""

    def count(self, now: float, *, refused: bool = False, input_tokens: int = 0, output_tokens: int = 0) -> None:
        if not self.per_second or self.per_second[-1].second != int(now):
            self.per_second.append(Second(second=int(now)))
        for counts in (self, self.per_second[-1]):
            counts.calls += 1
            counts.refused += refused
            counts.input_tokens += input_tokens
            counts.output_tokens += output_tokens

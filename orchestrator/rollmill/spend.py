"""What a run has spent, and how much of that a crash would not forget. No I/O, and the caller gives the time."""

import math
from dataclasses import dataclass

WRITE_EVERY_S = 1.0
"""Google Cloud Storage allows one object no more."""


@dataclass(frozen=True)
class Spend:
    """In USD, by all roles over all resumes."""

    total_usd: float = 0.0
    reported_usd: float = 0.0
    """The part of it that replies have reported."""

    @property
    def unreported_usd(self) -> float:
        return max(0.0, self.total_usd - self.reported_usd)


class Ledger:
    """The budget keeps it, and the recorder stores it. What was reserved at a crash comes back as an estimate."""

    def __init__(self, stored: Spend | None = None) -> None:
        """Without `stored`, nothing is ever stored."""
        self._stored = stored or Spend()
        self.reported_usd, self.estimated_usd = self._stored.reported_usd, self._stored.unreported_usd
        self.reserved_usd = 0.0
        self.durable_usd = stored.total_usd if stored else math.inf
        """No crash leaves a lower total, so calls may be paid for up to here."""
        self.writable_at = -math.inf

    @property
    def spent_usd(self) -> float:
        return self.reported_usd + self.estimated_usd

    def catch_up(self, replies_usd: float) -> None:
        """Replies are stored more often than the ledger, so after a crash they may add up to more than it has."""
        if (more := replies_usd - self.reported_usd) > 1e-9:
            self.reported_usd, self.estimated_usd = replies_usd, max(0.0, self.estimated_usd - more)

    def to_store(self) -> Spend | None:
        """Begin a write, if anything has changed."""
        spend = Spend(self.spent_usd + self.reserved_usd, self.reported_usd)
        self.durable_usd = min(self.durable_usd, spend.total_usd)
        return None if spend == self._stored else spend

    def stored(self, spend: Spend, now: float) -> None:
        self._stored, self.durable_usd, self.writable_at = spend, spend.total_usd, now + WRITE_EVERY_S


def amounts(spent_usd: float, estimated_usd: float, reserved_usd: float = 0.0) -> dict[str, float]:
    """The parts of a run's spending by name, for display. Those that are not reported are left out when nil."""
    others = {"estimated": estimated_usd, "reserved": reserved_usd}
    return {"reported": spent_usd - estimated_usd} | {name: usd for name, usd in others.items() if usd > 1e-9}

"""What a worker and the coordinator tell each other about quota."""

from msgspec import Struct


class QuotaReport(Struct, array_like=True):
    """A worker's use since its last report."""

    calls: int = 0
    refusals: int = 0
    tokens: int = 0
    spent_usd: float = 0.0
    fatal: str | None = None


class QuotaGrant(Struct, array_like=True):
    """What a worker may use. `QuotaGrant()` changes nothing."""

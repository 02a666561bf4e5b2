"""Rate limits as providers enforce them: by the second. No I/O, and the caller gives the time."""

import math
from dataclasses import dataclass

from rollmill_workers.settings import Limits


@dataclass(slots=True)
class _Meter:
    """Each second allows a sixtieth of the limit. What a request overdraws is owed; what goes unused is lost."""

    unit: str
    per_minute: float
    used: float = 0
    second: int = 0

    def wait(self, now: float) -> float:
        """Seconds until a request can pass."""
        allowance, second = self.per_minute / 60, math.floor(now)
        self.used = max(0, self.used - allowance * (second - self.second))
        self.second = second
        return 0 if self.used < allowance else second + self.used // allowance - now


@dataclass(frozen=True, slots=True)
class Refusal:
    unit: str
    retry_after: float


class RateLimiter:
    def __init__(self, limits: Limits) -> None:
        rates = {
            "requests": limits.rpm,
            "tokens": limits.tpm,
            "input-tokens": limits.input_tpm,
            "output-tokens": limits.output_tpm,
        }
        self._meters = [_Meter(unit, rate) for unit, rate in rates.items() if rate]
        self._max_in_flight = limits.max_in_flight or math.inf

    def admit(self, now: float, in_flight: int, input_tokens: int, output_tokens: int) -> Refusal | None:
        """Charge for a request, or say why it may not pass. A refused request costs nothing."""
        if in_flight >= self._max_in_flight:
            return Refusal("concurrent requests", 0.1)
        wait, unit = max(((meter.wait(now), meter.unit) for meter in self._meters), default=(0, ""))
        if wait:
            return Refusal(unit, wait)
        charges = {
            "requests": 1,
            "tokens": input_tokens + output_tokens,
            "input-tokens": input_tokens,
            "output-tokens": output_tokens,
        }
        for meter in self._meters:
            meter.used += charges[meter.unit]
        return None

    def headers(self) -> dict[str, str]:
        """OpenAI's rate-limit headers, as of the last request."""
        headers = {}
        for meter in self._meters:
            headers[f"x-ratelimit-limit-{meter.unit}"] = f"{meter.per_minute:.0f}"
            headers[f"x-ratelimit-remaining-{meter.unit}"] = f"{max(0, meter.per_minute - meter.used):.0f}"
            headers[f"x-ratelimit-reset-{meter.unit}"] = f"{meter.used / meter.per_minute * 60:.3f}s"
        return headers

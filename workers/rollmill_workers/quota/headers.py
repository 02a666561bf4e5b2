"""Limits that a provider states in its response headers."""

import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime

from rollmill_workers.quota.messages import Kind

_UNITS: dict[Kind, str] = {
    "rpm": "requests",
    "tpm": "tokens",
    "input_tpm": "input-tokens",
    "output_tpm": "output-tokens",
}
_FORMS = ("x-ratelimit-{field}-{unit}", "anthropic-ratelimit-{unit}-{field}")
_SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600}
_DURATION = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h|)")


class Advertised:
    """A limit is taken up once it is felt: half of it is gone, or a call was refused."""

    def __init__(self) -> None:
        self.limits: dict[Kind, float] = {}
        self._stated: dict[Kind, float] = {}
        self._was_ample: set[Kind] = set()
        self._not_by_minute: set[Kind] = set()

    def read(self, headers: Mapping[str, str]) -> None:
        for form in _FORMS:
            for kind, unit in _UNITS.items():
                limit = _number(headers.get(form.format(field="limit", unit=unit)))
                if limit is None or limit < 1 or kind in self._not_by_minute:
                    continue
                self._stated[kind] = limit
                remaining = _number(headers.get(form.format(field="remaining", unit=unit)))
                if kind in self.limits:
                    self.limits[kind] = limit
                elif remaining is not None and remaining >= limit / 2:
                    self._was_ample.add(kind)
                elif remaining is not None:
                    self._running_low(kind, _seconds(headers.get(form.format(field="reset", unit=unit), "")))

    def refused(self) -> None:
        self.limits.update(self._stated)

    def _running_low(self, kind: Kind, reset_s: float) -> None:
        # Headers don't name their period. Half a minute's allowance is not back within seconds, nor takes minutes.
        if reset_s > 120 or (kind in self._was_ample and reset_s <= 10):
            self._not_by_minute.add(kind)
            del self._stated[kind]
        else:
            self.limits[kind] = self._stated[kind]


def _number(text: str | None) -> float | None:
    try:
        number = float(text or "")
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None


def _seconds(reset: str) -> float:
    """From an RFC 3339 instant or a duration such as `4m12.172s`; 0 from anything else."""
    if "T" not in reset:
        return sum(float(amount) * _SECONDS[unit] for amount, unit in _DURATION.findall(reset))
    try:
        return (datetime.fromisoformat(reset).astimezone(UTC) - datetime.now(UTC)).total_seconds()
    except (ValueError, OverflowError):
        return 0

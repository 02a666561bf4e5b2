"""What a call costs."""

from datetime import UTC, datetime
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from rollmill_workers.job import ModelSpec
from rollmill_workers.models.providers import SELF_HOSTED
from rollmill_workers.models.turn import Usage
from rollmill_workers.settings import Price

_LIBRARY_FIELDS = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cached_input": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
}


def price_of(spec: ModelSpec, input_tokens: int = 0) -> Price | None:
    """The sweep's price, else a hosted provider's list price for a prompt of that length, else None."""
    if spec.price is not None:
        return spec.price
    if spec.endpoint.server in SELF_HOSTED:
        return None
    tiers = _list_prices(spec.endpoint.replicas[0], spec.name)
    return next((price for above, price in tiers if input_tokens > above), None)


def cost_of(price: Price, usage: Usage) -> float | None:
    if usage.input is None or usage.output is None:
        return None
    cached, written = usage.cached or 0, usage.cache_write or 0
    return (
        max(usage.input - cached - written, 0) * price.input
        + cached * (price.input if price.cached_input is None else price.cached_input)
        + written * (price.input if price.cache_write is None else price.cache_write)
        + usage.output * price.output
    ) / 1e6


@cache
def _list_prices(url: str, model_name: str) -> list[tuple[int, Price]]:
    """Each price with the prompt length above which it holds, longest first. The library's own data; no download."""
    address = urlsplit(url)
    if address.scheme != "https":
        return []
    from genai_prices.data_snapshot import get_snapshot

    try:
        _, model = get_snapshot().find_provider_model(
            model_name.lower(), None, None, f"https://{address.netloc}{address.path}"
        )
    except LookupError:
        return []
    listed = model.get_prices(datetime.now(UTC))
    rates = {ours: rate for ours, theirs in _LIBRARY_FIELDS.items() if (rate := getattr(listed, theirs)) is not None}
    if "input" not in rates or "output" not in rates:
        return []
    starts = {tier.start for rate in rates.values() for tier in getattr(rate, "tiers", ())}
    return [
        (above, Price(**{field: _rate_above(above, rate) for field, rate in rates.items()}))
        for above in sorted({-1, *starts}, reverse=True)
    ]


def _rate_above(tokens: int, rate: Any) -> float:
    reached = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= tokens]
    return float(reached[-1] if reached else getattr(rate, "base", rate))

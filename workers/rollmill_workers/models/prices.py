"""What a call costs."""

import time
from datetime import UTC, datetime
from functools import cache, lru_cache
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
    "cache_write_1h": "cache_write_1h_mtok",
}
_TIER_FIELDS = ("speed", "service_tier")
"""In a request, and in the library's conditions."""


class _Listed:
    """A model in the price library."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.tiers: set[str | None] = {None}
        """Those that were asked for or served. An account's settings may choose one that no request names."""

    def price(self, input_tokens: int, tier: str | None, minute: int) -> Price | None:
        return next((price for above, price in _by_length(self, tier, minute) if input_tokens > above), None)


def price_of(spec: ModelSpec, input_tokens: int = 0, tier: str | None = None) -> Price | None:
    """The sweep's price, else a hosted provider's list price, else None.

    The list price is that of this moment, for a prompt of that length, in the service tier given or asked for.
    """
    if spec.price is not None:
        return spec.price
    if not (listed := _listed_for(spec)):
        return None
    listed.tiers.add(tier := tier or _asked_tier(spec))
    return listed.price(input_tokens, tier, int(time.time() // 60))


def dearest_rates(spec: ModelSpec, input_tokens: int) -> tuple[float, float]:
    """The most that a million tokens of prompt, and of reply, can cost in a call that starts now."""
    if spec.price is not None:
        prices = [spec.price]
    else:
        listed, minute = _listed_for(spec), int(time.time() // 60)
        assert listed, "a budget needs a price for every model"
        listed.tiers.add(_asked_tier(spec))
        moments = [(tier, at) for tier in listed.tiers for at in (minute, minute + 60)]  # it may end in dearer hours
        prices = [price for tier, at in moments if (price := listed.price(input_tokens, tier, at))]
    anthropic = spec.endpoint.api == "anthropic"
    return (
        max(max(price.input, price.cache_write or 0, anthropic * _hour_rate(price)) for price in prices),
        max(price.output for price in prices),
    )


def cost_of(price: Price, usage: Usage) -> float | None:
    if usage.input is None or usage.output is None:
        return None
    cached, written = usage.cached or 0, usage.cache_write or 0
    write_rate = price.input if price.cache_write is None else price.cache_write
    usd = (
        max(usage.input - cached - written, 0) * price.input
        + cached * (price.input if price.cached_input is None else price.cached_input)
        + written * write_rate
        + usage.output * price.output
    )
    if usage.cache_write_1h:
        usd += min(usage.cache_write_1h, written) * (_hour_rate(price) - write_rate)
    return usd / 1e6


def _hour_rate(price: Price) -> float:
    """Only Anthropic's API reports such writes, and its rule is twice the price of input."""
    return 2 * price.input if price.cache_write_1h is None else price.cache_write_1h


def _asked_tier(spec: ModelSpec) -> str | None:
    extra = spec.sampling.extra_body
    return next((extra[field] for field in _TIER_FIELDS if isinstance(extra.get(field), str)), None)


def _listed_for(spec: ModelSpec) -> _Listed | None:
    return None if spec.endpoint.server in SELF_HOSTED else _listed(spec.endpoint.replicas[0], spec.name)


@cache
def _listed(url: str, model_name: str) -> _Listed | None:
    """From the library's own data; no download."""
    address = urlsplit(url)
    if address.scheme != "https":
        return None
    from genai_prices.data_snapshot import get_snapshot

    try:
        _, model = get_snapshot().find_provider_model(
            model_name.lower(), None, None, f"https://{address.netloc}{address.path}"
        )
    except LookupError:
        return None
    return _Listed(model)


@lru_cache(maxsize=1024)
def _by_length(listed: _Listed, tier: str | None, minute: int) -> list[tuple[int, Price]]:
    """Each price with the prompt length above which it holds, longest first."""
    context = dict.fromkeys(_TIER_FIELDS, tier) if tier else None
    prices = listed.model.get_prices(datetime.fromtimestamp(60 * minute, UTC), context)
    rates = {ours: rate for ours, theirs in _LIBRARY_FIELDS.items() if (rate := getattr(prices, theirs)) is not None}
    if "input" not in rates or "output" not in rates:
        return []
    starts = {step.start for rate in rates.values() for step in getattr(rate, "tiers", ())}
    return [
        (above, Price(**{field: _rate_above(above, rate) for field, rate in rates.items()}))
        for above in sorted({-1, *starts}, reverse=True)
    ]


def _rate_above(tokens: int, rate: Any) -> float:
    reached = [step.price for step in getattr(rate, "tiers", ()) if step.start <= tokens]
    return float(reached[-1] if reached else getattr(rate, "base", rate))

from datetime import UTC, datetime

import pytest
from genai_prices import Usage as ListedUsage
from genai_prices import calc_price

from rollmill_workers.models import prices
from rollmill_workers.models.prices import cost_of, dearest_rates, price_of
from rollmill_workers.models.providers import provider_for, server_of
from rollmill_workers.models.turn import Usage
from rollmill_workers.settings import Endpoint, Price
from tests.support.api_streams import Said, anthropic_events, body_of, chat_chunk, sse
from tests.support.scripted_http import answer, spec_for, stream

PRICE = Price(input=10, output=100, cached_input=1)


async def test_the_sweeps_price_then_the_providers_then_none():
    usage = {"prompt_tokens": 100, "completion_tokens": 20, "cost": 0.5}
    reported, silent = stream(sse([chat_chunk({}, "stop", usage=usage)])), stream(body_of("openai-chat"))
    assert (await answer(reported, price=PRICE)).cost_usd == pytest.approx(3000e-6)
    assert (await answer(silent, price=PRICE)).cost_usd == pytest.approx(2460e-6)
    assert (await answer(reported)).cost_usd == 0.5
    assert (await answer(silent, name="gpt-4o")).cost_usd is None
    assert (await answer(stream(sse([chat_chunk({"content": "a"}, "stop")])), price=PRICE)).cost_usd is None


@pytest.mark.parametrize("name", ["claude-sonnet-4-5", "gpt-4o", "gemini-2.5-pro"])
@pytest.mark.parametrize("tokens", [1000, 200_000, 200_001])
def test_list_prices_agree_with_the_library(name, tokens):
    url = provider_for(name).base_url
    listed = ListedUsage(input_tokens=tokens, output_tokens=50, cache_read_tokens=300, cache_write_tokens=200)
    cost = cost_of(price_of(spec_for(url, name=name), tokens), Usage(tokens, 50, 300, 200))
    assert cost == pytest.approx(float(calc_price(listed, name, provider_api_url=url).total_price))


def at_hour(monkeypatch, hour):
    monkeypatch.setattr("time.time", datetime(2026, 12, 1, hour, 30, tzinfo=UTC).timestamp)


def test_a_list_price_follows_the_time_of_day_and_a_reservation_covers_the_next_hour(monkeypatch):
    spec, prices = spec_for("https://api.deepseek.com", name="deepseek-v4-pro"), []
    for hour in (0, 1, 12):
        at_hour(monkeypatch, hour)
        prices.append((price_of(spec).output, dearest_rates(spec, 0)[1]))
    low, high = prices[0]
    assert high == 2 * low and prices[1:] == [(high, high), (low, low)]


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses"])
async def test_the_tier_that_served_a_call_prices_it_and_raises_later_reservations(monkeypatch, api):
    at_hour(monkeypatch, 0)
    listed = prices._listed.__wrapped__("https://api.openai.com/v1", "gpt-5")
    monkeypatch.setattr(prices, "_listed", lambda *_: listed)
    plain, flex = body_of(api), {"extra_body": {"service_tier": "flex"}}
    standard, rate = (await answer(stream(plain), api=api)).cost_usd, dearest_rates(spec_for("http://a"), 0)[1]
    assert (await answer(stream(plain), api=api, sampling=flex)).cost_usd == pytest.approx(standard / 2)
    for tier, factor in (("default", 1), ("priority", 2)):
        served = plain.replace(b'"usage"', b'"service_tier": "%b", "usage"' % tier.encode())
        assert (await answer(stream(served), api=api, sampling=flex)).cost_usd == pytest.approx(factor * standard)
    assert dearest_rates(spec_for("http://a"), 0)[1] == 2 * rate


@pytest.mark.parametrize(("hour_rate", "usd"), [(None, 20), (30, 30)])
async def test_cache_writes_for_an_hour_have_a_price_of_their_own(hour_rate, usd):
    price = Price(input=10, output=0, cache_write=12.5, cache_write_1h=hour_rate)
    usage = {"input_tokens": 0, "cache_creation_input_tokens": 300, "cache_read_input_tokens": 0}
    events = anthropic_events(Said())
    events[0]["message"]["usage"] = usage | {"cache_creation": {"ephemeral_1h_input_tokens": 100}}
    events[-2]["usage"] = {"output_tokens": 1}
    turn = await answer(stream(sse(events)), api="anthropic", price=price)
    assert turn.cost_usd == pytest.approx((200 * 12.5 + 100 * usd) / 1e6)
    listed = price_of(spec_for("https://api.anthropic.com", name="claude-sonnet-4-5"))
    assert listed.cache_write_1h == 2 * listed.input


def test_only_a_known_host_and_model_have_a_list_price():
    assert price_of(spec_for("https://gateway.invalid/v1", name="gpt-4o")) is None
    assert price_of(spec_for("https://api.openai.com/v1", name="unheard-of")) is None


def test_providers_by_name_and_servers_by_host():
    assert provider_for("claude-opus-4-1").api_key_env == "ANTHROPIC_API_KEY"
    assert provider_for("o3").api_key_env == provider_for("gpt-5").api_key_env == "OPENAI_API_KEY"
    assert [provider_for(name) for name in ("gpt-oss-20b", "Qwen/Qwen3-8B", "olmo")] == [None] * 3
    hosts = ["mine.openai.azure.com", "openrouter.ai", "notopenrouter.ai"]
    assert [server_of(Endpoint(base_url=f"https://{host}/v1")) for host in hosts] == ["azure", "openrouter", None]

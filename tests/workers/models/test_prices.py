import pytest
from genai_prices import Usage as ListedUsage
from genai_prices import calc_price

from rollmill_workers.models.prices import cost_of, price_of
from rollmill_workers.models.providers import provider_for, server_of
from rollmill_workers.models.turn import Usage
from rollmill_workers.settings import Endpoint, Price
from tests.support.api_streams import body_of, chat_chunk, sse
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


def test_only_a_known_host_and_model_have_a_list_price():
    assert price_of(spec_for("https://gateway.invalid/v1", name="gpt-4o")) is None
    assert price_of(spec_for("https://api.openai.com/v1", name="unheard-of")) is None


def test_providers_by_name_and_servers_by_host():
    assert provider_for("claude-opus-4-1").api_key_env == "ANTHROPIC_API_KEY"
    assert provider_for("o3").api_key_env == provider_for("gpt-5").api_key_env == "OPENAI_API_KEY"
    assert [provider_for(name) for name in ("gpt-oss-20b", "Qwen/Qwen3-8B", "olmo")] == [None] * 3
    hosts = ["mine.openai.azure.com", "openrouter.ai", "notopenrouter.ai"]
    assert [server_of(Endpoint(base_url=f"https://{host}/v1")) for host in hosts] == ["azure", "openrouter", None]

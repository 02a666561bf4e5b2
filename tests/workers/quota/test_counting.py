from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill_workers.models.turn import Usage
from rollmill_workers.quota.estimator import Charge, UsageEstimator
from rollmill_workers.quota.headers import Advertised
from rollmill_workers.settings import Price
from tests.support.quota_simulation import spec_of


@pytest.mark.parametrize(
    ("endpoint", "charge"),
    [
        ({}, Charge(950, 900, 50)),
        ({"api": "anthropic"}, Charge(350, 300, 50)),
        ({"base_url": "https://api.openai.com/v1"}, Charge(2000, 900, 50)),
        ({"server": "azure"}, Charge(3000, 900, 50)),
        ({"server": "gemini"}, Charge(900, 900, 50)),
    ],
)
def test_tokens_count_by_the_providers_rule_and_estimates_learn(endpoint, charge):
    estimator = UsageEstimator(spec_of(**endpoint), 2000)
    assert estimator.actual(4000, Usage()) is None
    assert estimator.actual(4000, Usage(900, 50, cached=600)) == charge
    assert estimator.estimate(4000) == charge


def test_a_bill_above_the_reservation_raises_later_ones():
    estimator = UsageEstimator(spec_of(price=Price(input=1, output=1), max_tokens=10), 10)
    for bill in (0.01, 0.01, 0.03):
        reserved = estimator.quote(100, 1).usd
        estimator.paid(100, bill)
        assert reserved <= estimator.quote(100, 1).usd == pytest.approx(bill)


def openai(limit, remaining, reset):
    return {
        f"x-ratelimit-{k}-requests": str(v) for k, v in {"limit": limit, "remaining": remaining, "reset": reset}.items()
    }


@pytest.mark.parametrize(
    ("responses", "limits"),
    [
        ([openai(600, 590, "1s")], {}),
        ([openai(600, 590, "1s"), openai(600, 200, "40s")], {"rpm": 600}),
        ([openai(600, 9, "120ms")], {"rpm": 600}),
        ([openai(600, 9, "120ms"), openai(1200, 1100, "5s")], {"rpm": 1200}),
        ([openai(50, 49, "1s"), openai(50, 3, "300ms")], {}),
        ([openai(14400, 900, "22h4m12.172s")], {}),
        ([openai(600, -1, "")], {}),
    ],
)
def test_only_a_per_minute_limit_that_is_running_low_is_taken_up(responses, limits):
    advertised = Advertised()
    for headers in responses:
        advertised.read(headers)
    assert advertised.limits == limits


def test_anthropic_headers_and_a_refusal():
    reset = (datetime.now(UTC) + timedelta(seconds=45)).isoformat()
    advertised = Advertised()
    for remaining in (7000, 2000):
        fields = {"output-tokens-limit": 8000, "output-tokens-remaining": remaining, "output-tokens-reset": reset}
        fields |= {"requests-limit": 50, "requests-remaining": 49}
        advertised.read({f"anthropic-ratelimit-{name}": str(value) for name, value in fields.items()})
    assert advertised.limits == {"output_tpm": 8000}
    advertised.refused()
    assert advertised.limits == {"output_tpm": 8000, "rpm": 50}


@given(
    *[st.sampled_from(["", "0", "-1", "nan", "inf", "1e999", "1e-9", "T", "9" * 400, "0001-01-01T00:00+23:00", "7"])]
    * 3
)
def test_odd_headers_give_no_odd_limit(limit, remaining, reset):
    advertised = Advertised()
    advertised.read(openai(limit, remaining, reset))
    advertised.refused()
    assert advertised.limits in ({}, {"rpm": 7})

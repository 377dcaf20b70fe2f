import pytest

from meta_harness.core.config.model import Price
from meta_harness.models.dispatch import paid_for
from meta_harness.models.prices import Pricing
from meta_harness.models.providers.anthropic import MessagesDialect


@pytest.mark.parametrize("override", [None, Price(input=1, output=5)])
def test_a_prompt_cached_for_an_hour_costs_twice_its_input(override):
    lifetimes = {"ephemeral_5m_input_tokens": 400, "ephemeral_1h_input_tokens": 600}
    usage = {"input_tokens": 0, "output_tokens": 0, "cache_creation_input_tokens": 1000}
    payload = {"content": [], "stop_reason": "end_turn", "usage": usage | {"cache_creation": lifetimes}}
    reply = MessagesDialect("claude-haiku-4-5", "", {}).decode(payload)
    pricing = Pricing("anthropic", "claude-haiku-4-5", override=override)
    assert paid_for(reply, pricing) == pytest.approx((400 * 1.25 + 600 * 2) / 1e6)
    assert pricing.max_cost_usd(1000, 0) == pytest.approx(2000 / 1e6)

"""Where the proposer's calls go, with which key and at what price."""

from dataclasses import dataclass, field

from meta_harness.core.config.model import ModelConfig, ProposerConfig
from meta_harness.errors import InputError
from meta_harness.models.endpoint import DEFAULT_URLS, find_key
from meta_harness.models.prices import Pricing


@dataclass(frozen=True)
class Account:
    base_url: str
    pricing: Pricing
    key: str = field(repr=False)


def account(settings: ProposerConfig) -> Account:
    """Raises InputError if the key or the price is missing."""
    key = find_key("anthropic", settings.base_url, settings.api_key_env, table="proposer")
    if key is None:
        raise InputError("Set `[proposer] api_key_env` to the variable that holds the key for `base_url`.")
    pricing = Pricing("anthropic", settings.model, settings.base_url, settings.price, table="proposer")
    return Account(settings.base_url or DEFAULT_URLS["anthropic"], pricing, key)


def as_model(settings: ProposerConfig) -> ModelConfig:
    """The proposer's endpoint, key and request fields, for a short test call."""
    return ModelConfig(
        provider="anthropic",
        name=settings.model,
        thinking_tokens=1,
        settings={"thinking": {"type": "adaptive"}, "output_config": {"effort": settings.effort}},
        **{key: getattr(settings, key) for key in ("base_url", "api_key_env", "workspace_id", "price")},
    )

"""The provider for endpoints that speak Messages."""

import orjson

from meta_harness.config.model import ModelConfig
from meta_harness.models.dialects.messages import MessagesDialect
from meta_harness.models.hosted import HostedProvider


class AnthropicProvider(MessagesDialect, HostedProvider):
    def __init__(self, config: ModelConfig) -> None:
        MessagesDialect.__init__(self, config.name, config.base_url, config.settings, orjson)
        HostedProvider.__init__(self, config, self.url, self.headers)

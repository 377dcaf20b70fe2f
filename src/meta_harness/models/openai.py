"""The provider for endpoints that speak Chat Completions."""

import orjson

from meta_harness.config.model import ModelConfig
from meta_harness.models.dialects.chat import ChatDialect
from meta_harness.models.hosted import HostedProvider


class OpenAIProvider(ChatDialect, HostedProvider):
    def __init__(self, config: ModelConfig) -> None:
        ChatDialect.__init__(self, config.name, config.base_url, config.settings, orjson)
        HostedProvider.__init__(self, config, self.url, self.headers)

"""The loopback model server, with a prompt cache and a bill.

with BillingServer(reply) as server:
    ...  # call a model of `billing.TARIFFS`
    server.advance(301)  # entries of five minutes expire
    server.usd, server.charges
"""

import time

from tests.support.billing import PromptCache, unmarked, usage_of
from tests.support.model_dialects import DIALECTS, Chat
from tests.support.model_server import ModelServer

_BILLED = ("/v1/messages", "/v1/chat/completions", "/v1/responses")


class BillingServer(ModelServer):
    """A call reads the cache as it arrives. What it writes can be read once it is answered."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.cache, self.charges = PromptCache(), []
        self._skipped_s = 0.0

    @property
    def usd(self):
        return sum(charge.usd for charge in self.charges)

    def now_s(self):
        return time.monotonic() + self._skipped_s

    def advance(self, seconds):
        self._skipped_s += seconds

    def _begin(self, path, body, headers, share=1.0):
        """`share` is that of the full price. Raises Rejection."""
        if path not in _BILLED:
            return super()._begin(path, body, headers)
        dialect, plain = DIALECTS.get(path, Chat), unmarked(body)
        prompt = self._admit(dialect, plain, headers)
        charge = self.cache.look_up(body, self.now_s())

        def respond(answer):
            payload = dialect.respond(plain, prompt, answer, self.thinking)
            usage = payload["usage"]
            charge.output_tokens = usage.get("output_tokens") or usage["completion_tokens"]
            charge.share = share
            self.cache.store(charge)
            self.charges.append(charge)
            return payload | {"usage": usage_of(path, charge, usage)}

        return prompt, respond

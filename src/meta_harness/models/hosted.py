"""The provider for an HTTP endpoint, in either dialect."""

import logging
from dataclasses import replace
from typing import Any

import orjson

from meta_harness.config.model import ModelConfig
from meta_harness.models.base import ModelReply, ModelRequest
from meta_harness.models.choices import ABOUT_SCHEMA, read_choice
from meta_harness.models.dialects import DIALECTS
from meta_harness.models.faults import RejectedError, TransientError
from meta_harness.models.transport import Transport

# Fewer than prose averages, so that an estimate errs toward spending less.
_BYTES_A_TOKEN = 3


class HostedProvider:
    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self._dialect = DIALECTS[config.provider](config.name, config.base_url, config.settings, orjson)
        self._transport = Transport(config, self._dialect.url, self._dialect.headers)
        self._unenforceable: set[int] = set()
        self._warned: set[str] = set()

    async def prepare(self) -> None:
        """The key was checked on construction, and there is nothing to fetch."""
        return

    async def close(self) -> None:
        await self._transport.close()

    async def complete(self, request: ModelRequest) -> ModelReply:
        body, payload = await self._send(request)
        try:
            reply = self._dialect.decode(payload)
        except (LookupError, TypeError, AttributeError, ValueError):
            raise TransientError(f"the reply was not in the `{self.config.provider}` format") from None
        if not reply.input_tokens or (reply.text and not reply.output_tokens):
            self._warn(
                "The endpoint reports no token counts, so they are estimated from the length of the text."
            )
            written = len(reply.text.encode()) + sum(len(orjson.dumps(call)) for call in reply.tool_calls)
            reply = replace(
                reply,
                input_tokens=reply.input_tokens or -(-len(orjson.dumps(body)) // _BYTES_A_TOKEN),
                output_tokens=reply.output_tokens or min(request.max_tokens, -(-written // _BYTES_A_TOKEN)),
            )
        if request.choices:
            return replace(reply, text=read_choice(reply.text, request.choices))
        # Not every model takes stop sequences, so they are applied here too.
        if ends := [end for stop in request.stop if (end := reply.text.find(stop)) >= 0]:
            stop_reason = "end" if reply.stop_reason == "length" else reply.stop_reason
            return replace(reply, text=reply.text[: min(ends)], stop_reason=stop_reason)
        return reply

    async def _send(self, request: ModelRequest) -> tuple[dict[str, Any], dict[str, Any]]:
        while True:
            enforce = bool(request.choices) and hash(request.choices) not in self._unenforceable
            body = self._dialect.encode(request, enforce_choices=enforce)
            try:
                return body, await self._transport.post(body, request.max_tokens)
            except RejectedError as error:
                if self._dialect.adapt(body, str(error)):
                    continue
                if not (enforce and ABOUT_SCHEMA.search(str(error))):
                    raise
                # Kept for each list, so that one candidate's odd list changes nothing for another.
                self._unenforceable.add(hash(request.choices))
                self._warn(
                    "The endpoint rejects the schema for `choices`, so they are asked for but not enforced."
                )

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logging.getLogger(__name__).warning(message)

"""The provider for an HTTP endpoint, in any dialect."""

import logging
from dataclasses import replace

import orjson

from meta_harness.core.config.model import ModelConfig
from meta_harness.errors import RequestError
from meta_harness.models.base import SMALLEST_WINDOW, ModelReply, ModelRequest
from meta_harness.models.dialects import REJECTIONS, Draft, Translator
from meta_harness.models.endpoint import is_private
from meta_harness.models.request import min_input_tokens
from meta_harness.models.transport import Transport

# Fewer than prose averages, so that an estimate errs toward spending less.
_BYTES_A_TOKEN = 3
_USUAL_WINDOWS = tuple(2**power for power in range(10, 21))
_TURN_TOKENS = 16
_OLLAMA_PORT = ":11434"


class HostedProvider:
    def __init__(self, config: ModelConfig, *, free: bool = True) -> None:
        self.config = config
        self._translator = Translator(config.model_dump(), orjson)
        self._transport = Transport(config, self._translator.url, self._translator.headers)
        # The check for a cut prompt is a call that no budget sees, so only the user's own server gets it.
        self._may_cut = is_private(self._translator.url)
        self._is_free = free
        self._is_ollama = _OLLAMA_PORT in self._translator.url
        self._fitting_tokens = SMALLEST_WINDOW
        self._has_warned = False

    async def prepare(self) -> None:
        """The key was checked on construction, and there is nothing to fetch."""
        return

    async def close(self) -> None:
        await self._transport.close()

    async def complete(self, request: ModelRequest) -> ModelReply:
        reply = await self._send(request)
        is_own = self._is_free or self._is_ollama
        if self._may_cut and is_own and (read := reply.input_tokens) and await self._was_cut(request, read):
            raise RequestError(
                f"The prompt does not fit the model's context window: the server cut it to {read:,} tokens. "
                "For Ollama, a larger window is set with OLLAMA_CONTEXT_LENGTH.",
                "context_overflow",
            )
        if reply.input_tokens and (reply.output_tokens or not (reply.text or reply.tool_calls)):
            return reply
        if not (self._has_warned or reply.thinking_tokens):
            self._has_warned = True
            logging.getLogger(__name__).warning(
                "The endpoint reports no token counts, so they are estimated from the length of the text."
            )
        written = len(f"{reply.thinking}{reply.text}".encode())
        written += sum(len(orjson.dumps(call)) for call in reply.tool_calls)
        return replace(
            reply,
            estimated=True,
            input_tokens=reply.input_tokens or -(-len(orjson.dumps(request)) // _BYTES_A_TOKEN),
            output_tokens=reply.output_tokens or min(request.max_tokens, -(-written // _BYTES_A_TOKEN)),
        )

    async def _send(self, request: ModelRequest) -> ModelReply:
        draft: Draft | ModelReply = self._translator.draft(request)
        while isinstance(draft, Draft):
            try:
                payload = await self._transport.post(draft.dialect.url, draft.body, draft.request.max_tokens)
            except REJECTIONS as error:
                draft = self._translator.retry(draft, error)
            else:
                self._is_ollama |= payload.get("system_fingerprint") == "fp_ollama"
                return self._translator.decode(draft, payload)
        return draft

    async def _was_cut(self, request: ModelRequest, read: int) -> bool:
        """Whether the server dropped the start of the prompt, of which it says it read `read` tokens.

        Without the tokenizer a count only raises a suspicion. The proof is that the count stays the same when
        the first message is made longer.
        """
        # Ollama drops whole turns first, so what is left may be a turn short of the window.
        turn = max((len(orjson.dumps(each)) + _TURN_TOKENS for each in request.messages[:-1]), default=0)
        if not (
            min_input_tokens(request) > max(read, SMALLEST_WINDOW)
            or any(-1 <= read - window <= 2 for window in _USUAL_WINDOWS)
            or (self._is_ollama and read + turn + 1 >= self._fitting_tokens)
        ):
            return False
        first, *rest = request.messages
        # Long enough that, if it fits, the calls of about this size need no check.
        longer = first | {"content": first["content"] + " x" * (min(turn, read) + read // 8 + _TURN_TOKENS)}
        count = await self._count(replace(request, messages=(longer, *rest)))
        if count != read:
            self._fitting_tokens = max(self._fitting_tokens, count, read)
            return False
        # Some servers report a placeholder, whatever the prompt.
        if await self._count(ModelRequest(({"role": "user", "content": "x"},), 1)) == read:
            self._may_cut = False
        return self._may_cut

    async def _count(self, request: ModelRequest) -> int:
        """The prompt's tokens as the server reports them; 0 if it turns the prompt down."""
        try:
            return (await self._send(replace(request, max_tokens=1))).input_tokens
        except REJECTIONS:
            return 0

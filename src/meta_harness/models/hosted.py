"""The provider for an HTTP endpoint, in any dialect.

It uses aiohttp directly, since the vendors' clients cost several times as much CPU a call.
"""

import asyncio
import logging
import re
import socket
from dataclasses import replace
from typing import Any

import aiohttp
import orjson
from yarl import URL

from meta_harness.core.config.model import ModelConfig
from meta_harness.errors import ProviderRefusedError, RequestError
from meta_harness.models.attachments import has_files, prepare_attachments
from meta_harness.models.base import SMALLEST_WINDOW, ForwardedRequest, ModelReply, ModelRequest
from meta_harness.models.dialect import REJECTIONS, Draft, Translator, count
from meta_harness.models.endpoint import Post, base_url_of, is_private, open_access
from meta_harness.models.faults import RejectedError, TransientError, read_response
from meta_harness.models.providers import provider_spec
from meta_harness.models.request import min_input_tokens, request_bytes
from meta_harness.models.streams import Relay, UnreadableStreamError

# Fewer than prose averages, so that an estimate errs toward spending less.
_BYTES_A_TOKEN = 3
_USUAL_WINDOWS = tuple(2**power for power in range(10, 21))
_TURN_TOKENS = 16
_OLLAMA_PORT = ":11434"
_ABOUT_STREAMS = re.compile(r"\bstream|include_usage", re.IGNORECASE)

MAX_REPLY_BYTES = 32 * 2**20
_CONNECT_S = 10


class HostedProvider:
    def __init__(self, config: ModelConfig, *, free: bool = True) -> None:
        self.config = config
        self.translator = Translator(config.model_dump())
        self._transport = Transport(config)
        # The check for a cut prompt is a call that no budget sees, so only the user's own server gets it.
        self._may_cut = is_private(self.translator.url) and not provider_spec(config.provider).cloud
        self._is_free = free
        self._is_ollama = _OLLAMA_PORT in self.translator.url
        self._fitting_tokens = SMALLEST_WINDOW
        self._has_warned = self._has_vision = False
        # Bedrock streams Claude's replies in a binary format of its own.
        self._streams = config.provider != "bedrock" or config.api == "chat"

    async def prepare(self) -> None:
        """The key was checked on construction, and there is nothing to fetch."""
        return

    async def close(self) -> None:
        await self._transport.close()

    async def complete(self, request: ModelRequest) -> ModelReply:
        if not (relay := self._relay_of(request)):
            return await self._complete(request)
        try:
            reply = await self._complete(request)
        except BaseException:
            relay.take_back()
            raise
        # Such an endpoint may count the tokens of a plain call, and without a count the worst is charged.
        self._streams &= not (reply.estimated and relay.reader.is_whole)
        return replace(reply, pieces=relay.reader.pieces) if relay.ending is not None else reply

    def _relay_of(self, request: ModelRequest) -> Relay | None:
        relay = request.relay if isinstance(request, ForwardedRequest) else None
        return relay if relay and relay.is_open and self._streams else None

    async def _complete(self, request: ModelRequest) -> ModelReply:
        if isinstance(request, ForwardedRequest) and not request.max_tokens:
            return await (self._embed if request.api == "embeddings" else self._count_tokens)(request)
        await prepare_attachments(request)
        reply = await self.translator.send(request, self._post)
        if self._is_ollama and not self._has_vision and has_files(request):
            await self._require_vision()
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
            input_tokens=reply.input_tokens or -(-request_bytes(request) // _BYTES_A_TOKEN),
            output_tokens=reply.output_tokens or min(request.max_tokens, -(-written // _BYTES_A_TOKEN)),
        )

    async def _require_vision(self) -> None:
        """Ollama drops the images of a prompt for a model without vision, and answers all the same."""
        url = f"{self.translator.url.rpartition('/v1/')[0]}/api/show"
        shown = await self._transport.post(url, {"model": self.config.name}, 0, optional=True)
        if "vision" not in shown.get("capabilities", ["vision"]):
            raise ProviderRefusedError(
                f"{self.config.name} has no vision, so Ollama leaves out the images. Set `[model] name` to a "
                "model that reads them."
            )
        self._has_vision = True

    async def _embed(self, request: ForwardedRequest) -> ModelReply:
        url = f"{base_url_of(self.config.model_dump())}/embeddings"
        payload = await self._transport.post(url, request.body | self.config.settings, 0, request.headers)
        if not isinstance(payload.get("data"), list):
            raise TransientError(f"the reply was not in the format of {url}", billed=True)
        read = count(payload.get("usage"), "prompt_tokens")
        return ModelReply(
            f"[{len(payload['data'])} embedding(s)]",
            read or -(-request_bytes(request) // _BYTES_A_TOKEN),
            0,
            estimated=not read,
            raw=orjson.dumps(payload).decode(),
        )

    async def _count_tokens(self, request: ForwardedRequest) -> ModelReply:
        """Free of charge. The reply is empty where a compatible server does not count."""
        url = f"{self.translator.url}/count_tokens"
        payload = await self._transport.post(url, request.body, 0, request.headers, optional=True)
        return ModelReply("", 0, 0, raw=orjson.dumps(payload).decode() if payload else None)

    async def _post(self, draft: Draft) -> dict[str, Any]:
        request = draft.request
        headers = request.headers if isinstance(request, ForwardedRequest) else None
        # A limit that the client chose is no fault of the settings.
        limit = 0 if isinstance(request, ForwardedRequest) and request.limit_fields else request.max_tokens
        url, payload = draft.dialect.url, None
        if relay := self._relay_of(request):
            relay.hides_caching = bool(draft.unmarked)
            payload = await self._stream(url, draft.body, limit, headers, relay)
        if payload is None:
            payload = await self._transport.post(url, draft.body, limit, headers)
        self._is_ollama |= payload.get("system_fingerprint") == "fp_ollama"
        return payload

    async def _stream(
        self, url: str, body: dict[str, Any], limit: int, headers: dict[str, str] | None, relay: Relay
    ) -> dict[str, Any] | None:
        """None if the endpoint takes no request for a stream. That is never held against the client."""
        relay.begin_attempt()
        try:
            return await self._transport.post(url, body | relay.fields, limit, headers, relay=relay)
        except UnreadableStreamError:
            self._streams = False
            raise
        except (*REJECTIONS, TransientError) as error:
            if relay.reader.has_output:
                relay.is_open = False
                if getattr(error, "kind", None) in ("filtered", "final", "timeout"):
                    raise
                # Whatever it says now, it took the request, and will bill for it.
                raise TransientError(f"the stream failed: {error}", billed=True) from None
            if isinstance(error, TransientError) and relay.reader.has_block:
                error.billed = True
            if isinstance(error, RejectedError | ProviderRefusedError) and _ABOUT_STREAMS.search(str(error)):
                self._streams = False
                return None
            # The stream may be the cause all the same, so a second try goes without it.
            relay.is_open &= not isinstance(error, RejectedError)
            raise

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
        counted = await self._count(
            ModelRequest(
                (longer, *rest),
                1,
                request.system,
                request.tools,
                request.choices,
                request.stop,
                request.schema,
            )
        )
        if counted != read:
            self._fitting_tokens = max(self._fitting_tokens, counted, read)
            return False
        # Some servers report a placeholder, whatever the prompt.
        if await self._count(ModelRequest(({"role": "user", "content": "x"},), 1)) == read:
            self._may_cut = False
        return self._may_cut

    async def _count(self, request: ModelRequest) -> int:
        """The prompt's tokens as the server reports them; 0 if it turns the prompt down."""
        try:
            return (await self.translator.send(request, self._post)).input_tokens
        except REJECTIONS:
            return 0


class Transport:
    """Posts JSON to one endpoint. Raises InputError at once if the endpoint's key is absent."""

    def __init__(self, config: ModelConfig) -> None:
        self._timeout_s = config.timeout_s
        self._access = open_access(config.model_dump())
        self._session: aiohttp.ClientSession | None = None

    async def post(
        self,
        url: str,
        body: dict[str, Any],
        max_tokens: int,
        headers: dict[str, str] | None = None,
        *,
        optional: bool = False,
        relay: Relay | None = None,
    ) -> dict[str, Any]:
        """If `optional`, an endpoint that has no such URL answers with an empty object."""
        access = self._access
        url, body, headers = access.address(Post(url, body, headers or {}))
        data = orjson.dumps(body)
        if access.blocks:
            headers |= await asyncio.to_thread(access.authorize, url, data)
        response, content = await self._exchange(url, data, {"user-agent": "meta-harness"} | headers, relay)
        if optional and response.status in (404, 405, 501):
            return {}
        return read_response(
            response.status, response.headers, content, max_tokens, access.secrets, access.proxy
        )

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    async def _exchange(
        self, url: str, data: bytes, headers: dict[str, str], relay: Relay | None
    ) -> tuple[aiohttp.ClientResponse, bytes]:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=_lasting_socket),
            timeout=aiohttp.ClientTimeout(total=self._timeout_s, sock_connect=_CONNECT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        try:
            # A signature covers the URL as it is spelt.
            target = URL(url, encoded=url.isascii() and " " not in url)
            # A redirect would carry the prompt to an endpoint that the user did not name.
            async with self._session.post(
                target, data=data, headers=headers, proxy=self._access.proxy, allow_redirects=False
            ) as response:
                if relay and response.status == 200 and response.content_type == "text/event-stream":
                    return response, await relay.read(response.content.iter_any(), self._access.secrets)
                content = bytearray()
                while chunk := await response.content.readany():
                    content += chunk
                    if len(content) > MAX_REPLY_BYTES:
                        message = f"the reply was longer than {MAX_REPLY_BYTES:,} bytes"
                        raise TransientError(message, "final", billed=True)
                return response, bytes(content)
        except (aiohttp.ClientSSLError, aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError) as error:
            raise ProviderRefusedError(
                f"Cannot connect to {url.partition('?')[0]} ({self._access.redact(str(error))}). "
                "Check `[model] base_url` and the proxy variables; "
                "for a private certificate authority, set SSL_CERT_FILE."
            ) from None
        except (
            aiohttp.ClientConnectorError,
            aiohttp.ConnectionTimeoutError,
            aiohttp.ClientHttpProxyError,
        ) as error:
            raise TransientError(self._access.redact(str(error)), "unreachable") from None
        except TimeoutError:
            raise TransientError(
                f"no reply within {self._timeout_s:g} s (`[model] timeout_s`)", "timeout", billed=True
            ) from None
        except (aiohttp.ClientError, OSError) as error:
            raise TransientError(self._access.redact(f"the connection broke: {error}"), billed=True) from None


def _lasting_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A long reply leaves its connection silent for minutes; routers drop those with no keep-alive."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL"):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), 60)
    return connection

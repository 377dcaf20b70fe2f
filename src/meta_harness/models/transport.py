"""Posts JSON to one endpoint, straight on aiohttp: the vendors' clients cost several times its CPU a call."""

import socket
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import orjson

from meta_harness.core.config.model import ModelConfig
from meta_harness.errors import ProviderRefusedError
from meta_harness.models.dialects.base import load
from meta_harness.models.endpoint import find_key, find_proxy
from meta_harness.models.faults import TransientError, classify

MAX_REPLY_BYTES = 32 * 2**20
_CONNECT_S = 10
_DETAIL_CHARACTERS = 500
# Self-hosted servers take placeholder keys such as "none", which a reply may well contain.
_REAL_KEY_LENGTH = 20
_ERROR_STATUS = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "invalid_prompt": 400,
}


class Transport:
    """Raises InputError at once if the endpoint's key is absent."""

    def __init__(self, config: ModelConfig, url: str, headers: dict[str, str]) -> None:
        self._timeout_s = config.timeout_s
        self._key = find_key(config.provider, config.base_url, config.api_key_env)
        # Looked up once: aiohttp's `trust_env` uses a thread a request, and sends what ~/.netrc holds.
        self._proxy = find_proxy(url)
        self._headers = {"content-type": "application/json", "user-agent": "meta-harness", **headers}
        if self._key:
            self._headers["authorization"] = f"Bearer {self._key}"
        self._session: aiohttp.ClientSession | None = None

    async def post(self, url: str, body: dict[str, Any], max_tokens: int) -> dict[str, Any]:
        response, content = await self._exchange(url, orjson.dumps(body))
        if self._key and len(self._key) >= _REAL_KEY_LENGTH:
            content = content.replace(self._key.encode(), b"[hidden]")
        try:
            payload = load(content, orjson)
        except ValueError:
            payload = None
        status, error = response.status, _error_in(payload)
        if status == 200 and error is None:
            if isinstance(payload, dict):
                return payload
            raise TransientError("the reply was not a JSON object", billed=True)
        detail = content.decode(errors="replace") if error is None else _describe(error)
        fault = classify(
            _status_of(error) if status == 200 else status, self._clean(detail), response.headers, max_tokens
        )
        if status == 200 and isinstance(fault, TransientError) and fault.kind != "rate_limit":
            fault.billed = True
        raise fault

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    async def _exchange(self, url: str, data: bytes) -> tuple[aiohttp.ClientResponse, bytes]:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=_lasting_socket),
            timeout=aiohttp.ClientTimeout(total=self._timeout_s, sock_connect=_CONNECT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        try:
            # A redirect would carry the prompt to an endpoint that the user did not name.
            async with self._session.post(
                url, data=data, headers=self._headers, proxy=self._proxy, allow_redirects=False
            ) as response:
                content = bytearray()
                while chunk := await response.content.readany():
                    content += chunk
                    if len(content) > MAX_REPLY_BYTES:
                        message = f"the reply was longer than {MAX_REPLY_BYTES:,} bytes"
                        raise TransientError(message, "final", billed=True)
                return response, bytes(content)
        except (aiohttp.ClientSSLError, aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError) as error:
            raise ProviderRefusedError(
                f"Cannot connect to {url} ({self._clean(str(error))}). Check `[model] base_url` "
                "and the proxy variables; for a private certificate authority, set SSL_CERT_FILE."
            ) from None
        except (
            aiohttp.ClientConnectorError,
            aiohttp.ConnectionTimeoutError,
            aiohttp.ClientHttpProxyError,
        ) as error:
            raise TransientError(self._clean(str(error)), "unreachable") from None
        except TimeoutError:
            raise TransientError(
                f"no reply within {self._timeout_s:g} s (`[model] timeout_s`)", "timeout", billed=True
            ) from None
        except (aiohttp.ClientError, OSError) as error:
            raise TransientError(self._clean(f"the connection broke: {error}"), billed=True) from None

    def _clean(self, text: str) -> str:
        """The text on one printable line, short, and without secrets."""
        for secret in (self._key, urlsplit(self._proxy or "").password):
            if secret:
                text = text.replace(secret, "[hidden]")
        printable = "".join(each if each.isprintable() else " " for each in text[:_DETAIL_CHARACTERS])
        return " ".join(printable.split())


def _lasting_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A long reply leaves its connection silent for minutes; routers drop those with no keep-alive."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL"):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), 60)
    return connection


def _error_in(payload: Any) -> dict[str, Any] | None:
    """The error that a body reports. Routers put one in a 200, or in its choice, when generation fails."""
    match payload:
        case {"error": dict(error)} | {"choices": [{"error": dict(error)}, *_]} if error:
            return error
        case {"error": str(message)} if message:
            return {"message": message}
        case {"object": "error"}:
            return dict(payload)
    return None


def _status_of(error: dict[str, Any] | None) -> int:
    code, kind = (error or {}).get("code"), (error or {}).get("type")
    if str(code).isdecimal() and 400 <= int(str(code)) < 600:
        return int(str(code))
    return _ERROR_STATUS.get(str(code)) or _ERROR_STATUS.get(str(kind), 500)


def _describe(error: dict[str, Any]) -> str:
    parts = [error.get(field) for field in ("type", "code", "param", "message")]
    if isinstance(error.get("details"), dict):
        parts.insert(1, error["details"].get("error_code"))
    if isinstance(error.get("metadata"), dict):
        parts.append(error["metadata"].get("raw"))
    return ": ".join(dict.fromkeys(part for part in parts if part and isinstance(part, str)))

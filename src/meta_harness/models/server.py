"""The gateway's address on loopback, for programs with their own client. It knows callers by their keys."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self, cast

import orjson
from aiohttp import web
from aiohttp.http import StreamWriter

from meta_harness.errors import RequestError
from meta_harness.harness.wire import CALLER_PREFIX, MAX_MESSAGE_BYTES
from meta_harness.models.forwarding import error_response, stream_response

Handler = Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]
"""From a request's `method`, `path`, `headers` and `body` to a response's `status`, `headers` and `body`."""

_KEY_HEADERS = ("authorization", "x-api-key", "api-key")
_TOOLS_PATH = "/tools"


class GatewayServer:
    """A caller's key is made up here, so no program ever holds a real one."""

    def __init__(self) -> None:
        self._handlers: dict[str, tuple[Handler, bool]] = {}
        self._callers: dict[asyncio.BaseTransport, str] = {}

    async def __aenter__(self) -> Self:
        self._http = web.Server(self._answer, access_log=None, handler_cancellation=True)
        self._listener = await asyncio.get_running_loop().create_server(
            lambda: _Connection(self._http(), self._callers), "127.0.0.1", 0, backlog=1024
        )
        self.port: int = self._listener.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_: object) -> None:
        self._listener.close()
        self._http.pre_shutdown()
        await self._http.shutdown(0.01)

    @contextmanager
    def caller(self, handler: Handler, *, streams: bool = False) -> Iterator[str]:
        """Yields a key, whose requests go to the handler until the block ends.

        If `streams`, each request also has `send`, which writes events ahead of the response. The response
        then ends that stream, or breaks it if it is an error.
        """
        key = f"sk-meta-harness-{secrets.token_hex(16)}"
        self._handlers[key] = handler, streams
        try:
            yield key
        finally:
            del self._handlers[key]

    def variables(self, key: str, port: int | None = None) -> dict[str, str]:
        """The environment in which the usual clients find the gateway, or a relay to it on `port`."""
        url = f"http://127.0.0.1:{port or self.port}"
        return {
            **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{url}/v1"),
            **dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"), url),
            **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), key),
            "META_HARNESS_TOOLS_URL": url + _TOOLS_PATH,
        }

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        headers = {name.lower(): value for name, value in request.headers.items()}
        keys = [headers.pop(name, "").removeprefix("Bearer ") for name in _KEY_HEADERS]
        if request.transport in self._callers:
            keys = [self._callers[request.transport]]
        handler, streams = next((self._handlers[key] for key in keys if key in self._handlers), (None, False))
        if handler is None:
            return _error(401, "Send the key that OPENAI_API_KEY or ANTHROPIC_API_KEY holds.")
        stream = _Stream(request)
        try:
            body = await request.clone(client_max_size=MAX_MESSAGE_BYTES).read()
            asked: dict[str, Any] = {"method": request.method, "path": request.path_qs, "headers": headers}
            if streams:
                asked["send"] = stream.send
            answer = await handler({**asked, "body": body.decode(errors="replace")})
        except web.HTTPRequestEntityTooLarge:
            return _error(413, f"A request has at most {MAX_MESSAGE_BYTES:,} bytes.")
        except RequestError as error:
            answer = error_response(400, str(error), error.kind)
        return await stream.end(answer)


class _EventResponse(web.StreamResponse):
    # The headers then leave with the first token, which spares it a packet's wait.
    _send_headers_immediately = False


class _Stream:
    """A response that may begin before its handler returns."""

    def __init__(self, request: web.BaseRequest) -> None:
        self._request: web.BaseRequest | None = request
        self._response: web.StreamResponse | None = None

    async def send(self, events: bytes) -> None:
        if (request := self._request) is not None:
            with suppress(ConnectionError):
                if self._response is None:
                    self._response = _EventResponse(headers=stream_response("")["headers"])
                    await self._response.prepare(request)
                # A client that reads slowly must not hold up the model's call until that times out.
                await cast(StreamWriter, request.writer).write(events, drain=False)

    async def end(self, answer: dict[str, Any]) -> web.StreamResponse:
        request, self._request = self._request, None
        if self._response is None:
            return _response(answer)
        if answer["status"] == 200:
            with suppress(ConnectionError):
                await self._response.write_eof(answer["body"].encode())
        elif request is not None and request.transport:
            request.transport.abort()
        return self._response


class _Connection(asyncio.Protocol):
    """Reads the caller's key if the connection begins with one, and passes the rest on as HTTP.

    A client that an app built on import holds that moment's key, so a forked trial names itself this way.
    """

    def __init__(self, http: asyncio.Protocol, callers: dict[asyncio.BaseTransport, str]) -> None:
        self._http, self._callers = http, callers
        self._start: bytes | None = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self._http.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        if self._start is not None:
            data = self._start = self._start + data
            if data.startswith(CALLER_PREFIX[: len(data)]):
                line, found, data = data.partition(b"\n")
                if not found and len(line) < 100:
                    return
                self._callers[self._transport] = line.removeprefix(CALLER_PREFIX).decode(errors="replace")
            self._start = None
        if data:
            self._http.data_received(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._callers.pop(self._transport, None)
        self._http.connection_lost(error)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()


def is_for_tools(request: dict[str, Any]) -> bool:
    return f"{request.get('path')}/".startswith((f"{_TOOLS_PATH}/", f"{_TOOLS_PATH}?"))


async def answer_tools(
    request: dict[str, Any], schemas: list[dict[str, Any]], call: Callable[[dict[str, Any]], Awaitable[Any]]
) -> dict[str, Any]:
    """`GET /tools` lists the task's tools, and `POST /tools/NAME` calls one with its body as arguments."""
    name = request["path"].partition("?")[0].removeprefix(_TOOLS_PATH).strip("/")
    try:
        match request.get("method"), name:
            case "GET", "":
                result = schemas
            case "POST", _ if name:
                result = await call({"name": name, "arguments": orjson.loads(request.get("body") or "{}")})
            case _:
                return error_response(405, f"Send GET {_TOOLS_PATH}, or POST {_TOOLS_PATH}/NAME.")
        body = orjson.dumps(result).decode()
    except orjson.JSONDecodeError:
        return error_response(400, "Send the tool's arguments as a JSON object.", "bad_request")
    except RequestError as error:
        return error_response(400, str(error), error.kind)
    return {"status": 200, "headers": {"content-type": "application/json"}, "body": body}


def _response(answer: dict[str, Any]) -> web.Response:
    return web.Response(status=answer["status"], headers=answer["headers"], body=answer["body"].encode())


def _error(status: int, message: str, kind: str | None = None) -> web.Response:
    return _response(error_response(status, message, kind))

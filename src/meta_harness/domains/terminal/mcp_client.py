"""A connection to one of a task's MCP servers. The client runs here, and every byte passes the container.

So a server's command never runs on this machine, and its address means what it does to the agent.
"""

import asyncio
import logging
import shlex
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import anyio
import httpx2
from mcp import Client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.shared.message import SessionMessage

from meta_harness.core.excerpt import Excerpt
from meta_harness.domains.terminal.task import McpServer
from meta_harness.errors import SandboxError

if TYPE_CHECKING:
    from meta_harness.domains.terminal.provision import TaskContainer
    from meta_harness.sandbox.attachment import Attachment

LISTEN_S = 120.0
_HANDSHAKE_S = 120.0
_EXIT_S = 2.0
_MAX_PAGES = 100
_MAX_REPLY_BYTES = 2**26

# Bash opens a connection by itself, and Harbor runs no task that lacks bash.
_RELAY = 'exec 3<>"/dev/tcp/$1/$2" || exit; cat <&3 & cat <&0 >&3 & wait -n; kill $(jobs -p) 2>&-'
_WAIT = 'try() { (: <>"/dev/tcp/$1/$2"); }; try "$@" || until try "$@" 2>/dev/null; do sleep 0.2; done'

# The library logs a traceback for whatever a server gets wrong, which belongs in the trial's trace.
logging.getLogger("mcp").addHandler(logging.NullHandler())
logging.getLogger("mcp").propagate = False


class ServerError(Exception):
    """The server is not there, broke the protocol, or refused a request."""


class Connection:
    """Connects again after a server has gone away. A fault of the container is raised as it is."""

    def __init__(
        self, server: McpServer, headers: Mapping[str, str], container: "TaskContainer", user: str | None
    ) -> None:
        self.server = server
        self._headers, self._container, self._user = dict(headers), container, user
        self._session: asyncio.Task[None] | None = None
        self._client: Client | None = None
        self._opening = asyncio.Lock()
        self._fault: SandboxError | None = None
        self._complaints = Excerpt(600)

    async def list_tools(self) -> list[types.Tool]:
        """Gives a server that is still starting `LISTEN_S` to listen."""
        if self.server.url:
            wait = shlex.join(["bash", "-c", _WAIT, "bash", *_address(self.server.url)])
            result = await self._container.environment.exec(wait, user=self._user, timeout_s=LISTEN_S)
            if result.exit_code:
                said = (result.stdout + result.stderr).strip().partition("\n")[0][:300]
                raise ServerError(f"nothing listens at {self.server.url}: {said}")
        async with self._talking(_HANDSHAKE_S) as client:
            tools: list[types.Tool] = []
            cursor = None
            for _ in range(_MAX_PAGES if client.server_capabilities.tools is not None else 0):
                page = await client.list_tools(cursor=cursor)
                tools += page.tools
                if not (cursor := page.next_cursor):
                    break
            return tools

    async def call(self, name: str, arguments: dict[str, Any], timeout_s: float) -> types.CallToolResult:
        async with self._talking(timeout_s) as client:
            return await client.call_tool(name, arguments)

    async def close(self) -> None:
        session, self._session, self._client = self._session, None, None
        if session:
            session.cancel()
            await asyncio.wait([session])

    def _forget(self) -> None:
        """So that the next call connects again, instead of failing on a connection that has ended."""
        self._client = None

    @asynccontextmanager
    async def _talking(self, timeout_s: float) -> AsyncIterator[Client]:
        try:
            async with asyncio.timeout(timeout_s):
                yield await self._open()
        except TimeoutError:
            raise ServerError(f"no answer within {timeout_s:g} s") from None
        except SandboxError:
            raise
        except Exception as error:
            is_refusal = isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError)
            if not is_refusal:
                await self.close()
            if self._fault:
                raise self._fault from None
            said = "" if is_refusal else self._complaints.text().strip()
            raise ServerError(": ".join(filter(None, [_cause(error), said]))) from None

    async def _open(self) -> Client:
        async with self._opening:
            if not (self._client and self._session and not self._session.done()):
                try:
                    self._client = await self._connect("legacy")
                except MCPError:
                    # The newer negotiation comes second: its first request stalls or ends plain servers.
                    self._client = await self._connect("auto")
            return self._client

    async def _connect(self, mode: str) -> Client:
        await self.close()
        self._complaints = Excerpt(600)
        ready: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self._session = asyncio.create_task(self._hold(mode, ready))
        return await ready

    async def _hold(self, mode: str, ready: "asyncio.Future[Client]") -> None:
        """In a task of its own, since the library must be left by the task that entered it."""
        transport = self._http(self.server.url) if self.server.url else self._stdio()
        try:
            # A server's own schemas are not run here: a pattern in one could take forever.
            async with Client(transport, mode=mode, validate_tool_results=False, cache=None) as client:
                ready.set_result(client)
                await asyncio.Event().wait()
        except Exception as error:
            if not ready.done():
                ready.set_exception(next(_leaves(error)))
        finally:
            if not ready.done():
                ready.set_exception(ServerError("the connection was closed"))

    @asynccontextmanager
    async def _stdio(self) -> AsyncIterator[Any]:
        environment = self._container.environment
        argv = ["sh", "-c", 'cd -- "$0" && exec "$@"', environment.workdir, *self.server.command]
        process = await environment.spawn(argv, user=self._user, env=self._container.env)
        received, incoming = anyio.create_memory_object_stream[SessionMessage]()
        outgoing, sent = anyio.create_memory_object_stream[SessionMessage]()

        async def read() -> None:
            with received, suppress(ValueError, anyio.BrokenResourceError):
                while line := await process.stdout.readline():
                    try:
                        message = types.jsonrpc_message_adapter.validate_json(line, by_name=False)
                    except ValueError:
                        self._complaints.add(line)
                    else:
                        await received.send(SessionMessage(message))
            self._forget()

        async def write() -> None:
            async for each in sent:
                process.write(f"{each.message.model_dump_json(by_alias=True, exclude_unset=True)}\n".encode())

        pumps = [asyncio.create_task(pump) for pump in (read(), write(), self._note_errors(process))]
        try:
            with incoming, outgoing, sent:
                yield incoming, outgoing
        finally:
            try:
                with suppress(OSError):
                    process.close_stdin()
                # A server may save its state as it ends, for the tests to read.
                await asyncio.wait(pumps[-1:], timeout=_EXIT_S)
            finally:
                await _cancel(pumps)

    @asynccontextmanager
    async def _http(self, url: str) -> AsyncIterator[Any]:
        relays: set[asyncio.Task[None]] = set()
        numbers = count()

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            relays.add(relay := asyncio.create_task(self._relay(url, reader, writer)))
            relay.add_done_callback(relays.discard)
            relay.add_done_callback(lambda _: writer.close())
            if self.server.transport == "sse" and next(numbers) == 0:
                # The first connection carries every answer.
                relay.add_done_callback(lambda _: self._forget())

        with tempfile.TemporaryDirectory(prefix="mcp-") as folder:
            listener = await asyncio.start_unix_server(accept, path := f"{folder}/s")
            connect = partial(_http_client, path, self._headers)
            try:
                transport: AbstractAsyncContextManager[Any]
                async with connect() as client:
                    if self.server.transport == "sse":
                        transport = sse_client(url, httpx_client_factory=connect)
                    else:
                        transport = streamable_http_client(url, http_client=client, terminate_on_close=False)
                    async with transport as streams:
                        yield streams
            finally:
                listener.close()
                await _cancel(list(relays))

    async def _relay(self, url: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            argv = ["bash", "-c", _RELAY, "bash", *_address(url)]
            process = await self._container.environment.spawn(argv, user=self._user)
        except SandboxError as error:
            self._fault = error
            return
        unanswered = 0

        async def send() -> None:
            nonlocal unanswered
            while data := await reader.read(2**16):
                unanswered = 0
                process.write(data)

        async def receive() -> None:
            nonlocal unanswered
            while unanswered < _MAX_REPLY_BYTES and (data := await process.stdout.read(2**16)):
                unanswered += len(data)
                writer.write(data)
                await writer.drain()

        pumps = [asyncio.create_task(pump) for pump in (send(), receive(), self._note_errors(process))]
        try:
            await asyncio.wait(pumps[:2], return_when=asyncio.FIRST_COMPLETED)
        finally:
            with suppress(OSError):
                process.close_stdin()
            await _cancel(pumps)

    async def _note_errors(self, process: "Attachment") -> None:
        while data := await process.stderr.read(2**16):
            self._complaints.add(data)


def _http_client(socket: str, own_headers: Mapping[str, str], /, *_: Any, **__: Any) -> httpx2.AsyncClient:
    """Whatever a URL or a redirect says, it connects only to `socket`. The caller keeps the time."""
    return httpx2.AsyncClient(
        transport=httpx2.AsyncHTTPTransport(uds=socket),
        headers={"Accept-Encoding": "identity", **own_headers},
        timeout=None,
        trust_env=False,
    )


def _address(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.hostname or "", str(parts.port or (443 if parts.scheme == "https" else 80))


async def _cancel(tasks: list["asyncio.Task[None]"]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _leaves(error: Exception) -> Iterator[Exception]:
    if isinstance(error, ExceptionGroup):
        for inner in error.exceptions:
            yield from _leaves(inner)
    else:
        yield error


def _cause(error: Exception) -> str:
    first = next(_leaves(error))
    return (str(first) or type(first).__name__)[:1000]

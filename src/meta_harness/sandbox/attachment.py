"""A container's standard streams, which the engine sends as frames over one socket."""

import asyncio
import struct
from collections.abc import Awaitable, Callable
from typing import cast

from meta_harness.sandbox import STREAM_LIMIT

_HEADER = struct.Struct(">BxxxI")
_STDOUT = 1


class _FlowControl(asyncio.ReadTransport):
    """Pauses the socket while either of its two readers is full."""

    def __init__(self, transport: asyncio.Transport) -> None:
        super().__init__()
        self._transport = transport
        self._full_readers = 0

    def pause_reading(self) -> None:
        self._full_readers += 1
        self._transport.pause_reading()

    def resume_reading(self) -> None:
        self._full_readers -= 1
        if not self._full_readers:
            self._transport.resume_reading()


class Attachment(asyncio.Protocol):
    """A `Process` made of an attached socket and a way to ask for the container's exit status."""

    _transport: asyncio.Transport

    def __init__(self, status: Callable[[], Awaitable[int]]) -> None:
        self.stdout = asyncio.StreamReader(STREAM_LIMIT)
        self.stderr = asyncio.StreamReader(STREAM_LIMIT)
        self._ask_status = status
        self._status: int | None = None
        self._unread = bytearray()
        self._ended = asyncio.Event()
        self._stdin_closed = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        flow = _FlowControl(self._transport)
        self.stdout.set_transport(flow)
        self.stderr.set_transport(flow)

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= _HEADER.size:
            stream, size = _HEADER.unpack_from(unread)
            end = _HEADER.size + size
            if len(unread) < end:
                break
            (self.stdout if stream == _STDOUT else self.stderr).feed_data(unread[_HEADER.size : end])
            del unread[:end]

    def eof_received(self) -> None:
        # Closing would wait for input that nobody is left to read.
        self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self.stdout.feed_eof()
        self.stderr.feed_eof()
        self._ended.set()

    def write(self, data: bytes) -> None:
        if not (self._stdin_closed or self._transport.is_closing()):
            self._transport.write(data)

    def close_stdin(self) -> None:
        self._stdin_closed = True
        self._transport.write_eof()

    async def wait(self) -> int:
        await self._ended.wait()
        if self._status is None:
            self._status = await self._ask_status()
        return self._status

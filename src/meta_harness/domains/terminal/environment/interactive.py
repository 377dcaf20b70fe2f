"""A program on a terminal, driven by keys."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Self, cast

from meta_harness.domains.terminal.environment import processes
from meta_harness.domains.terminal.environment.base import MAX_OUTPUT_BYTES, Screen
from meta_harness.domains.terminal.environment.capture import Capture
from meta_harness.domains.terminal.environment.container import ANSWER_TIMEOUT_S, Container
from meta_harness.errors import RequestError

MAX_SCRIPT_BYTES = 100_000
MAX_PENDING_KEY_BYTES = 2**20
# The script holds exported values, and the engine logs a command's arguments but not its variables.
_START = """
stty rows 24 cols 80 2>/dev/null
echo "$$"
exec "$(command -v bash || command -v sh)" -c 'eval "unset _MH_SCRIPT; $_MH_SCRIPT"'
"""


class Interactive(asyncio.Protocol):
    """Made by `Shell.open`."""

    _transport: asyncio.Transport

    def __init__(self, container: Container) -> None:
        self._container = container
        self._session: int | None = None
        self._first_line = b""
        self._unread = Capture(MAX_OUTPUT_BYTES)
        self._arrived = asyncio.Event()
        self._started = asyncio.Event()
        self._running = True

    @classmethod
    async def start(cls, container: Container, script: str, user: str | None, env: Mapping[str, str]) -> Self:
        if len(script.encode(errors="replace")) > MAX_SCRIPT_BYTES:
            raise RequestError(f"The command and the exported variables pass {MAX_SCRIPT_BYTES} bytes")
        argv = ["sh", "-c", _START]
        variables = {"TERM": "xterm", **env, "_MH_SCRIPT": script}
        program = await container.spawn_with(lambda: cls(container), argv, user, variables, tty=True)
        with suppress(TimeoutError):
            await asyncio.wait_for(program._started.wait(), ANSWER_TIMEOUT_S)
        return program

    def send(self, keys: str) -> None:
        r"""Types the keys as they are: "\n" is Enter, "\x03" Ctrl-C, "\x04" Ctrl-D, "\x1b" Escape."""
        data = keys.encode(errors="replace")
        if self._transport.get_write_buffer_size() + len(data) > MAX_PENDING_KEY_BYTES:
            raise RequestError(f"At most {MAX_PENDING_KEY_BYTES} bytes of keys may wait to be read")
        if not self._transport.is_closing():
            self._transport.write(data)

    async def read(self, *, timeout_s: float = 5.0, quiet_s: float = 0.2) -> Screen:
        """Waits for output and then for `quiet_s` of silence, but no longer than `timeout_s` in all."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                if self._running:
                    await self._arrived.wait()
                while self._running:
                    self._arrived.clear()
                    await asyncio.wait_for(self._arrived.wait(), quiet_s)
        self._arrived.clear()
        unread, self._unread = self._unread, Capture(MAX_OUTPUT_BYTES)
        if not self._running:
            await self._container.inspect()
        return Screen(unread.text(), self._running, unread.omitted > 0)

    async def close(self) -> None:
        """Kills the program and all that it started, if it still runs."""
        if self._running and (session := self._session):
            await processes.kill_trees(self._container, lambda found: found.session == session, also=session)
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if not self._started.is_set():
            self._first_line, ended, data = (self._first_line + data).partition(b"\n")
            if not ended and len(self._first_line) < MAX_OUTPUT_BYTES:
                return
            try:
                self._session = int(self._first_line)
            except ValueError:
                data = self._first_line + ended + data
            self._started.set()
        if data:
            self._unread.add(data)
            self._arrived.set()

    def eof_received(self) -> None:
        self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._running = False
        self._started.set()
        self._arrived.set()

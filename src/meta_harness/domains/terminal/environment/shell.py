"""What an agent types into: a shell that keeps its folder and variables, and programs on a terminal."""

import asyncio
import shlex
from collections.abc import Mapping
from contextlib import suppress
from typing import Self, cast

from meta_harness.core.excerpt import Excerpt
from meta_harness.domains.terminal.environment import (
    MAX_OUTPUT_BYTES,
    CommandResult,
    OperationError,
    TerminalOutput,
)
from meta_harness.domains.terminal.environment.channel import (
    ProcessStat,
    ShellChannel,
    ShellStartError,
    ShellState,
    kill_trees,
)
from meta_harness.domains.terminal.environment.container import ANSWER_TIMEOUT_S, Container, to_completion
from meta_harness.errors import RequestError

MAX_SCRIPT_BYTES = 100_000
MAX_PENDING_KEY_BYTES = 2**20
# The script holds exported values, and the engine logs a command's arguments but not its variables.
_START = """
stty rows 24 cols 80 2>/dev/null
echo "$$"
exec "$(command -v bash || command -v sh)" -c 'eval "unset _MH_SCRIPT; $_MH_SCRIPT"'
"""

MAX_COMMAND_BYTES = 2**20
_TIMED_OUT, _NOT_STARTED = 124, 126
_GRACE_S = 5
_UNSET_ALL = 'for _mh in $(compgen -e || export -p); do command unset -v -- "${_mh%%=*}"; done'


class Interactive(asyncio.Protocol):
    """A program on a terminal, driven by keys. Made by `Shell.open`."""

    _transport: asyncio.Transport

    def __init__(self, container: Container) -> None:
        self._container = container
        self._session: int | None = None
        self._first_line = b""
        self._unread = Excerpt(MAX_OUTPUT_BYTES)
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

    async def read(self, *, timeout_s: float = 5.0, quiet_s: float = 0.2) -> TerminalOutput:
        """Waits for output and then for `quiet_s` of silence, but no longer than `timeout_s` in all."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                if self._running:
                    await self._arrived.wait()
                while self._running:
                    self._arrived.clear()
                    await asyncio.wait_for(self._arrived.wait(), quiet_s)
        self._arrived.clear()
        unread, self._unread = self._unread, Excerpt(MAX_OUTPUT_BYTES)
        if not self._running:
            await self._container.inspect()
        return TerminalOutput(unread.text(), self._running, unread.omitted > 0)

    async def close(self) -> None:
        """Kills the program and all that it started, if it still runs."""
        if self._running and (session := self._session):
            await kill_trees(self._container, lambda found: found.session == session, also=session)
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


class Shell:
    """Bash where the image has it, else sh. Commands run one at a time, with no input.

    After a timeout or an `exit`, the next command gets a new shell with the folder and exported variables
    that the last finished command left. Functions, options and unexported variables are lost then.
    """

    def __init__(self, container: Container, user: str | None, cwd: str, env: Mapping[str, str]) -> None:
        self._container = container
        self._user = user
        self._first_cwd = cwd
        self._env = env
        self._channel: ShellChannel | None = None
        self._state: ShellState | None = None
        self._lock = asyncio.Lock()

    async def run(self, command: str, *, timeout_s: float | None = None) -> CommandResult:
        """A timeout or a cancellation kills what this command started, and spares earlier services.

        Raises RequestError for a command with a NUL byte or over MAX_COMMAND_BYTES.
        """
        _check(command)
        async with self._lock:
            try:
                channel = await self._ready()
            except ShellStartError as error:
                return CommandResult("", str(error), _NOT_STARTED)
            channel.listen()
            try:
                async with asyncio.timeout(timeout_s):
                    exit_code = await channel.run(command)
            except TimeoutError:
                await self._interrupt(channel)
                return channel.result(_TIMED_OUT, timed_out=True)
            except asyncio.CancelledError:
                await self._interrupt(channel)
                raise
            self._state = channel.state
            return channel.result(exit_code)

    async def open(self, command: str) -> Interactive:
        """Starts a program on a terminal of its own, with this shell's user, folder and exports."""
        _check(command)
        script = f"{self._restore()}\n{command}"
        return await Interactive.start(self._container, script, self._user, self._env)

    def close(self) -> None:
        """Ends the shell. Its background services keep running, and their output is dropped."""
        if self._channel:
            self._channel.close()
        self._channel = None

    async def _ready(self) -> ShellChannel:
        if self._channel is None or self._channel.closed:
            try:
                self._channel = await ShellChannel.open(self._container, self._user, self._env)
            except OperationError as error:
                # Docker says this in the command's own output, and Podman by refusing the request.
                if "no matching entries" in str(error):
                    raise ShellStartError(str(error)) from error
                raise
        try:
            await self._channel.start_shell(self._restore())
        except BaseException:
            self.close()
            raise
        return self._channel

    def _restore(self) -> str:
        first = f"cd -- {shlex.quote(self._first_cwd)}"
        if self._state is None:
            return f"{first} || exit"
        return (
            f"{{ cd -- {shlex.quote(self._state.cwd)} || {first}; {_UNSET_ALL}\n"
            f"command eval {shlex.quote(self._state.exports)}; export PWD=$(pwd); }} 2>/dev/null"
        )

    async def _interrupt(self, channel: ShellChannel) -> None:
        await to_completion(asyncio.ensure_future(self._kill(channel)))

    async def _kill(self, channel: ShellChannel) -> None:
        state = channel.state
        assert state

        def is_root(found: ProcessStat) -> bool:
            orphan = found.parent == 1 and found.session == state.session
            return (found.started, found.pid) > state.moment and (found.parent == state.pid or orphan)

        # A container too damaged to kill processes in is the command's doing, and no failure of ours.
        with suppress(OperationError, TimeoutError):
            await kill_trees(self._container, is_root, also=state.pid)
            async with asyncio.timeout(_GRACE_S):
                await channel.shell_ended()
            return
        self.close()


def _check(command: str) -> None:
    if "\0" in command or len(command.encode(errors="replace")) > MAX_COMMAND_BYTES:
        raise RequestError(f"A command may hold no NUL byte and at most {MAX_COMMAND_BYTES} bytes")

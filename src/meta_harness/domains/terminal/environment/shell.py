"""A shell whose working folder and exported variables last from one command to the next."""

import asyncio
import shlex
from collections.abc import Mapping
from contextlib import suppress

from meta_harness.domains.terminal.environment import processes
from meta_harness.domains.terminal.environment.base import CommandResult, OperationError
from meta_harness.domains.terminal.environment.channel import ShellChannel, ShellStartError, ShellState
from meta_harness.domains.terminal.environment.container import Container, to_completion
from meta_harness.domains.terminal.environment.interactive import Interactive
from meta_harness.errors import RequestError

MAX_COMMAND_BYTES = 2**20
_TIMED_OUT, _NOT_STARTED = 124, 126
_GRACE_S = 5
_UNSET_ALL = 'for _mh in $(compgen -e || export -p); do command unset -v -- "${_mh%%=*}"; done'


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
        self._turn = asyncio.Lock()

    async def run(self, command: str, *, timeout_s: float | None = None) -> CommandResult:
        """A timeout or a cancellation kills what this command started, and spares earlier services.

        Raises RequestError for a command with a NUL byte or over MAX_COMMAND_BYTES.
        """
        _check(command)
        async with self._turn:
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
            self._channel = await ShellChannel.open(self._container, self._user, self._env)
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

        def is_root(found: processes.ProcessStat) -> bool:
            orphan = found.parent == 1 and found.session == state.session
            return (found.started, found.pid) > state.moment and (found.parent == state.pid or orphan)

        # A container too damaged to run the killer is the command's doing, and no failure of ours.
        with suppress(OperationError, TimeoutError):
            await processes.kill_trees(self._container, is_root, also=state.pid)
            async with asyncio.timeout(_GRACE_S):
                await channel.shell_ended()
            return
        self.close()


def _check(command: str) -> None:
    if "\0" in command or len(command.encode(errors="replace")) > MAX_COMMAND_BYTES:
        raise RequestError(f"A command may hold no NUL byte and at most {MAX_COMMAND_BYTES} bytes")

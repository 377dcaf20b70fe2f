"""Runs commands in a container, and lists and kills its processes, with nothing there but `sh`.

An outer shell holds the streams and runs one inner shell after another, so that services keep their output
when an inner shell exits or is killed. Both write a random mark and a letter between outputs: `S` opens a
report, `E` ends a command, `X` says that the inner shell is gone.
"""

import asyncio
import secrets
import shlex
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple, Self

from meta_harness.core.excerpt import Excerpt
from meta_harness.domains.terminal.environment import MAX_OUTPUT_BYTES, CommandResult, OperationError
from meta_harness.domains.terminal.environment.container import ANSWER_TIMEOUT_S, Container
from meta_harness.sandbox.attachment import Attachment

_MAX_REPORT_BYTES = 2**22
_KILLED = 137
# Lines before the token are the remains of a command that a killed shell had not finished reading.
# The last loop keeps the streams open for as long as some service writes to them.
_OUTER = r"""
exec 8>&1 9>&2 2>/dev/null
inner=$(command -v bash || command -v sh)
while read -r line; do
    [ "$line" = "$1" ] || continue
    (exec "$inner" 2>&9)
    printf '\036%sS%s\036%sX' "$1" $? "$1"
    printf '\036%sX' "$1" >&9
done
in_use() {
    for fd in /proc/[0-9]*/fd/[12]; do
        case $fd in /proc/$$/*) continue;; esac
        if [ "$fd" -ef /proc/$$/fd/8 ] || [ "$fd" -ef /proc/$$/fd/9 ]; then return 0; fi
    done
    return 1
}
while in_use && sleep 2; do :; done
"""
# A service may write to the same stream at any moment. So the report's head is one write, and the exports,
# which take many, come twice.
_STEP = (
    r"command eval {command} </dev/null >&8 2>&9 8>&- 9>&-; "
    r"{{ _mh=$?; IFS= read -r _mu </proc/uptime; IFS= read -r _ml </proc/loadavg; "
    r"""command printf '\036%sS%s\0%s\0%s\0' {token} "$_mh" """
    r'"$$ $PPID ${{_mu%% *}} ${{_ml##* }}" "${{PWD-}}"; '
    r"unset _mh _mu _ml; export -p; command printf '\0'; export -p; "
    r"command printf '\036%sE' {token}; command printf '\036%sE' {token} >&9; }} >&8 2>/dev/null"
    "\n"
)
_REPORT_TRIES = 20
_PRELUDE = '[ -z "${BASH_VERSION-}" ] || shopt -s expand_aliases\n'

_TIMEOUT_S = 60
_MAX_LISTING_BYTES = 2**23
_MAX_ROUNDS = 50
# A process may put a line break in its name.
_LIST = """for f in /proc/[0-9]*/stat; do while read -r l; do printf '%s ' "$l"; done <"$f"; echo; done"""


class ShellStartError(Exception):
    """The container runs, but a shell does not. The message is what the attempt printed."""


class ShellState(NamedTuple):
    """The inner shell, as its last finished command left it."""

    pid: int
    session: int
    cwd: str
    moment: tuple[int, int]
    """Clock ticks and the newest process number. Ticks alone are too coarse, and numbers wrap around."""
    exports: str


class Splitter:
    """Cuts a stream at its marks, wherever the pieces that arrive begin and end."""

    def __init__(self, mark: bytes) -> None:
        self._mark = mark
        self._pending = b""

    def feed(self, data: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Yields data, each with the letter that followed it, or with none."""
        data, start = self._pending + data, 0
        while 0 <= (found := data.find(self._mark, start)) < len(data) - len(self._mark):
            end = found + len(self._mark) + 1
            yield data[start:found], data[end - 1 : end]
            start = end
        cut = data.rfind(self._mark[:1], max(start, len(data) - len(self._mark)))
        if cut < 0 or not self._mark.startswith(data[cut:]):
            cut = len(data)
        self._pending = data[cut:]
        yield data[start:cut], b""


class ShellChannel:
    def __init__(self, container: Container, process: Attachment, token: str) -> None:
        self.state: ShellState | None = None
        self.closed = False
        self._container = container
        self._process = process
        self._token = token
        self._shell_runs = False
        self._changed = asyncio.Event()
        self._letters: dict[str, bytes] = {}
        self._report = b""
        self._output = {name: Excerpt(MAX_OUTPUT_BYTES) for name in ("stdout", "stderr")}
        container.keep(asyncio.create_task(self._pump("stdout", process.stdout)))
        container.keep(asyncio.create_task(self._pump("stderr", process.stderr)))

    @classmethod
    async def open(cls, container: Container, user: str | None, env: Mapping[str, str]) -> Self:
        token = secrets.token_hex(12)
        return cls(container, await container.spawn(["sh", "-c", _OUTER, "sh", token], user, env), token)

    async def start_shell(self, setup: str) -> None:
        """Starts an inner shell unless one runs. Raises ShellStartError."""
        if self._shell_runs:
            return
        self._shell_runs = True
        self._process.write(f"\n{self._token}\n".encode())
        with suppress(TimeoutError):
            async with asyncio.timeout(ANSWER_TIMEOUT_S):
                await self.run(_PRELUDE + setup)
                if self._shell_runs and not self.closed:
                    return
        await self._container.inspect()
        result = self.result(0)
        raise ShellStartError(result.stdout + result.stderr or "No shell could be started")

    def listen(self, limit: int = MAX_OUTPUT_BYTES) -> None:
        """Sets up the next command's output. What services wrote since the last one is dropped."""
        self._output = {name: Excerpt(limit) for name in self._output}

    async def run(self, command: str, tries: int = _REPORT_TRIES) -> int:
        self._letters.clear()
        self._report = b""
        step = _STEP.format(command=shlex.quote(command), token=self._token)
        self._process.write(step.encode(errors="replace"))
        while len(self._letters) < 2 and not self.closed:
            await self._change()
        if len(self._letters) < 2:
            await self._container.inspect()
            return _KILLED
        if b"X" in self._letters.values():
            await self.shell_ended()
        status, *fields = self._report.decode(errors="replace").split("\0", 3)
        if not self._note_state(fields) and self._shell_runs and tries > 1:
            await self.run(":", tries - 1)
        with suppress(ValueError):
            return int(status) % 256
        return _KILLED

    def _note_state(self, fields: list[str]) -> bool:
        """Returns whether the exports came whole. If not, the earlier ones stand."""
        # The command shares its shell with the report, and can spoil it.
        with suppress(ValueError):
            numbers, cwd, twice = fields
            pid, session, ticks, last_pid = map(int, numbers.replace(".", "").split())
            exports, _, again = twice.partition("\0")
            kept = exports if exports == again else self.state.exports if self.state else ""
            self.state = ShellState(pid, session, cwd, (ticks, last_pid), kept)
            return exports == again
        return True

    async def shell_ended(self) -> None:
        while list(self._letters.values()) != [b"X", b"X"] and not self.closed:
            await self._change()

    def result(self, exit_code: int, timed_out: bool = False) -> CommandResult:
        stdout, stderr = self._output.values()
        return CommandResult(
            stdout.text(), stderr.text(), exit_code, timed_out, stdout.omitted + stderr.omitted > 0
        )

    def close(self) -> None:
        self.closed = True
        with suppress(OSError):
            self._process.close_stdin()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _pump(self, name: str, stream: asyncio.StreamReader) -> None:
        splitter = Splitter(f"\x1e{self._token}".encode())
        report: bytearray | None = None
        while chunk := await stream.read(2**18):
            for data, letter in splitter.feed(chunk):
                if report is not None:
                    report += data[: _MAX_REPORT_BYTES - len(report)]
                else:
                    self._output[name].add(data)
                if letter == b"S":
                    report = bytearray()
                elif letter:
                    if report is not None:
                        self._report, report = bytes(report), None
                    self._letters[name] = letter
                    self._shell_runs &= letter != b"X"
                    self._changed.set()
        self.closed = True
        self._changed.set()


class ProcessStat(NamedTuple):
    pid: int
    name: str
    parent: int
    session: int
    started: int
    """Clock ticks since boot."""


@asynccontextmanager
async def _root_shell(container: Container) -> AsyncIterator[ShellChannel]:
    channel = await ShellChannel.open(container, "0", {})
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            await channel.start_shell(":")
            yield channel
    except (ShellStartError, TimeoutError) as error:
        await container.inspect()
        raise OperationError(f"The container's processes could not be reached: {error!r}") from error
    finally:
        channel.close()


async def _list(channel: ShellChannel) -> list[ProcessStat]:
    channel.listen(_MAX_LISTING_BYTES)
    if await channel.run(_LIST):
        raise ShellStartError("the shell that listed them was killed")
    assert channel.state
    found = (_parse(line) for line in channel.result(0).stdout.split("\n"))
    return [process for process in found if process and process.session != channel.state.session]


def _parse(line: str) -> ProcessStat | None:
    """One line of /proc/PID/stat, laid out as proc(5) says. None for what has ended."""
    head, _, rest = line.rpartition(")")
    pid, _, name = head.partition(" (")
    fields = rest.split()
    with suppress(ValueError, IndexError):
        # A process whose first thread has ended looks dead while its other threads run.
        if fields[0] not in "ZX" or int(fields[17]) > 1:
            return ProcessStat(int(pid), name, int(fields[1]), int(fields[3]), int(fields[19]))
    return None


async def _signal(channel: ShellChannel, name: str, pids: Iterable[int]) -> None:
    await channel.run(f"kill -{name} {' '.join(map(str, pids))}")


async def kill_trees(container: Container, is_root: Callable[[ProcessStat], bool], also: int) -> None:
    """Kills the roots, all below them, and `also`. They are paused first, so that none orphans a child."""
    async with _root_shell(container) as channel:
        paused: set[int] = set()
        fresh = {also}
        for _ in range(_MAX_ROUNDS):
            await _signal(channel, "STOP", fresh)
            paused |= fresh
            if not (fresh := _trees(await _list(channel), is_root) - paused):
                break
        await _signal(channel, "KILL", paused | fresh)


def _trees(processes: list[ProcessStat], is_root: Callable[[ProcessStat], bool]) -> set[int]:
    children = defaultdict(list)
    for process in processes:
        children[process.parent].append(process.pid)
    found = [process.pid for process in processes if is_root(process)]
    for pid in found:
        found += children.pop(pid, ())
    return set(found)

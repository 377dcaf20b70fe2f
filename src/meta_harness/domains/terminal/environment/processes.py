"""Lists and kills a container's processes, as root and with nothing but a shell's built-in commands."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from meta_harness.domains.terminal.environment.base import OperationError
from meta_harness.domains.terminal.environment.channel import ShellChannel, ShellStartError
from meta_harness.domains.terminal.environment.container import Container

_TIMEOUT_S = 60
_MAX_LISTING_BYTES = 2**23
_MAX_ROUNDS = 50
# A process may put a line break in its name.
_LIST = """for f in /proc/[0-9]*/stat; do while read -r l; do printf '%s ' "$l"; done <"$f"; echo; done"""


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

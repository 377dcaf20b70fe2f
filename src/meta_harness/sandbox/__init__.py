"""Confinement for untrusted code: what every sandbox offers, and how one is chosen."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from ipaddress import IPv4Address
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from meta_harness.core.config.search import SandboxConfig
from meta_harness.errors import SandboxError

if TYPE_CHECKING:
    import asyncio

MAX_TASKS = 1024
"""Processes and threads in one sandbox."""
STREAM_LIMIT = 2**24
"""Bytes in the longest line of a `Process` stream. At twice this, unread output blocks the program."""


_HOST = re.compile(r"([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}\.?")
_ASKED = "chosen in the settings"


@dataclass(frozen=True)
class Command:
    """A program to confine. It sees the system's programs, a private `$TMPDIR`, and only what is named here.

    Granted paths appear inside under the same absolute path.
    """

    argv: tuple[str, ...]
    cwd: Path | None = None
    """Default: the private temporary folder."""
    env: Mapping[str, str] = field(default_factory=dict)
    readable: tuple[Path, ...] = ()
    writable: tuple[Path, ...] = ()
    network: bool = False
    hosts: tuple[str, ...] = ()
    """Without `network`, the `HOST:PORT` that it may connect to. 127.0.0.1 is the host's own loopback."""

    def destinations(self) -> list[tuple[str, int]]:
        """Each host and port that it is limited to, with `localhost` as an address. Empty with `network`."""
        found = set()
        for entry in () if self.network else self.hosts:
            host, _, port = entry.lower().rpartition(":")
            if not (_HOST.fullmatch(host) and port.isdecimal() and 0 < int(port) < 2**16):
                raise SandboxError(f"{entry!r} is not a host and a port. Write it like db.example.com:5432.")
            found.add(("127.0.0.1" if host == "localhost" else host, int(port)))
        return sorted(found)

    def environment(self, temporary: str) -> dict[str, str]:
        """Its variables, given its private temporary folder."""
        return {"HOME": temporary, "TMPDIR": temporary, "LANG": "C.UTF-8", **self.env}


class Process(Protocol):
    """A confined program while it runs."""

    stdout: asyncio.StreamReader
    stderr: asyncio.StreamReader

    def write(self, data: bytes) -> None:
        """Queues bytes for its standard input. Does nothing once it has ended."""

    def close_stdin(self) -> None: ...

    async def wait(self) -> int:
        """Its exit status; 128 plus the number where a signal ended it, and 127 if it could not be found."""


class Sandbox(Protocol):
    """A way to confine programs."""

    name: str
    description: str
    """Which sandbox was taken and why, to show to the user."""
    image_id: str | None
    """The image that its programs come from, unless they are this machine's."""
    python: str
    """The interpreter to name in `argv`."""

    def spawn(self, command: Command) -> AbstractAsyncContextManager[Process]:
        """Starts the program. Leaving the context, or the host's death, ends it and all its descendants.

        Raises SandboxError if it cannot be started confined.
        """


def is_name(host: str) -> bool:
    """Whether it has to be resolved, as an IPv4 address does not."""
    try:
        IPv4Address(host)
    except ValueError:
        return True
    return False


def check_grants(command: Command, hidden: Sequence[Path]) -> None:
    """Refuses a grant that is missing, or is one of the resolved `hidden` paths."""
    for path in (*command.readable, *command.writable):
        if not path.exists():
            raise SandboxError(f"{path} cannot be given to the sandbox: it does not exist. Create it first.")
        if path.resolve() in hidden:
            raise SandboxError(
                f"{path} cannot be given to the sandbox: it is the workspace or a dataset. Name another path."
            )


def hidden_below(root: Path, hidden: Iterable[Path]) -> list[Path]:
    """The outermost of the hidden paths that lie strictly inside `root`."""
    depth = len(root.parts)
    inside = {path for path in hidden if len(path.parts) > depth and path.parts[:depth] == root.parts}
    return sorted(path for path in inside if inside.isdisjoint(path.parents))


def paths_without_hidden(root: Path, hidden: Sequence[Path]) -> Iterator[Path]:
    """Paths that together cover the resolved `root`, less whatever is hidden inside it."""
    inside = hidden_below(root, hidden)
    if not inside:
        yield root
        return
    try:
        children = list(root.iterdir())
    except (PermissionError, FileNotFoundError, NotADirectoryError):
        return
    for child in children:
        # Landlock checks a link's target, so the link needs no grant of its own.
        if child not in inside and not child.is_symlink():
            yield from paths_without_hidden(child, inside)


def open_sandbox(config: SandboxConfig, *, owner: Path, hidden: Sequence[Path]) -> Sandbox:
    """A sandbox for the workspace `owner`. It needs no closing. May block while Docker pulls the image.

    No program can read the `hidden` paths, except for what its Command grants strictly inside one of them.
    Raises SandboxError if code cannot be confined as asked.
    """
    from meta_harness.sandbox.local import LocalSandbox

    if config.kind == "local":
        return LocalSandbox(config, hidden, _ASKED)
    try:
        return _open_docker(config, owner, hidden)
    except SandboxError as error:
        if config.kind == "docker":
            raise SandboxError(
                f'The Docker sandbox cannot be used: {error}. Mend that, or set kind = "auto" in [sandbox].'
            ) from error
        obstacle = str(error)
    try:
        return LocalSandbox(config, hidden, obstacle)
    except SandboxError as error:
        raise SandboxError(f"Candidates cannot be confined here: {obstacle}. {error}") from error


def _open_docker(config: SandboxConfig, owner: Path, hidden: Sequence[Path]) -> Sandbox:
    from meta_harness.sandbox.endpoint import engine_socket

    socket = engine_socket()
    # Only now, since Docker's client is slow to load.
    from meta_harness.sandbox.docker import DockerSandbox

    reason = _ASKED if config.kind == "docker" else "an engine answers and holds the image"
    return DockerSandbox(config, socket, owner, hidden, reason)

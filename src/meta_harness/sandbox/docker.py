"""Confinement in a container, one for each program."""

import asyncio
import json
import os
import socket
import stat
import subprocess
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from ipaddress import IPv4Address
from itertools import chain
from pathlib import Path

from docker.errors import DockerException
from docker.types import Mount, Ulimit

from meta_harness.core.config.search import SandboxConfig
from meta_harness.errors import SandboxError
from meta_harness.sandbox import MAX_TASKS, Command, Process, check_grants, hidden_below, is_name, tunnel
from meta_harness.sandbox.attachment import Attachment
from meta_harness.sandbox.engine import DockerEngine, failing_as, require_image

_TEMPORARY = "/scratch"
_NOBODY = 65534
_KILLED = 137
_HOSTNAME = "sandbox"
_NAMED = IPv4Address("127.77.0.1")
"""The first of the addresses that named hosts have inside."""
_FORWARDER_BYTES = 2**30
_LOCKED_DOWN = {
    "read_only": True,
    "pids_limit": MAX_TASKS,
    "ulimits": [Ulimit(name="core", soft=0, hard=0)],
    "cap_drop": ["ALL"],
    "security_opt": ["no-new-privileges"],
    "ipc_mode": "private",
    "init": True,
}


class DockerSandbox:
    """Raises SandboxError unless the engine answers and holds the image, or can pull it."""

    name = "docker"
    python = "python3"

    def __init__(
        self, config: SandboxConfig, socket: Path, owner: Path, hidden: Sequence[Path], reason: str
    ) -> None:
        self.description = f"docker ({config.image}): {reason}"
        self._config = config
        self._owner = owner.resolve()
        self._hidden = [path.resolve() for path in (*hidden, socket)]
        self._engine = DockerEngine(socket)
        if self._engine.is_podman:
            # There the sandbox cannot start, nor be sure to tell a stop from outside from a crash.
            raise SandboxError("the engine is Podman, which is used only for terminal tasks")
        self._engine.remove_orphans()
        # By id, so that a run keeps to one image even if its name is given to another meanwhile.
        self._image = require_image(self._engine, config.image)
        self.image_id: str | None = self._image

    @asynccontextmanager
    async def spawn(self, command: Command) -> AsyncIterator[Process]:
        check_grants(command, self._hidden)
        name = f"meta-harness-{uuid.uuid4().hex}"
        async with AsyncExitStack() as stack:
            network = "bridge" if command.network else "none"
            if destinations := command.destinations():
                network = await stack.enter_async_context(self._forwarder(name, destinations))
            async with self._container(name, partial(self._create, name, command, network)) as process:
                yield process

    @asynccontextmanager
    async def _forwarder(self, program: str, destinations: list[tuple[str, int]]) -> AsyncIterator[str]:
        """The network mode that puts the container `program` where only the destinations answer.

        The forwarder has a container of its own, out of reach of the program's signals and use of memory.
        """
        name = f"{program}-forwarder"

        async def carry(forwarder: Process) -> None:
            try:
                await tunnel.Tunnel(forwarder.write, destinations).run(forwarder.stdout)
            finally:
                if not ending:
                    # This makes its `wait` raise: going on without connections would look like its own fault.
                    with suppress(DockerException, OSError):
                        await asyncio.to_thread(self._engine.api.kill, program)

        ending = False
        async with self._container(name, partial(self._create_forwarder, name, destinations)) as forwarder:
            if await forwarder.stdout.readline() != tunnel.READY:
                reason = (await forwarder.stderr.read()).decode(errors="replace").strip().rpartition("\n")[2]
                raise SandboxError(f"The Docker sandbox could not forward connections to its hosts: {reason}")
            carrying = asyncio.create_task(carry(forwarder))
            try:
                yield f"container:{name}"
            finally:
                ending = True
                carrying.cancel()
                await asyncio.wait([carrying])

    @asynccontextmanager
    async def _container(self, name: str, create: Callable[[], None]) -> AsyncIterator[Process]:
        loop = asyncio.get_running_loop()
        removed = False

        async def status() -> int:
            return _KILLED if removed else await asyncio.to_thread(self._wait, name)

        with self._engine.reaper(name) as reaper:
            starting = loop.run_in_executor(None, self._start, name, create)
            transport = None
            try:
                attached = await asyncio.shield(starting)
                transport, process = await loop.create_unix_connection(
                    partial(Attachment, status), sock=attached
                )
                yield process
            finally:
                removed = True
                # A cancelled start goes on in its thread, and must finish before the removal.
                await asyncio.wait([starting])
                if transport:
                    transport.abort()
                elif not starting.exception():
                    starting.result().close()
                await asyncio.to_thread(self._remove, name, reaper)

    def _start(self, name: str, create: Callable[[], None]) -> socket.socket:
        with failing_as("Docker could not start the sandbox. Check the engine with `docker info`"):
            create()
            with self._engine.attach(name) as attached:
                self._engine.api.start(name)
                return attached.dup()

    def _create(self, name: str, command: Command, network: str) -> None:
        user, group = self._user(command)
        memory_bytes = self._config.memory_mb * 2**20
        mounts, masks = self._mounts(command)
        host = {
            **_LOCKED_DOWN,
            "network_mode": network,
            "mounts": mounts,
            "tmpfs": {_TEMPORARY: f"exec,uid={user},size={memory_bytes}", **dict.fromkeys(masks, "ro")},
            "mem_limit": memory_bytes,
            "memswap_limit": memory_bytes,
        }
        self._engine.create(
            self._image,
            name,
            self._owner,
            host,
            entrypoint=list(command.argv),
            working_dir=str(command.cwd.absolute()) if command.cwd else _TEMPORARY,
            environment=command.environment(_TEMPORARY),
            user=f"{user}:{group}",
            # A container that joins another's network takes its host name and /etc/hosts.
            hostname=None if network.startswith("container:") else _HOSTNAME,
            stdin_open=True,
        )

    def _create_forwarder(self, name: str, destinations: list[tuple[str, int]]) -> None:
        hosts = {host for host, _ in destinations}
        names = {host: str(_NAMED + n) for n, host in enumerate(sorted(filter(is_name, hosts)))}
        foreign = sorted(host for host in hosts - names.keys() if not host.startswith(("127.", "0.")))
        listeners = [(names.get(host, host), port) for host, port in destinations]
        host = {
            **_LOCKED_DOWN,
            "network_mode": "none",
            "extra_hosts": names,
            "cap_add": ["NET_BIND_SERVICE", *(["NET_ADMIN"] if foreign else [])],
            "mem_limit": _FORWARDER_BYTES,
            "memswap_limit": _FORWARDER_BYTES,
        }
        source = Path(tunnel.__file__).read_text()
        self._engine.create(
            self._image,
            name,
            self._owner,
            host,
            entrypoint=[self.python, "-I", "-S", "-c", source, json.dumps([listeners, foreign])],
            user="0:0",
            hostname=_HOSTNAME,
            stdin_open=True,
        )

    def _mounts(self, command: Command) -> tuple[list[Mount], list[str]]:
        """The bind mounts, and the hidden folders inside them to cover with empty ones."""
        mounts, masks = [], []
        for path in dict.fromkeys((*command.readable, *command.writable)):
            source, target = path.resolve(), Path(os.path.abspath(path))
            mounts.append(Mount(str(target), str(source), "bind", read_only=path not in command.writable))
            for secret in hidden_below(source, self._hidden):
                inside = str(target / secret.relative_to(source))
                if secret.is_dir():
                    masks.append(inside)
                elif secret.exists():
                    mounts.append(Mount(inside, os.devnull, "bind", read_only=True))
        return list({mount["Target"]: mount for mount in mounts}.values()), masks

    def _user(self, command: Command) -> tuple[int, int]:
        """The host's user, who can use the granted paths. For root, `nobody` if the paths allow that."""
        if os.getuid() and not self._engine.rootless:
            return os.getuid(), os.getgid()
        needs_owner = command.writable or not all(map(_is_public, command.readable))
        return (0, 0) if needs_owner else (_NOBODY, _NOBODY)

    def _wait(self, name: str) -> int:
        with failing_as("Docker lost the sandbox. Check the engine with `docker info`"):
            status = int(self._engine.api.wait(name, timeout=self._engine.api.timeout)["StatusCode"])
            # The status alone is the same as after running out of memory.
            if status and self._engine.was_signalled(name):
                raise SandboxError("The sandbox's container was stopped from outside. Run again to go on.")
            return status

    def _remove(self, name: str, reaper: subprocess.Popen[bytes]) -> None:
        with failing_as("Docker could not remove the sandbox. Check the engine with `docker info`"):
            self._engine.remove(name, reaper)


def _is_public(root: Path) -> bool:
    # An image has a /root of its own, which only root may enter.
    if root.is_relative_to("/root"):
        return False
    modes = (path.lstat().st_mode for path in chain([root.resolve()], root.rglob("*")))
    return all(mode & stat.S_IROTH and (mode & stat.S_IXOTH or not stat.S_ISDIR(mode)) for mode in modes)

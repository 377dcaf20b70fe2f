"""The task's container of one trial, and its firewall sidecar."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from docker.types import Mount

from meta_harness.domains.terminal.environment import (
    MAX_DOWNLOAD_BYTES,
    CommandResult,
    ContainerLostError,
    Download,
    OperationError,
    Spec,
    StartError,
)
from meta_harness.domains.terminal.environment.container import (
    ANSWER_TIMEOUT_S,
    Container,
    checked,
    download,
    is_folder,
    make_folders,
    restore,
    save,
    to_completion,
    together,
    upload,
)
from meta_harness.domains.terminal.environment.disk import DiskLimit
from meta_harness.domains.terminal.environment.shell import Shell
from meta_harness.domains.terminal.task import NetworkPolicy
from meta_harness.errors import SandboxError
from meta_harness.sandbox.attachment import Attachment

_FIREWALL_SETTINGS = {
    "cap_drop": ["ALL"],
    "cap_add": ["NET_ADMIN", "NET_BIND_SERVICE"],
    "security_opt": ["no-new-privileges"],
    "mem_limit": 2**27,
    "pids_limit": 64,
}

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
MAX_PROCESSES = 4096
# As process 1 the shell reaps orphans and outlives `pkill sleep` and `kill -9 -1`.
IDLE = ["sh", "-c", "trap '' HUP INT QUIT TERM; while :; do sleep infinity; [ $? -gt 128 ] || exit; done"]


class FirewallSidecar:
    """Owns a trial's network and its firewall. The task joins that network, but cannot change it."""

    _process: Attachment

    def __init__(self, container: Container, image: str, outside: str | None) -> None:
        self.name = container.name
        self.outside = outside
        self._container = container
        self._image = image
        self._lock = asyncio.Lock()
        self._serial = 0

    async def start(
        self,
        policy: NetworkPolicy,
        inside: Mapping[str, Mapping[str, Any]] | None = None,
        host: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        """`inside` names the networks of a Compose project to join, each with any fixed addresses."""
        container, api, inside = self._container, self._container.api, dict(inside or {})
        first = self.outside or next(iter(inside), "none")
        if first in inside:
            endpoint = api.create_endpoint_config(**inside.pop(first))
            settings["networking_config"] = {"EndpointsConfig": {first: endpoint}}
        await container.create(
            self._image,
            {**(host or {}), **_FIREWALL_SETTINGS, "network_mode": first},
            entrypoint=[*helper_program("firewall"), "eth0" if self.outside else ""],
            working_dir="/",
            user="0",
            stdin_open=True,
            **settings,
        )
        self._process = await container.attach()
        await container.start()
        await self.apply(policy)
        # Only now, since the engine then hides the outside's name servers behind its own.
        for network, addresses in inside.items():
            await container.starting(
                partial(api.connect_container_to_network, self.name, network, **addresses)
            )

    async def inspect(self) -> dict[str, Any]:
        return await self._container.inspect()

    async def apply(self, policy: NetworkPolicy) -> None:
        await self._ask("apply", policy.mode, policy.allowed_hosts)

    async def join(self, peers: Mapping[str, Sequence[str]], name_servers: Sequence[str]) -> None:
        """Lets a project's services through under any policy. `peers` has the addresses of each name."""
        await self._ask("join", peers, name_servers)

    async def _ask(self, *request: object) -> None:
        async with self._lock:
            # The number tells this answer from one that a cancelled call left unread.
            self._serial += 1
            self._process.write(f"{json.dumps([self._serial, *request])}\n".encode())
            message = "no answer"
            with suppress(TimeoutError):
                async with asyncio.timeout(ANSWER_TIMEOUT_S):
                    while line := await self._process.stdout.readline():
                        if int(line) == self._serial:
                            return
                    message = (await self._process.stderr.read()).decode(errors="replace").strip()
        last_line = message.rpartition("\n")[2] or "its helper container has stopped"
        await self._container.check_engine()
        raise OperationError(f"The firewall could not be set: {last_line}")

    async def stop(self) -> None:
        await self._container.remove()


def limits(spec: Spec) -> dict[str, Any]:
    """The engine's settings for any container in which an agent's code may run."""
    memory_bytes = spec.memory_mb and spec.memory_mb * 2**20
    return {
        "nano_cpus": spec.cpus and round(spec.cpus * 1e9),
        "mem_limit": memory_bytes,
        "memswap_limit": memory_bytes,
        "pids_limit": MAX_PROCESSES,
        # Raw sockets would pass beneath the firewall.
        "cap_drop": ["NET_RAW"],
    }


class Environment:
    """Any method may raise ContainerLostError or EngineLostError. A command that fails raises nothing."""

    def __init__(
        self,
        spec: Spec,
        container: Container,
        firewall: FirewallSidecar | None,
        route: bool,
        disk: DiskLimit | None = None,
    ) -> None:
        self.name = container.name
        self.route = route
        """False where the engine has no outside, so that even `public` reaches nothing."""
        self.network = spec.network
        self.workdir = "/"
        """Where commands start, known after `start`."""
        self.spec = spec
        self._container = container
        self._firewall = firewall
        self._disk = disk

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._stop_after(error)

    async def start(self) -> None:
        """Starts the image's ENTRYPOINT with an idle command. On StartError, or any other, leaves nothing."""
        try:
            await self._start()
        except BaseException as error:
            await self._stop_after(error)
            raise
        if self._disk:
            self._disk.watch()

    async def _start(self) -> None:
        spec = self.spec
        if self._firewall:
            await self._firewall.start(spec.network)
        host = {
            **limits(spec),
            **(self._disk.settings if self._disk else {}),
            "network_mode": f"container:{self._firewall.name}" if self._firewall else "none",
            "ipc_mode": "shareable",
            "mounts": [Mount(at, str(path), "bind", read_only=True) for at, path in spec.mounts.items()],
        }
        await self._container.create(
            spec.image,
            host,
            command=IDLE,
            working_dir=spec.workdir,
            environment=checked(spec.env),
            # Without a name that resolves, programs that look up their own host fail or stall.
            hostname=None if self._firewall else "localhost",
        )
        await self._container.start()
        try:
            self.workdir = (await self.config())["WorkingDir"] or "/"
        except ContainerLostError as error:
            raise StartError(f"{error} at once. Its ENTRYPOINT must run its arguments, or stay") from None

    async def stop(self) -> None:
        """Removes everything, even when cancelled meanwhile. May be called at any time, and again."""
        await to_completion(asyncio.ensure_future(self._remove()))

    async def _remove(self) -> None:
        helpers = (helper.stop() for helper in (self._disk, self._firewall) if helper)
        await together(*helpers, self._container.remove())

    async def _stop_after(self, first: BaseException | None) -> None:
        try:
            await self.stop()
        except SandboxError as error:
            if first is None:
                raise
            first.add_note(f"The clean-up failed too: {error}")

    async def check(self) -> None:
        """Returns only if the container is running, and within its disk limit."""
        if self._disk:
            await self._disk.check()
        await self._container.inspect()

    async def config(self) -> dict[str, Any]:
        """The running container's settings, with those that come from its image."""
        return dict((await self._container.inspect())["Config"])

    def shell(
        self, *, user: str | None = None, cwd: str | None = None, env: Mapping[str, str] | None = None
    ) -> Shell:
        """A persistent shell. It starts with its first command, and ends with the container at the latest."""
        return Shell(self._container, user, cwd or self.workdir, env or {})

    async def exec(
        self,
        command: str,
        *,
        user: str | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout_s: float | None = None,
    ) -> CommandResult:
        """`Shell.run` in a shell of its own. What the command leaves in the background keeps running."""
        shell = self.shell(user=user, cwd=cwd, env=env)
        try:
            return await shell.run(command, timeout_s=timeout_s)
        finally:
            shell.close()

    async def spawn(
        self, argv: Sequence[str], *, user: str | None = None, env: Mapping[str, str] | None = None
    ) -> Attachment:
        """Starts a program in `/`, with its standard streams open. They end when it does."""
        return await self._container.spawn(argv, user, env or {})

    async def set_network(self, policy: NetworkPolicy) -> None:
        """In force on return, also for connections that are already open."""
        await self._set_network(policy)
        await self.check()
        self.network = policy

    async def _set_network(self, policy: NetworkPolicy) -> None:
        if self._firewall:
            await self._firewall.apply(policy)
        elif self.route and policy.mode != "no-network":
            raise OperationError(f"The container cannot become {policy.mode}: `later_networks` lacks it")

    async def service(self, name: str) -> "Environment":
        """Another service of a Compose project, for commands and downloads. It goes when this does."""
        raise OperationError(f"There is no service {name}")

    async def halt(self) -> None:
        """Kills every process of this container, and leaves its files and any other services."""
        await self._container.kill("was stopped")

    async def is_folder(self, path: str) -> bool:
        return await is_folder(self._container, path)

    async def upload(self, source: Path, target: str) -> None:
        """Copies a file to the absolute path `target`, or a folder's content into it, owned by root."""
        await upload(self._container, source, target)

    async def download(self, source: str, folder: Path, *, max_bytes: int = MAX_DOWNLOAD_BYTES) -> Download:
        """Copies a file, or a folder's content, into `folder`. Raises MissingPathError or TooLargeError."""
        return await download(self._container, source, folder, max_bytes)

    async def make_folders(self, *paths: str) -> None:
        """Folders in which every user may write. One that exists keeps its content."""
        await make_folders(self._container, paths)

    async def save(self, source: str, archive: Path) -> bool:
        """Keeps a folder, if it exists, with links, owners and modes. Not for what an agent wrote."""
        return await save(self._container, source, archive)

    async def restore(self, archive: Path, target: str) -> None:
        """Puts what `save` kept into a folder that exists."""
        await restore(self._container, archive, target)


def helper_program(helper: str) -> list[str]:
    """The command that runs a file of `helpers/` in the helper image."""
    source = (Path(__file__).with_name("helpers") / f"{helper}.py").read_text()
    return ["python3", "-I", "-S", "-c", source]

"""A task's container, for one trial."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, Self

from meta_harness.domains.terminal.environment import files
from meta_harness.domains.terminal.environment.base import (
    MAX_DOWNLOAD_BYTES,
    CommandResult,
    ContainerLostError,
    Download,
    OperationError,
    Spec,
    StartError,
)
from meta_harness.domains.terminal.environment.container import Container, checked, to_completion
from meta_harness.domains.terminal.environment.network import Gate
from meta_harness.domains.terminal.environment.shell import Shell
from meta_harness.domains.terminal.task.records import NetworkPolicy
from meta_harness.errors import SandboxError

MAX_PROCESSES = 4096
# As process 1 the shell reaps orphans and outlives `pkill sleep` and `kill -9 -1`.
_IDLE = ["sh", "-c", "trap '' HUP INT QUIT TERM; while :; do sleep infinity; [ $? -gt 128 ] || exit; done"]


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

    def __init__(self, spec: Spec, container: Container, gate: Gate | None, route: bool) -> None:
        self.name = container.name
        self.route = route
        """False where the engine has no outside, so that even `public` reaches nothing."""
        self.network = spec.network
        self.workdir = "/"
        """Where commands start, known after `start`."""
        self.spec = spec
        self._container = container
        self._gate = gate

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

    async def _start(self) -> None:
        spec = self.spec
        if self._gate:
            await self._gate.start(spec.network)
        host = {
            **limits(spec),
            "network_mode": f"container:{self._gate.name}" if self._gate else "none",
            "ipc_mode": "shareable",
        }
        await self._container.create(
            spec.image,
            host,
            command=_IDLE,
            working_dir=spec.workdir,
            environment=checked(spec.env),
            # Without a name that resolves, programs that look up their own host fail or stall.
            hostname=None if self._gate else "localhost",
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
        async with AsyncExitStack() as stack:
            if self._gate:
                stack.push_async_callback(self._gate.stop)
            await self._container.remove()

    async def _stop_after(self, first: BaseException | None) -> None:
        try:
            await self.stop()
        except SandboxError as error:
            if first is None:
                raise
            first.add_note(f"The clean-up failed too: {error}")

    async def check(self) -> None:
        """Returns only if the container is running."""
        await self._container.inspect()

    async def config(self) -> dict[str, Any]:
        """The running container's settings, with those that come from its image."""
        return dict((await self._container.inspect())["Config"])

    def shell(
        self, *, user: str | None = None, cwd: str | None = None, env: Mapping[str, str] | None = None
    ) -> Shell:
        """A lasting shell. It starts with its first command, and ends with the container at the latest."""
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

    async def set_network(self, policy: NetworkPolicy) -> None:
        """In force on return, also for connections that are already open."""
        if self._gate:
            await self._gate.apply(policy)
        elif self.route and policy.mode != "no-network":
            raise OperationError(f"The container cannot become {policy.mode}: `later_networks` lacks it")
        await self.check()
        self.network = policy

    async def upload(self, source: Path, target: str) -> None:
        """Copies a file to the absolute path `target`, or a folder's content into it, owned by root."""
        await files.upload(self._container, source, target)

    async def download(self, source: str, folder: Path, *, max_bytes: int = MAX_DOWNLOAD_BYTES) -> Download:
        """Copies a file, or a folder's content, into `folder`. Raises MissingPathError or TooLargeError."""
        return await files.download(self._container, source, folder, max_bytes)

    async def save(self, source: str, archive: Path) -> None:
        """Keeps a folder's content as it is, with links, owners and modes. Not for what an agent wrote."""
        await files.save(self._container, source, archive)

    async def restore(self, archive: Path, target: str) -> None:
        """Puts what `save` kept into a folder that exists."""
        await files.restore(self._container, archive, target)

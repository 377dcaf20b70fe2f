"""The container in which tests share a task's files and services, out of the agent's reach."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from meta_harness.domains.terminal.environment import (
    MAX_DOWNLOAD_BYTES,
    Download,
    OperationError,
    Spec,
)
from meta_harness.domains.terminal.environment.container import (
    ANSWER_TIMEOUT_S,
    Container,
    P,
    checked,
    to_completion,
    together,
)
from meta_harness.domains.terminal.environment.environment import (
    DEFAULT_PATH,
    Environment,
    helper_program,
    limits,
)
from meta_harness.domains.terminal.environment.helpers.launch import PREFIX
from meta_harness.sandbox.attachment import Attachment
from meta_harness.sandbox.engine import DockerEngine

# A shell, since tests often look for the task's Python processes, or kill them.
_VERIFIER_IDLE = (
    "trap '' HUP INT QUIT TERM; rm -rf /tests /logs; mkdir -p /task /tests /logs/verifier; "
    "chmod 777 /logs/verifier; echo $$; read _"
)
_MOUNTER_SETTINGS = {
    "cap_drop": ["ALL"],
    "cap_add": ["SYS_ADMIN", "SYS_CHROOT", "SYS_PTRACE", "DAC_OVERRIDE", "FOWNER"],
    # The engines' own AppArmor and SELinux profiles forbid every mount.
    "security_opt": ["no-new-privileges", "apparmor=unconfined", "label=disable"],
    "read_only": True,
    "mem_limit": 2**27,
    "pids_limit": 64,
}


class _ChrootContainer(Container):
    """Its programs start among the task's files, with the user and variables of the task's container."""

    task_config: Mapping[str, Any]

    async def spawn_with(
        self,
        protocol: Callable[[], P],
        argv: Sequence[str],
        user: str | None,
        env: Mapping[str, str],
        tty: bool,
    ) -> P:
        config = self.task_config
        inherited = dict(entry.split("=", 1) for entry in config["Env"] or () if "=" in entry)
        variables = {"PATH": DEFAULT_PATH, "HOSTNAME": config["Hostname"], **inherited, **checked(env)}
        argv = [*helper_program("launch"), user or config["User"] or "0", *argv]
        prefixed = {PREFIX + name: value for name, value in variables.items()}
        return await super().spawn_with(protocol, argv, "0", prefixed, tty)


class VerifierEnvironment(Environment):
    """Where a task's tests run: with its files, network and processes, and out of those processes' reach.

    It is a second container, in which the task's file system is mounted with a private /tests and
    /logs/verifier. `upload` and `download` reach only those two. A task's process could get at them only
    through /proc or ptrace, and the kernel refuses both to a process that lacks one of its target's
    capabilities. So the tests hold one more: the harmless CAP_LEASE. For those that give it up by changing
    their user, the helper that made the mounts stays as a guard.
    """

    _container: _ChrootContainer

    def __init__(self, task: Environment, engine: DockerEngine, owner: Path, helper_image: str) -> None:
        spec = Spec(helper_image, task.spec.cpus, task.spec.memory_mb, network=task.network)
        super().__init__(spec, _ChrootContainer(engine, owner, "verifier"), None, task.route)
        self.workdir = task.workdir
        self._task = task
        self._is_podman = engine.is_podman
        self._joined = dict.fromkeys(("network_mode", "pid_mode", "ipc_mode"), f"container:{task.name}")
        # A container of its own, so that nothing which the tests run ever has the right to mount.
        self._mounter = self._container.sibling("mounts")
        self._guard: Attachment | None = None

    async def _start(self) -> None:
        self._container.task_config = await self._task_config()
        host = {**limits(self.spec), **self._joined, "cap_add": ["LEASE"]}
        # In Docker the host name comes with the network.
        name = self._container.task_config["Hostname"] if self._is_podman else None
        idle, mounter = await together(
            self._container.run(self.spec.image, host, ["sh", "-c", _VERIFIER_IDLE], hostname=name),
            self._start_mounter(),
        )
        pid = await asyncio.wait_for(idle.stdout.readline(), ANSWER_TIMEOUT_S)
        if await self._ask(mounter, b"share " + pid.strip()) == b"guarding":
            self._guard = mounter

    async def download(self, source: str, folder: Path, *, max_bytes: int = MAX_DOWNLOAD_BYTES) -> Download:
        """Raises OperationError if the guard has gone, since anything may have written there then."""
        download = await super().download(source, folder, max_bytes=max_bytes)
        if self._guard:
            await self._ask(self._guard, b"")
        return download

    async def release(self) -> None:
        """After `stop`, makes /tests and /logs plain folders, which the task can remove again."""
        self._mounter = self._container.sibling("mounts")
        try:
            await self._ask(await self._start_mounter(), b"release")
        finally:
            await to_completion(asyncio.ensure_future(self._mounter.remove()))

    async def _remove(self) -> None:
        await together(super()._remove(), self._mounter.remove())

    async def _task_config(self) -> dict[str, Any]:
        config = await self._task.config()
        if self._is_podman and "HOME" not in self._task.spec.env:
            # Podman adds the home of the container's user, and the tests may run as another.
            read = partial(self._container.api.inspect_image, config["Image"])
            given = (await self._container.starting(read))["Config"].get("Env") or ()
            config["Env"] = [each for each in config["Env"] if each in given or not each.startswith("HOME=")]
        return config

    async def _start_mounter(self) -> Attachment:
        host = {**_MOUNTER_SETTINGS, **self._joined}
        return await self._mounter.run(self.spec.image, host, helper_program("mounts"))

    async def _ask(self, mounter: Attachment, line: bytes) -> bytes:
        mounter.write(line + b"\n")
        message = "no answer"
        with suppress(TimeoutError):
            async with asyncio.timeout(ANSWER_TIMEOUT_S):
                if answer := await mounter.stdout.readline():
                    return answer.strip()
                message = (await mounter.stderr.read()).decode(errors="replace") or "it was killed"
        await self._task.check()
        raise OperationError(f"The helper that mounts and guards the tests' folders failed: {message}")

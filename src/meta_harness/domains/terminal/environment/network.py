"""The host's side of the gate: a helper container that owns a trial's network and its firewall."""

import asyncio
import json
from contextlib import suppress
from pathlib import Path

from meta_harness.domains.terminal.environment import files
from meta_harness.domains.terminal.environment.base import OperationError
from meta_harness.domains.terminal.environment.container import ANSWER_TIMEOUT_S, Container
from meta_harness.domains.terminal.task.records import NetworkPolicy
from meta_harness.sandbox.attach import Attachment

_HOST = {
    "cap_drop": ["ALL"],
    "cap_add": ["NET_ADMIN", "NET_BIND_SERVICE"],
    "security_opt": ["no-new-privileges"],
    "mem_limit": 2**27,
    "pids_limit": 64,
}


class Gate:
    """The task joins this container's network, without the privilege to change it."""

    _process: Attachment

    def __init__(self, container: Container, image: str, outside: str) -> None:
        self.name = container.name
        self._container = container
        self._image = image
        self._outside = outside
        self._turn = asyncio.Lock()
        self._serial = 0

    async def start(self, policy: NetworkPolicy) -> None:
        await self._container.create(
            self._image,
            {**_HOST, "network_mode": self._outside},
            entrypoint=["python3", "-E", "-S", "-B", "-m", "gate"],
            working_dir="/",
            user="0",
            stdin_open=True,
        )
        await files.upload(self._container, Path(__file__).with_name("gate"), "/gate")
        self._process = await self._container.attach()
        await self._container.start()
        await self.apply(policy)

    async def apply(self, policy: NetworkPolicy) -> None:
        async with self._turn:
            # The number tells this answer from one that a cancelled call left unread.
            self._serial += 1
            self._process.write(f"{json.dumps([self._serial, policy.mode, policy.allowed_hosts])}\n".encode())
            complaint = "no answer"
            with suppress(TimeoutError):
                async with asyncio.timeout(ANSWER_TIMEOUT_S):
                    while line := await self._process.stdout.readline():
                        if int(line) == self._serial:
                            return
                    complaint = (await self._process.stderr.read()).decode(errors="replace").strip()
        last_line = complaint.rpartition("\n")[2] or "its helper container has stopped"
        await self._container.check_engine()
        raise OperationError(f"The firewall could not be set: {last_line}")

    async def stop(self) -> None:
        await self._container.remove()

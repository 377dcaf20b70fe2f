"""Keeps what a container writes, in its own layer and in its volumes, within the task's `storage_mb`."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from docker.types import Mount

from meta_harness.domains.terminal.environment import Image, OperationError
from meta_harness.domains.terminal.environment.container import ANSWER_TIMEOUT_S, Container
from meta_harness.errors import SandboxError
from meta_harness.sandbox.attachment import Attachment

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 2.0, 30.0
_PAUSE_PER_MEASURING = 20
_METER = "while read -r _; do du -sk /measured 2>/dev/null || :; done"
_METER_SETTINGS = {
    "cap_drop": ["ALL"],
    "cap_add": ["DAC_OVERRIDE"],
    "security_opt": ["no-new-privileges", "label=disable"],
    "network_mode": "none",
    "read_only": True,
}


def may_have_quotas(info: Mapping[str, Any]) -> bool:
    """Whether the storage driver is one whose `size` option limits a container's own writes.

    Those of btrfs and devicemapper count the image too, and containerd's image store ignores the option.
    """
    backing = dict(info.get("DriverStatus") or ()).get("Backing Filesystem")
    return bool(info["Driver"] == "zfs" or (info["Driver"] in ("overlay", "overlay2") and backing == "xfs"))


def quota(limit_mb: int) -> dict[str, Any]:
    return {"storage_opt": {"size": f"{limit_mb}M"}}


class DiskLimit:
    """Stops the container once it is past the limit. With quotas, writes to its layer fail before that."""

    def __init__(
        self,
        container: Container,
        limit_mb: int,
        fetch_helper: Callable[[], Awaitable[Image]],
        has_quotas: bool,
    ) -> None:
        self.settings = quota(limit_mb) if has_quotas else {}
        """For the container's creation."""
        self._container = container
        self._limit_mb = limit_mb
        self._fetch_helper = fetch_helper
        self._meter = container.sibling("meter")
        self._readings: Attachment | None = None
        self._watching: asyncio.Task[None] | None = None
        self._lock = asyncio.Lock()

    def watch(self) -> None:
        self._watching = asyncio.create_task(self._watch())

    async def stop(self) -> None:
        if self._watching:
            self._watching.cancel()
            await asyncio.wait([self._watching])
        await self._meter.remove()

    async def check(self) -> None:
        """Measures now, and stops the container if it is past the limit."""
        async with self._lock:
            # A file that goes during the engine's count can fail it, and the next count makes up for that.
            with suppress(OperationError):
                if await self._used_mb() > self._limit_mb:
                    await self._container.kill(
                        f"wrote more than the task's {self._limit_mb} MB of storage, and was stopped. "
                        'To go without that limit, add "storage" to [terminal] waive'
                    )

    async def _watch(self) -> None:
        pause_s = _SHORTEST_PAUSE_S
        while True:
            await asyncio.sleep(pause_s)
            started = time.monotonic()
            # The trial learns of a lost container or engine by itself.
            with suppress(SandboxError):
                await self.check()
            pause_s = _PAUSE_PER_MEASURING * (time.monotonic() - started)
            pause_s = min(max(pause_s, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)

    async def _used_mb(self) -> float:
        """The engine's count is cheap, but leaves out volumes and counts the holes of sparse files."""
        container = self._container
        listed = await container.call(
            "The disk's use could not be read",
            lambda: container.api.containers(size=True, filters={"name": container.name}),
        )
        own = [found for found in listed if f"/{container.name}" in found["Names"]]
        layer_mb: float = sum(found.get("SizeRw") or 0 for found in own) / 2**20
        if layer_mb <= self._limit_mb and not any(found["Mounts"] for found in own):
            return layer_mb
        details = await container.inspect()
        folders = [mount["Source"] for mount in details["Mounts"] if mount["Type"] == "volume"]
        layer = ((details.get("GraphDriver") or {}).get("Data") or {}).get("UpperDir")
        if not folders and (layer_mb <= self._limit_mb or not layer):
            return layer_mb
        try:
            return (
                await self._measure([*folders, layer]) if layer else layer_mb + await self._measure(folders)
            )
        except SandboxError:
            return layer_mb

    async def _measure(self, folders: list[str]) -> float:
        """The blocks that the engine's folders take, counted in a container that the agent cannot reach."""
        readings, self._readings = self._readings, None
        readings = readings or await self._start_meter(folders)
        readings.write(b"\n")
        try:
            line = await asyncio.wait_for(readings.stdout.readline(), ANSWER_TIMEOUT_S)
            used_kb = int(line.partition(b"\t")[0])
        except (TimeoutError, ValueError):
            raise OperationError("The disk's use could not be measured") from None
        self._readings = readings
        return used_kb / 1024

    async def _start_meter(self, folders: list[str]) -> Attachment:
        await self._meter.remove()
        mounts = [Mount(f"/measured/{n}", path, "bind", read_only=True) for n, path in enumerate(folders)]
        return await self._meter.run(
            (await self._fetch_helper()).id, {**_METER_SETTINGS, "mounts": mounts}, ["sh", "-c", _METER]
        )

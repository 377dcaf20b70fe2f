"""Runs a confined program to its end, keeping a bounded part of what it prints."""

import asyncio
import os
from collections.abc import Mapping
from dataclasses import dataclass

from meta_harness.sandbox import Command, Sandbox

_DRAIN_S = 1.0


@dataclass(frozen=True)
class Captured:
    exit_status: int | None
    """None if it ran out of time."""
    stdout: str
    stderr: str


class Excerpt:
    """The start and the end of a stream, with each secret's value replaced by its name."""

    def __init__(self, limit: int, secrets: Mapping[str, str]) -> None:
        longest_first = sorted(secrets.items(), key=lambda secret: -len(secret[1]))
        self._secrets = [(os.fsencode(value), f"[${name}]".encode()) for name, value in longest_first]
        # A cut can split a secret, so this much more is kept on each side and dropped after redacting.
        self._margin = max((len(value) for value, _ in self._secrets), default=0)
        self._half = limit // 2 + self._margin
        self._kept = bytearray()
        self._dropped = 0

    def add(self, data: bytes) -> None:
        self._kept += data
        if (excess := len(self._kept) - 2 * self._half) > 0:
            del self._kept[self._half : self._half + excess]
            self._dropped += excess

    async def follow(self, stream: asyncio.StreamReader) -> None:
        while data := await stream.read(65_536):
            self.add(data)

    def text(self) -> str:
        if not self._dropped:
            return self._redact(self._kept).decode(errors="replace")
        head, tail = self._redact(self._kept[: self._half]), self._redact(self._kept[self._half :])
        gap = f"\n[{self._dropped + 2 * self._margin:,} bytes left out]\n".encode()
        return (head[: -self._margin or None] + gap + tail[self._margin :]).decode(errors="replace")

    def _redact(self, data: bytearray) -> bytearray:
        for value, name in self._secrets:
            data = data.replace(value, name)
        return data


async def capture(
    sandbox: Sandbox,
    command: Command,
    stdin: str,
    *,
    timeout_s: float,
    limit: int,
    secrets: Mapping[str, str] | None = None,
    stop: asyncio.Event | None = None,
) -> Captured:
    """Keeps `limit` bytes of each stream. Nothing that the program started outlives the call.

    Setting `stop` ends its time.
    """
    stdout, stderr = Excerpt(limit, secrets or {}), Excerpt(limit, secrets or {})
    exit_status = None
    async with sandbox.spawn(command) as process:
        process.write(stdin.encode(errors="replace"))
        process.close_stdin()
        readers = [
            asyncio.create_task(stdout.follow(process.stdout)),
            asyncio.create_task(stderr.follow(process.stderr)),
        ]
        ended = asyncio.create_task(process.wait())
        endings = [ended, asyncio.create_task((stop or asyncio.Event()).wait())]
        try:
            await asyncio.wait(endings, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
            if ended.done():
                exit_status = ended.result()
                # A child left in the background can hold the pipes open for ever.
                await asyncio.wait(readers, timeout=_DRAIN_S)
        finally:
            for task in (*readers, *endings):
                task.cancel()
    return Captured(exit_status, stdout.text(), stderr.text())

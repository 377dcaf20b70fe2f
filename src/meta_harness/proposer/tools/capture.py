"""Runs a confined program to its end, keeping a bounded part of what it prints."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass

from meta_harness.core.excerpt import Excerpt
from meta_harness.sandbox import Command, Sandbox

_DRAIN_S = 1.0


@dataclass(frozen=True)
class Captured:
    exit_status: int | None
    """None if it ran out of time."""
    stdout: str
    stderr: str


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
    stdout, stderr = Excerpt(limit, secrets), Excerpt(limit, secrets)
    exit_status = None
    async with sandbox.spawn(command) as process:
        process.write(stdin.encode(errors="replace"))
        process.close_stdin()
        readers = [
            asyncio.create_task(_follow(process.stdout, stdout)),
            asyncio.create_task(_follow(process.stderr, stderr)),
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


async def _follow(stream: asyncio.StreamReader, excerpt: Excerpt) -> None:
    while data := await stream.read(65_536):
        excerpt.add(data)

"""What a sandbox costs by itself, through `Sandbox.spawn`: starting, carrying lines, and watching memory.

    python -m benchmarks.sandbox [IMAGE]

With a Docker image, that sandbox is measured beside the local one.
"""

import asyncio
import statistics
import sys
import time
from pathlib import Path

import psutil

from meta_harness.core.config.search import SandboxConfig
from meta_harness.sandbox import Command, Sandbox, open_sandbox

STARTS = 5
LINES, IN_FLIGHT = 30_000, 64
LINE = b"x" * 199 + b"\n"
WATCH_S = 4
IDLE = """
import os, time
supervisor, shared = os.getppid(), b"x" * 300 * 2**20
if all(os.fork() for _ in range(64)):
    print(supervisor, flush=True)
time.sleep(60)
"""


async def start_s(sandbox: Sandbox) -> float:
    """From the request to the first output of `echo`."""
    began = time.perf_counter()
    async with sandbox.spawn(Command(("echo",))) as process:
        assert await process.stdout.readline() == b"\n"
        return time.perf_counter() - began


async def lines_per_s(sandbox: Sandbox) -> float:
    """Echoed by `cat`. Each line that comes back releases the next."""
    async with sandbox.spawn(Command(("cat",))) as process:
        process.write(LINE * IN_FLIGHT)
        await process.stdout.readline()
        began = time.perf_counter()
        for _ in range(LINES):
            process.write(LINE)
            assert await process.stdout.readline() == LINE
        return LINES / (time.perf_counter() - began)


async def supervisor_cores(sandbox: Sandbox) -> float:
    """The local supervisor's share of a core, while 65 idle processes share 300 MB."""
    async with sandbox.spawn(Command((sandbox.python, "-c", IDLE))) as process:
        supervisor = psutil.Process(int(await process.stdout.readline()))
        supervisor.cpu_percent()
        await asyncio.sleep(WATCH_S)
        return supervisor.cpu_percent() / 100


async def measure(config: SandboxConfig) -> None:
    sandbox = open_sandbox(config, owner=Path.cwd(), hidden=())
    start = statistics.median([await start_s(sandbox) for _ in range(STARTS)])
    print(f"{sandbox.name}: first output after {start:.3f} s (median of {STARTS})")
    print(f"{sandbox.name}: {await lines_per_s(sandbox):,.0f} lines of {len(LINE)} bytes a second")
    if sandbox.name == "local":
        print(f"local: the supervisor takes {await supervisor_cores(sandbox):.1%} of a core")


if __name__ == "__main__":
    asyncio.run(measure(SandboxConfig(kind="local")))
    for image in sys.argv[1:2]:
        asyncio.run(measure(SandboxConfig(kind="docker", image=image)))

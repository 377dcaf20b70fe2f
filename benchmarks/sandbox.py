"""What a sandbox costs by itself, through `Sandbox.spawn`: starting, lines, connections and watching memory.

    python -m benchmarks.sandbox [IMAGE]

With a Docker image, that sandbox is measured beside the local one.
"""

import asyncio
import statistics
import sys
import time
from contextlib import closing, suppress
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
CONNECTING = """
import socket, statistics, sys, time
def median_ms(action):
    times = []
    for _ in range(2000):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)
def echo(connection):
    connection.send(b"x")
    assert connection.recv(1) == b"x"
def connect():
    with socket.create_connection(address) as connection:
        echo(connection)
address = "127.0.0.1", int(sys.argv[1])
kept = socket.create_connection(address)
print(f"{median_ms(connect):.2f} ms on a new connection,", end=" ")
print(f"{median_ms(lambda: echo(kept)):.2f} ms on an open one")
"""


async def start_s(sandbox: Sandbox, hosts: tuple[str, ...] = ()) -> float:
    """From the request to the first output of `echo`."""
    began = time.perf_counter()
    async with sandbox.spawn(Command(("echo",), hosts=hosts)) as process:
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


async def echo(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(ConnectionError):
        while data := await reader.read(1):
            writer.write(data)


async def measure_hosts(sandbox: Sandbox) -> None:
    async with await asyncio.start_server(echo, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        hosts = (f"127.0.0.1:{port}",)
        start = statistics.median([await start_s(sandbox, hosts) for _ in range(STARTS)])
        print(f"{sandbox.name}: with hosts, first output after {start:.3f} s")
        argv = (sandbox.python, "-c", CONNECTING, str(port))
        async with sandbox.spawn(Command(argv, hosts=hosts)) as process:
            print(f"{sandbox.name}: a byte comes back in {(await process.stdout.read()).decode()}", end="")
        if sandbox.name == "local":
            unconfined = await asyncio.create_subprocess_exec(*argv, stdout=asyncio.subprocess.PIPE)
            print(f"no sandbox: a byte comes back in {(await unconfined.communicate())[0].decode()}", end="")


async def measure(config: SandboxConfig) -> None:
    sandbox = open_sandbox(config, owner=Path.cwd(), hidden=())
    start = statistics.median([await start_s(sandbox) for _ in range(STARTS)])
    print(f"{sandbox.name}: first output after {start:.3f} s (median of {STARTS})")
    print(f"{sandbox.name}: {await lines_per_s(sandbox):,.0f} lines of {len(LINE)} bytes a second")
    await measure_hosts(sandbox)
    if sandbox.name == "local":
        print(f"local: the supervisor takes {await supervisor_cores(sandbox):.1%} of a core")


if __name__ == "__main__":
    asyncio.run(measure(SandboxConfig(kind="local")))
    for image in sys.argv[1:2]:
        asyncio.run(measure(SandboxConfig(kind="docker", image=image)))

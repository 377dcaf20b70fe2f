"""Runs small programs in a sandbox and looks for their processes."""

import asyncio
import textwrap
from typing import NamedTuple

import psutil

from meta_harness.sandbox import Command

PRELUDE = """
import os, signal, socket, sys, time
def attempt(name, action):
    try:
        result = action()
    except OSError:
        return
    if result != "":
        print(name, flush=True)
"""


class Result(NamedTuple):
    status: int
    stdout: str
    stderr: str


def script(sandbox, code, *arguments, **options):
    """A Python program in which `attempt(name, action)` prints the name if the action gets anywhere."""
    source = PRELUDE + textwrap.dedent(code)
    return Command((sandbox.python, "-c", source, *map(str, arguments)), **options)


async def run(sandbox, command):
    async with sandbox.spawn(command) as process:
        process.close_stdin()
        stdout, stderr = await asyncio.gather(process.stdout.read(), process.stderr.read())
        return Result(await process.wait(), stdout.decode(), stderr.decode())


async def output(sandbox, code, *arguments, **options):
    """The words that a script prints. It must succeed."""
    result = await run(sandbox, script(sandbox, code, *arguments, **options))
    assert result.status == 0, result.stderr
    return result.stdout.split()


def marked(marker):
    """Live processes that have the marker as an argument."""
    return [each for each in psutil.process_iter(["cmdline"]) if marker in (each.info["cmdline"] or ())]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.05)

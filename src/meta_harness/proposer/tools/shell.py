"""What a proposer's programs find in their sandbox: the program `lab`, the harness toolkit and NumPy."""

import asyncio
import json
import shlex
import shutil
import sysconfig
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import click
import numpy

from meta_harness import harness
from meta_harness.errors import InputError, RequestError
from meta_harness.models.server import GatewayServer
from meta_harness.proposer.tools.capture import capture
from meta_harness.proposer.tools.commands import COMMANDS
from meta_harness.records import digest
from meta_harness.runtime.cache import cached_folder
from meta_harness.runtime.installer import install_alone
from meta_harness.runtime.interpreter import in_image
from meta_harness.sandbox import Command, Sandbox

SHELL_TIMEOUT_S = 120.0
MAX_SHELL_BYTES = 19_000
_TICK_S = 0.1
# The script arrives on standard input, where no limit on an argument's length applies.
_LAUNCHER = 'exec 2>&1; eval "$(cat)"'
_PROGRAM = """#!/bin/sh
if [ "$1" = python ]; then shift; PYTHONPATH={libraries} exec {python} -B "$@"; fi
exec {python} -I -S {client} {port} {key} "$@"
"""

RunTool = Callable[[str, dict[str, Any]], Awaitable[str]]
"""From a tool's name and arguments to its answer. Raises RequestError for the proposer's mistakes."""


class LabServer:
    """Answers `lab` while the block lasts. Leaving it raises any fault of ours that a tool met."""

    def __init__(self, sandbox: Sandbox, run: RunTool, stop: asyncio.Event) -> None:
        """`stop` is set at such a fault, which the program cannot mend."""
        self.running = 0
        """How many tools are at work."""
        self._sandbox, self._run, self._stop = sandbox, run, stop
        self._fault: Exception | None = None
        self._turn = asyncio.Lock()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="meta-harness-lab-")))
            server = await stack.enter_async_context(GatewayServer())
            key = stack.enter_context(server.caller(self._answer))
            self._folder, self._port, self.libraries = folder, server.port, folder / "python"
            self._packages = await asyncio.to_thread(_numpy_folders, self._sandbox)
            self._install(key)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._stack.aclose()
        # A tool that the program left running has been cancelled, and must first close its sandbox.
        async with self._turn:
            if self._fault and not kind:
                raise self._fault

    def equip(self, command: Command) -> Command:
        """The command with `lab` on its PATH."""
        start = ("/bin/sh", "-c", 'PATH="$PATH:$0" exec "$@"', str(self._folder / "bin"))
        return replace(
            command,
            argv=(*start, *command.argv),
            readable=(*command.readable, self._folder, *self._packages),
            hosts=(*command.hosts, f"127.0.0.1:{self._port}"),
        )

    def _install(self, key: str) -> None:
        toolkit = self.libraries / "meta_harness" / "harness"
        shutil.copytree(Path(harness.__file__).parent, toolkit, ignore=shutil.ignore_patterns("__pycache__"))
        for package in self._packages:
            (self.libraries / package.name).symlink_to(package)
        client = shutil.copy(Path(__file__).with_name("client.py"), self._folder)
        words = {"libraries": self.libraries, "python": self._sandbox.python, "client": client}
        quoted = {name: shlex.quote(str(word)) for name, word in words.items()}
        (program := self._folder / "bin" / "lab").parent.mkdir()
        program.write_text(_PROGRAM.format(**quoted, port=self._port, key=key))
        program.chmod(0o755)

    async def _answer(self, request: dict[str, Any]) -> dict[str, Any]:
        status, self.running = 400, self.running + 1
        try:
            # One at a time, or a loop in the background could start any number of sandboxes.
            async with self._turn:
                text, status = await self._command(request["body"]), 200
        except (RequestError, click.ClickException) as error:
            text = error.format_message() if isinstance(error, click.ClickException) else str(error)
        except Exception as error:
            self._fault, text = self._fault or error, "The run has to stop."
            self._stop.set()
        finally:
            self.running -= 1
        return {"status": status, "headers": {}, "body": text.encode(errors="replace").decode()}

    async def _command(self, body: str) -> str:
        try:
            name, *words = [str(word).encode(errors="replace").decode() for word in json.loads(body)] or [
                "-h"
            ]
        except (ValueError, TypeError, RecursionError):
            raise RequestError("Use the program `lab`.") from None
        if name in ("--help", "-h", "help"):
            return _usage()
        if (command := COMMANDS.get(name)) is None:
            raise RequestError(f"There is no tool {name[:80]!r}.\n{_usage()}")
        if words in (["--help"], ["-h"]):
            return command.get_help(click.Context(command, info_name=f"lab {name}"))
        return await self._run(name, command.make_context(f"lab {name}", words, help_option_names=[]).params)


def _usage() -> str:
    lines = [f"lab {name}: {command.get_short_help_str(200)}" for name, command in COMMANDS.items()]
    python = "lab python: Python, with `meta_harness.harness` and NumPy."
    return "\n".join([*lines, python, "`lab TOOL --help` gives a tool's arguments."])


def _numpy_folders(sandbox: Sandbox) -> list[Path]:
    """NumPy and its libraries, built for the sandbox's Python. Empty if its image has them."""
    site: Path | None = Path(numpy.__file__).resolve().parents[1]
    if sandbox.name != "local":
        python = in_image(sandbox, sandbox.python)
        if "numpy" in python.installed:
            return []
        if python.abi != sysconfig.get_config_var("SOABI"):
            site = _install_numpy(python.release, python.platform)
    return [site / name for name in ("numpy", "numpy.libs") if site and (site / name).exists()]


@cache
def _install_numpy(release: str, platform: str) -> Path | None:
    """None if it cannot be had, as with no network. The shell is of use without it."""
    options = ["--only-binary=:all:", "--python-version", release, "--python-platform", platform]
    install = partial(install_alone, "numpy", options=options)
    try:
        return cached_folder(f"numpy-{digest(release, platform)}", install)
    except InputError:
        return None


async def run_shell(
    sandbox: Sandbox,
    folder: Path,
    script: str,
    run: RunTool,
    timeout_s: float = SHELL_TIMEOUT_S,
    longest_s: float = 3600,
) -> str:
    """What the script printed. It has none of the host's variables, and no network but the way to `lab`.

    Waiting for `lab` counts only towards `longest_s`. Raises RequestError, with the same text, if the script
    failed or ran out of time.
    """
    stop, limit_s = asyncio.Event(), longest_s

    async def keep_time() -> None:
        nonlocal limit_s
        used_s = 0.0
        while used_s < timeout_s:
            await asyncio.sleep(_TICK_S)
            used_s += 0 if lab.running else _TICK_S
        limit_s = timeout_s
        stop.set()

    async with LabServer(sandbox, run, stop) as lab:
        env = {"PYTHONPATH": str(lab.libraries), "PYTHONDONTWRITEBYTECODE": "1", "OPENBLAS_NUM_THREADS": "2"}
        command = lab.equip(Command(("bash", "-c", _LAUNCHER), cwd=folder, env=env, writable=(folder,)))
        clock = asyncio.create_task(keep_time())
        try:
            result = await capture(
                sandbox, command, script, timeout_s=limit_s, limit=MAX_SHELL_BYTES, stop=stop
            )
        finally:
            clock.cancel()
    output = result.stdout + result.stderr
    if result.exit_status is None:
        raise RequestError(f"{output}\n[stopped after {limit_s:g} s]".lstrip())
    if result.exit_status:
        raise RequestError(f"{output}\n[exit status {result.exit_status}]".lstrip())
    return output

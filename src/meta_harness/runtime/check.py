"""Runs an app's own tests on a candidate."""

import asyncio
import tempfile
from pathlib import Path
from typing import Any

from meta_harness.errors import RequestError
from meta_harness.models.server import GatewayServer
from meta_harness.records import Tree
from meta_harness.runtime import Runtime
from meta_harness.runtime.app import LIBRARY_VARIABLES, app_redactor, app_variables, import_roots
from meta_harness.runtime.environment import Environment
from meta_harness.sandbox import Command, Process

_TAIL_BYTES = 4000
# A script that a candidate has broken or deleted would otherwise be a container that fails to start.
_START = ("/bin/sh", "-c", 'exec "$@" 2>&1', "sh")


async def run_check(runtime: Runtime, tree: Tree) -> str | None:
    """The end of the output if `[app] check` fails on a copy of the tree. Every call to a model is refused.

    Raises InputError if its environment cannot be had, and SandboxError if the sandbox breaks.
    """
    if not (app := runtime.app) or not app.check:
        return None
    environment = await asyncio.to_thread(runtime.environment, tree, testing=True)
    with tempfile.TemporaryDirectory(prefix="meta-harness-", ignore_cleanup_errors=True) as name:
        folder = Path(name, "app").resolve()
        await asyncio.to_thread(_copy, tree, environment, folder)
        roots = import_roots(tree, app.entry or "", environment)
        async with GatewayServer() as server:
            with server.caller(_refuse) as key:
                variables = {
                    "PYTHONHASHSEED": "0",
                    "PYTHONUTF8": "1",
                    "PYTHONUNBUFFERED": "1",
                    "PYTHONPATH": ":".join(str(folder / root) for root in roots),
                    **LIBRARY_VARIABLES,
                    **environment.variables,
                    **app_variables(app, server.variables(key)),
                }
                command = Command(
                    (*_START, *environment.command),
                    cwd=folder,
                    env=variables,
                    readable=environment.readable,
                    writable=(folder,),
                    hosts=(f"127.0.0.1:{server.port}", *app.hosts),
                )
                async with runtime.sandbox.spawn(command) as process:
                    failure = await _failure(process, runtime.config.timeout_s)
    return failure and app_redactor(app).pieces(failure).replace(f"{folder}/", "")


async def _failure(process: Process, timeout_s: float) -> str | None:
    tail = b""
    process.close_stdin()
    try:
        async with asyncio.timeout(timeout_s):
            while data := await process.stdout.read(2**16):
                tail = (tail + data)[-_TAIL_BYTES:]
            if not (status := await process.wait()):
                return None
        ending = f"It ended with status {status}."
    except TimeoutError:
        ending = f"It was stopped after {timeout_s:g} s, which is `[sandbox] timeout_s`."
    return f"{tail.decode(errors='replace').strip()}\n{ending}".strip()


async def _refuse(_: dict[str, Any]) -> dict[str, Any]:
    raise RequestError("No model answers `[app] check`. Leave out the tests that call one.")


def _copy(tree: Tree, environment: Environment, folder: Path) -> None:
    folder.mkdir()
    tree.write(folder)
    for name, target in environment.links.items():
        if not (folder / name).exists():
            (folder / name).symlink_to(target)

"""The processes that run a workspace's functions. Unlike a thread, one that overruns can be ended."""

import asyncio
import json
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from meta_harness.core.config.task import CustomConfig
from meta_harness.domains.custom.sources import Sources
from meta_harness.errors import InputError, RequestError, UnscoredError

_LOAD_S = 120.0
_LINE_BYTES = 16 * 2**20
_EXIT_S = 1.0


class FunctionError(UnscoredError, InputError):
    """The scorer or a tool failed on one call. It stops the run only if it fails on others too."""


class FunctionPool:
    """Starts workers as calls need them, for as long as `sources` stay as they were."""

    def __init__(self, root: Path, config: CustomConfig, sources: Sources) -> None:
        self.schemas: list[dict[str, Any]] = []
        """The tools, once a worker has started."""
        self._root, self._config, self._sources = root, config, sources
        self._turns = asyncio.Semaphore(config.workers)
        self._idle: list[Process] = []

    async def start(self) -> None:
        """Raises InputError where the functions cannot be loaded."""
        self._idle.append(await self._spawn())

    async def call(self, method: str, title: str, **arguments: Any) -> Any:
        """Raises RequestError for the caller's fault, UnscoredError for this call's, else InputError."""
        async with self._turns:
            worker = self._idle.pop() if self._idle else await self._spawn()
            reply = await _exchange(worker, method, title, self._config.timeout_s, arguments)
            self._idle.append(worker)
        return _result(reply)

    async def close(self) -> None:
        while self._idle:
            worker = self._idle.pop()
            assert worker.stdin
            worker.stdin.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(worker.wait(), _EXIT_S)
            await _end(worker)

    async def _spawn(self) -> Process:
        if not await asyncio.to_thread(self._sources.unchanged):
            raise InputError("The scorer, a tool or one of their files changed during the run. Run again.")
        worker = await asyncio.create_subprocess_exec(
            *(sys.executable, "-BPu", "-m", "meta_harness.domains.custom.worker"),
            *self._sources.paths,
            stdin=PIPE,
            stdout=PIPE,
            cwd=self._root,
            limit=_LINE_BYTES,
            start_new_session=True,
        )
        functions = {"scorer": self._config.own_scorer, "tools": self._config.tools}
        title, timeout_s = "Loading the functions of [custom]", max(_LOAD_S, self._config.timeout_s)
        reply = await _exchange(worker, "load", title, timeout_s, functions)
        if "result" not in reply:
            await _end(worker)
        self.schemas = _result(reply)
        return worker


async def _exchange(worker: Process, method: str, title: str, timeout_s: float, arguments: Any) -> Any:
    """Ends the worker unless it answers."""
    assert worker.stdin and worker.stdout
    line = b""
    failure: type[Exception] = InputError if method == "load" else FunctionError
    try:
        async with asyncio.timeout(timeout_s):
            worker.stdin.write(orjson.dumps([method, timeout_s, arguments]) + b"\n")
            line = await worker.stdout.readline()
    except TimeoutError:
        # A tool may wait on a service that is slow just now. A scorer's overrun would only come again.
        failure = UnscoredError if method == "tool" else failure
        raise failure(f"{title} took over {timeout_s:g} s. The limit is [custom] timeout_s.") from None
    finally:
        if not line:
            await _end(worker)
    if not line:
        raise failure(f"{title} ended its process.")
    # JSON has no NaN or infinity, which a tool's result or a default in its schema may hold.
    return json.loads(line, parse_constant=lambda _: None)


async def _end(worker: Process) -> None:
    if worker.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
    assert worker.stdin
    worker.stdin.close()
    with suppress(TimeoutError):
        await asyncio.wait_for(worker.wait(), _EXIT_S)


def _result(reply: dict[str, Any]) -> Any:
    if "refused" in reply:
        raise RequestError(reply["refused"], reply["kind"])
    if "passing" in reply:
        raise UnscoredError(reply["passing"])
    if "failed" in reply:
        raise FunctionError(f"{reply['failed']}.")
    if "fault" in reply:
        raise InputError(f"{reply['fault']}. Mend it and run again; no candidate was charged with this.")
    return reply["result"]

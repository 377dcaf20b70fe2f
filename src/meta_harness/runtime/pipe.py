"""The host's end of the pipe to one running sandbox."""

import asyncio
import contextlib
import functools
import marshal
import struct
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any, Protocol

import orjson

from meta_harness.core.resources import resource
from meta_harness.errors import SandboxError
from meta_harness.harness import wire
from meta_harness.harness.boot import PYTHON, file_name
from meta_harness.records import Tree
from meta_harness.sandbox import Command, Process, Sandbox

_START_TIMEOUT_S = 120
_EXIT_TIMEOUT_S = 10


@dataclass(frozen=True)
class Launch:
    """What a sandbox starts with."""

    python: str
    tree: Tree
    readable: tuple[Path, ...] = ()
    hosts: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)


class Listener(Protocol):
    def printed(self, kind: int, data: bytes) -> None: ...

    def heard(self, data: bytes) -> None: ...

    def exited(self, code: int, cpu_s: float) -> None: ...

    def lost(self, code: int | None) -> None: ...


class Channel:
    """One process in the sandbox: the learner or a trial."""

    def __init__(self, pipe: "Pipe", number: int) -> None:
        self.pipe = pipe
        self.number = number
        self.listener: Listener | None = None
        self.started = False
        self.started_at = 0.0
        self.usable = True

    def send(self, *message: Any) -> None:
        self.signal(wire.DATA, orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE))

    def signal(self, kind: int, payload: bytes = b"") -> None:
        self.pipe.write(wire.frame(self.number, kind, payload))

    def kill(self) -> None:
        self.usable = False
        self.signal(wire.KILL)


class Pipe:
    """A sandbox with its supervisor and learner. It is of no more use once either has died."""

    def __init__(self, sandbox: Sandbox, launch: Launch) -> None:
        self.learner = Channel(self, wire.LEARNER)
        self.channels = {wire.LEARNER: self.learner}
        self.forks = 0
        self._forking = False
        self._no_trials = asyncio.Event()
        self._no_trials.set()
        self._unsent: list[bytes] = []
        self._process: Process | None = None
        self._complaint = b""
        self._loop = asyncio.get_running_loop()
        self._settled = asyncio.Event()
        self._ended = asyncio.Event()
        self._task = asyncio.create_task(self._run(sandbox, launch))

    @property
    def alive(self) -> bool:
        return self.learner.usable

    async def ready(self) -> None:
        """Waits for the learner. No candidate's code has run yet, so a failure is the sandbox's."""
        await self._settled.wait()
        if not self.learner.started:
            await self.close()
            said = self._complaint.decode(errors="replace").strip()
            raise SandboxError(
                "Python did not start in the sandbox, which needs 3.11 or later. "
                f"Run `meta-harness doctor`.\n{said}".strip()
            )

    async def close(self) -> None:
        """Ends every process. Raises SandboxError if the sandbox itself had broken."""
        self.abandon()
        await asyncio.shield(self._task)

    def fork(self, in_place: bool) -> Channel:
        """A process for one trial. See `harness.scratch` for `in_place`."""
        if not self._forking:
            self._forking = True
            self.learner.send(wire.JOB, "fork")
        self.forks += 1
        self._no_trials.clear()
        channel = self.channels[self.forks] = Channel(self, self.forks)
        channel.signal(wire.FORK_IN_PLACE if in_place else wire.FORK)
        return channel

    async def wait_for_trials(self) -> None:
        """Waits until the trials that were cancelled have been cleared away."""
        try:
            await asyncio.wait_for(self._no_trials.wait(), _EXIT_TIMEOUT_S)
        except TimeoutError:
            self.abandon()

    def stop_forking(self) -> None:
        """Frees the learner for another job. No trial may be running."""
        if self._forking:
            self._forking = False
            self.learner.signal(wire.STOP_FORKING)

    def write(self, data: bytes) -> None:
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(data)

    def abandon(self, code: int | None = None) -> None:
        """Gives up on the sandbox and on all work in it."""
        self._ended.set()
        self._no_trials.set()
        channels, self.channels = self.channels, {}
        self.learner.usable = False
        for channel in channels.values():
            channel.usable = False
            if channel.listener:
                channel.listener.lost(code)

    def _flush(self) -> None:
        if self._process and not self._ended.is_set():
            self._process.write(b"".join(self._unsent))
        self._unsent.clear()

    async def _run(self, sandbox: Sandbox, launch: Launch) -> None:
        boot, package = _package()
        # The host's own packages stay out; an image's are there to be used.
        arguments = ("-uBPS", "-c", boot) if sandbox.name == "local" else ("-uBP", "-c", boot, "/dev/shm")
        variables = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", **launch.variables}
        command = Command(
            (launch.python, *arguments), env=variables, readable=launch.readable, hosts=launch.hosts
        )
        deadline = None
        try:
            packed = await asyncio.to_thread(_pack, launch.tree)
            async with sandbox.spawn(command) as self._process:
                deadline = self._loop.call_later(
                    _START_TIMEOUT_S, lambda: None if self.learner.started else self.abandon()
                )
                self._process.write(package + packed)
                reader = asyncio.create_task(self._read(self._process))
                drain = asyncio.create_task(self._drain(self._process))
                try:
                    await self._ended.wait()
                finally:
                    drain.cancel()
                    if not reader.cancel():
                        reader.result()
        finally:
            if deadline:
                deadline.cancel()
            self.abandon()
            self._settled.set()

    async def _drain(self, process: Process) -> None:
        while data := await process.stderr.read(wire.CHUNK_BYTES):
            self._complaint = (self._complaint + data)[-2000:]

    async def _read(self, process: Process) -> None:
        buffer = bytearray()
        code = None
        try:
            with contextlib.suppress(ValueError, struct.error, TimeoutError):
                while data := await process.stdout.read(wire.CHUNK_BYTES):
                    buffer += data
                    for frame in wire.take_frames(buffer, wire.CHUNK_BYTES):
                        self._deliver(*frame)
                async with asyncio.timeout(_EXIT_TIMEOUT_S):
                    status = await process.wait()
                code = 128 - status if status > 128 else status
        finally:
            self.abandon(code)

    def _deliver(self, number: int, kind: int, payload: bytes) -> None:
        if (channel := self.channels.get(number)) is None:
            return
        listener = channel.listener
        if kind == wire.STARTED:
            channel.started, channel.started_at = True, time.monotonic()
            self._settled.set()
        elif kind == wire.EXIT:
            code, cpu_s = wire.ENDING.unpack(payload)
            del self.channels[number]
            channel.usable = False
            if listener:
                listener.exited(code, cpu_s)
            if channel is self.learner:
                self.abandon(code)
            elif len(self.channels) == 1:
                self._no_trials.set()
        elif listener and kind == wire.DATA:
            listener.heard(payload)
        elif listener and kind in (wire.STDOUT, wire.STDERR):
            listener.printed(kind, payload)


@functools.cache
def _package() -> tuple[str, bytes]:
    """The first program's source, and the sources and the bytecode that it reads."""
    sources, codes = {"meta_harness": ""}, {}
    for file in resource("harness").glob("*.py"):
        name = f"meta_harness.harness.{file.stem}".removesuffix(".__init__")
        sources[name] = file.read_text(encoding="utf-8")
        # From Python's own cache. Under -O that lacks the assertions.
        if not sys.flags.optimize and (code := SourceFileLoader(name, str(file)).get_code(name)):
            codes[name] = marshal.dumps(_renamed(code, file_name(name)))
    blocks = orjson.dumps(sources), PYTHON + marshal.dumps(codes)
    return sources["meta_harness.harness.boot"], b"".join(map(_block, blocks))


def _renamed(code: CodeType, file: str) -> CodeType:
    """Tracebacks are stored, and must name no path of the host."""
    inner = (_renamed(each, file) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_filename=file, co_consts=tuple(inner))


def _pack(tree: Tree) -> bytes:
    """The candidate's files, for `Scratch.receive_candidate`."""
    listed = [(path, file.executable) for path, file in tree.files.items()]
    return b"".join(map(_block, [orjson.dumps(listed), *(tree.read(path) for path, _ in listed)]))


def _block(data: bytes) -> bytes:
    return len(data).to_bytes(4) + data

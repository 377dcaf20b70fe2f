"""One container: its life, the programs started in it, and what a failure of the engine's client means."""

import asyncio
import socket
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

from docker.errors import DockerException, NotFound

from meta_harness.domains.terminal.environment.base import (
    ContainerLostError,
    EngineLostError,
    OperationError,
    StartError,
)
from meta_harness.errors import InputError
from meta_harness.sandbox.attach import Attachment
from meta_harness.sandbox.engine import DockerEngine, explain

T = TypeVar("T")
P = TypeVar("P", bound=asyncio.Protocol)
ANSWER_TIMEOUT_S = 120.0


def engine_lost(error: BaseException) -> EngineLostError:
    return EngineLostError(f"The Docker engine stopped answering ({error}). Check it with `docker info`")


def checked(env: Mapping[str, str]) -> dict[str, str]:
    """Refuses what the engine would refuse, as its own message quotes the value."""
    for name, value in env.items():
        if not name or "=" in name or "\0" in name + value:
            raise InputError(f"The variable {name.partition('=')[0]!r} has a bad name or holds a NUL byte")
    return dict(env)


async def to_completion(work: "asyncio.Future[T]") -> T:
    """Holds back a cancellation, however often repeated, until the work is done."""
    cancelled = None
    while not work.done():
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled from work.exception()
    return work.result()


class Container:
    def __init__(self, engine: DockerEngine, owner: Path, role: str) -> None:
        self.name = f"meta-harness-{role}-{uuid.uuid4().hex}"
        self.api = engine.api
        self._engine = engine
        self._owner = owner
        self._reaping = ExitStack()
        self._created = False
        self._streams: set[asyncio.Transport] = set()
        self._readers: set[asyncio.Task[None]] = set()

    async def create(self, image: str, host: dict[str, Any], **settings: Any) -> None:
        """From here on the container goes when this process does, whether or not `remove` is reached."""
        self._reaper = self._reaping.enter_context(self._engine.reaper(self.name))
        self._created = True
        await self._starting(lambda: self._engine.create(image, self.name, self._owner, host, **settings))

    async def start(self) -> None:
        await self._starting(lambda: self.api.start(self.name))

    async def _starting(self, step: Callable[[], object]) -> None:
        try:
            # A cancelled step goes on in its thread, and must finish before the removal.
            await to_completion(asyncio.ensure_future(asyncio.to_thread(step)))
        except DockerException as error:
            raise StartError(f"The container could not start: {explain(error)}") from None
        except OSError as error:
            raise engine_lost(error) from error

    async def remove(self) -> None:
        for stream in self._streams:
            stream.abort()
        self._streams.clear()
        if not self._created:
            return
        self._created = False
        # After a failure the reaper is let go, and tries again.
        with self._reaping:
            try:
                await asyncio.to_thread(self._engine.remove, self.name, self._reaper)
            except DockerException as error:
                raise OperationError(f"{self.name} could not be removed: {explain(error)}") from error
            except OSError as error:
                raise engine_lost(error) from error

    async def inspect(self) -> dict[str, Any]:
        """Raises ContainerLostError or EngineLostError unless the container is running."""
        try:
            found = await asyncio.to_thread(self.api.inspect_container, self.name)
        except NotFound:
            raise ContainerLostError("The container is gone: something removed it") from None
        except (DockerException, OSError) as error:
            raise engine_lost(error) from error
        state = found["State"]
        if not state["Running"]:
            cause = "ran out of memory" if state["OOMKilled"] else f"stopped with status {state['ExitCode']}"
            raise ContainerLostError(f"The container {cause}")
        return dict(found)

    async def check_engine(self) -> None:
        with suppress(ContainerLostError):
            await self.inspect()

    def keep(self, task: asyncio.Task[None]) -> None:
        """Holds on to the reader of a stream, which the loop alone would not."""
        self._readers.add(task)
        task.add_done_callback(self._readers.discard)

    async def call(self, problem: str, request: Callable[[], T]) -> T:
        """Runs a blocking request. A failure is put down to the engine, the container or the request."""
        try:
            return await asyncio.to_thread(request)
        except (DockerException, OSError) as error:
            await self.inspect()
            raise OperationError(f"{problem}: {explain(error)}") from error

    async def attach(self) -> Attachment:
        return await self._connect(lambda: self._engine.attach(self.name), lambda: Attachment(_no_status))

    async def spawn(self, argv: Sequence[str], user: str | None, env: Mapping[str, str]) -> Attachment:
        """Starts a program as the leader of a new session."""
        return await self.spawn_with(lambda: Attachment(_no_status), argv, user, env, tty=False)

    async def spawn_with(
        self,
        protocol: Callable[[], P],
        argv: Sequence[str],
        user: str | None,
        env: Mapping[str, str],
        tty: bool,
    ) -> P:
        variables = checked(env)
        created = await self.call(
            "A command could not start",
            lambda: self.api.exec_create(
                self.name,
                list(argv),
                stdin=True,
                tty=tty,
                user=user or "",
                environment=variables,
                workdir="/",
            ),
        )
        return await self._connect(lambda: self._engine.start_exec(created["Id"], tty), protocol)

    async def _connect(self, request: Callable[[], socket.socket], protocol: Callable[[], P]) -> P:
        connection = await self.call("A stream could not be opened", request)
        transport, reader = await asyncio.get_running_loop().create_unix_connection(protocol, sock=connection)
        self._streams = {transport, *(stream for stream in self._streams if not stream.is_closing())}
        return reader


async def _no_status() -> int:
    """Exit codes travel in the stream, which saves a request."""
    return 0

"""What runs on a worker: harness sessions, whose every request goes back to the coordinator."""

import asyncio
import functools
import platform
from concurrent.futures import Future
from importlib.metadata import version
from pathlib import Path
from typing import Any

from meta_harness.core.config.search import SandboxConfig
from meta_harness.errors import RequestError, SandboxError
from meta_harness.evaluation.cluster.link import ClusterLink
from meta_harness.records import Step, digest
from meta_harness.runtime.session import HarnessSession
from meta_harness.sandbox import open_sandbox

START_TIMEOUT_S = 120
"""For a worker's task to begin, which takes a free thread and perhaps the import of Prefect."""
_SHARED_CODE = (
    "evaluation/cluster/*.py",
    "harness/*.py",
    "runtime/*.py",
    "sandbox/**/*.py",
    "core/config/sandbox.py",
    "records.py",
)


@functools.cache
def fingerprint() -> str:
    """Equal on two machines that run a candidate with the same code."""
    package = Path(__file__).parents[2]
    code = [path.read_text("utf-8") for pattern in _SHARED_CODE for path in sorted(package.glob(pattern))]
    python = ".".join(platform.python_version_tuple()[:2])
    return f"meta-harness {version('meta-harness-flows')} (code {digest(code, length=8)}) on Python {python}"


class _Door:
    """A handler on the worker's own port that takes one connection, and holds it open for the task."""

    def __init__(self) -> None:
        self.comm: Future[Any] = Future()
        self.left = asyncio.Event()

    async def enter(self, comm: Any) -> None:
        self.comm.set_result(comm)
        await self.left.wait()
        comm.abort()


_doors: dict[str, _Door] = {}


def expect(ticket: str, dask_worker: Any) -> None:
    """Lets in whoever names the secret `ticket` first. Runs on the worker's event loop."""
    door = _doors[ticket] = _Door()

    async def enter(comm: Any) -> None:
        del dask_worker.handlers[ticket]
        await door.enter(comm)

    def expire() -> None:
        dask_worker.handlers.pop(ticket, None)
        if _doors.pop(ticket, None):
            door.left.set()

    dask_worker.handlers[ticket] = enter
    asyncio.get_running_loop().call_later(START_TIMEOUT_S, expire)


def host_sandboxes(ticket: str) -> None:
    """The one task of a worker. It ends, with all its sandboxes, when the coordinator's connection does."""
    from distributed import get_worker, secede

    # Dask runs a task again on a worker that has restarted, where nobody is waiting for it.
    if door := _doors.pop(ticket, None):
        loop = get_worker().loop.asyncio_loop
        secede()
        try:
            comm = door.comm.result(START_TIMEOUT_S)
            asyncio.run_coroutine_threadsafe(_Station().serve(comm), loop).result()
        finally:
            loop.call_soon_threadsafe(door.left.set)


class _CoordinatorError(Exception):
    """Stands for an exception that the coordinator keeps, by its number."""


class _Host:
    def __init__(self, link: ClusterLink, session: int, number: int) -> None:
        self._link, self._address = link, (session, number)

    def record(self, step: Step) -> None:
        self._link.tell("record", *self._address, tuple(step))

    def restart(self) -> None:
        self._link.tell("restart", *self._address)

    async def call(self, service: str, arguments: dict[str, Any]) -> Any:
        kind, value = await self._link.ask("call", *self._address, service, arguments)
        if kind == "refused":
            raise RequestError(*value)
        if kind == "raised":
            raise _CoordinatorError(value)
        return value


class _Station:
    """The sessions keep time here, so neither the network nor a frozen worker uses up a candidate's."""

    def __init__(self) -> None:
        self._sessions: dict[int, tuple[HarnessSession, dict[int, _Host]]] = {}

    async def serve(self, comm: Any) -> None:
        await comm.write("ready")
        self._link = ClusterLink(comm, self)
        try:
            await asyncio.shield(self._link.ended)
        finally:
            await self._link.close()
            await asyncio.gather(*map(self.close, list(self._sessions)), return_exceptions=True)

    async def ping(self) -> None:
        pass

    async def prepare(self, settings: dict[str, Any], owner: str, hidden: list[str]) -> str | None:
        """Returns why this machine cannot give that sandbox, if so."""
        self._config = SandboxConfig.model_validate(settings)
        try:
            self._sandbox = await asyncio.to_thread(
                open_sandbox, self._config, owner=Path(owner), hidden=[Path(path) for path in hidden]
            )
        except SandboxError as error:
            return str(error.__cause__ or error)
        return None

    async def open(self, number: int, source: str, task: dict[str, Any], concurrency: int) -> None:
        session = HarnessSession(self._sandbox, self._config, source, task, concurrency)
        self._sessions[number] = await session.__aenter__(), {}

    async def close(self, number: int) -> None:
        if opened := self._sessions.pop(number, None):
            await opened[0].__aexit__()

    async def work(self, number: int, host_number: int, method: str, options: dict[str, Any]) -> Any:
        session, teachers = self._sessions[number]
        host = _Host(self._link, number, host_number)
        if method != "solve":
            # A session that restarts tells its hosts apart by identity.
            host = teachers.setdefault(host_number, host)
        try:
            return "done", await getattr(session, method)(host=host, **options)
        except _CoordinatorError as error:
            return "raised", error.args[0]

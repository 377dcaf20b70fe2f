"""What runs on a worker: a candidate's actor, and the Dask tasks that call it."""

import asyncio
import functools
import itertools
import platform
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from meta_harness.errors import (
    SandboxError,
)
from meta_harness.evaluation.cluster.tasks import drain, spawn
from meta_harness.records import Candidate, Outcome, Step, digest
from meta_harness.runtime import Runtime

T = TypeVar("T")

POLL_S = 0.5
LEARNING = 0
"""The number of the host that answers while a candidate learns."""
_SHARED_CODE = (
    "evaluation/cluster/*.py",
    "harness/*.py",
    "runtime/**/*.py",
    "models/**/*.py",
    "inputs/*.py",
    "sandbox/**/*.py",
    "core/config/*.py",
    "records.py",
)
Trace = list[Step | None]
"""The steps that the coordinator has not seen yet. None stands for a restart."""
Result = tuple[Outcome | BaseException, Trace]


@dataclass(frozen=True)
class Job:
    """A call of a method of the session, with the number of its host."""

    host: int
    method: str
    arguments: dict[str, Any]


class HostError(Exception):
    """Stands for an exception that the coordinator keeps, since a provider's message may quote a key."""


def train(candidate: str, jobs: list[Job]) -> list[Result]:
    """The Dask task that has a candidate, named by its actor's key, learn. Stops at the first failure."""
    return _with_actor(candidate, lambda actor: actor.train(jobs))


def solve(candidate: str, samples: list[Job]) -> list[Result]:
    """The Dask task that returns a trained candidate's outcome and steps on each sample."""
    return _with_actor(candidate, lambda actor: actor.solve(samples))


def keep_sandbox(candidate: str) -> None:
    """The Dask task that lasts as long as a candidate's sandbox on one worker."""
    _with_actor(candidate, lambda actor: actor.keep_sandbox())


def _with_actor(key: str, work: Callable[["CandidateActor"], Coroutine[Any, Any, T]]) -> T:
    from distributed import get_worker, secede

    worker = get_worker()
    # The sandbox does the computing, so the worker's thread is free for other tasks.
    secede()
    return asyncio.run_coroutine_threadsafe(work(worker.state.actors[key]), worker.loop.asyncio_loop).result()


@functools.cache
def fingerprint() -> str:
    """Equal on two machines that run a candidate with the same code."""
    package = Path(__file__).parents[2]
    code = [path.read_text("utf-8") for pattern in _SHARED_CODE for path in sorted(package.glob(pattern))]
    python = ".".join(platform.python_version_tuple()[:2])
    return f"meta-harness {version('meta-harness-flows')} (code {digest(code, length=8)}) on Python {python}"


class CandidateActor:
    """A candidate on one worker. Its time is counted there, so the network uses up none of it."""

    def __init__(self, runtime: Runtime, candidate: Candidate, task: Mapping[str, Any]) -> None:
        from distributed import get_worker

        self._runtime, self._candidate, self._task = runtime, candidate, task
        self._actors = get_worker().state.actors
        self._opened, self._closed = asyncio.Event(), asyncio.Event()
        self._requests: asyncio.Queue[tuple[Any, ...]] = asyncio.Queue()
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()
        self._running: set[asyncio.Task[Outcome]] = set()
        self._learning = _WorkerHost(self, LEARNING)

    async def obstacle(self) -> str | None:
        """Why this machine cannot give the sandbox, if so."""
        try:
            await asyncio.to_thread(lambda: self._runtime.sandbox)
        except SandboxError as error:
            return str(error.__cause__ or error)
        return None

    async def keep_sandbox(self) -> None:
        async with self._runtime.session(self._candidate, self._task) as self._session:
            self._opened.set()
            # Dask drops the actor if the coordinator dies.
            while not self._closed.is_set() and self in self._actors.values():
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._closed.wait(), POLL_S)
            for job in self._running:
                job.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)

    async def opened(self) -> None:
        await self._opened.wait()

    async def close(self) -> None:
        self._closed.set()

    async def train(self, jobs: list[Job]) -> list[Result]:
        results = []
        for job in jobs:
            results.append(await self._run(job, self._learning))
            if not isinstance(outcome := results[-1][0], Outcome) or outcome.status != "ok":
                break
        return results

    async def solve(self, jobs: list[Job]) -> list[Result]:
        return await asyncio.gather(*(self._run(job, _WorkerHost(self, job.host)) for job in jobs))

    async def requests(self) -> list[tuple[Any, ...]]:
        """Those made since the last call. Returns soon even with none, which shows that the worker lives."""
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_S):
                first = await self._requests.get()
            return [first, *drain(self._requests)]
        return []

    async def reply(self, replies: list[tuple[int, Any]]) -> None:
        for number, reply in replies:
            if (waiting := self._replies.get(number)) and not waiting.done():
                (waiting.set_exception if isinstance(reply, Exception) else waiting.set_result)(reply)

    async def ask(self, *request: Any) -> Any:
        number = next(self._numbers)
        self._replies[number] = asyncio.get_running_loop().create_future()
        self._requests.put_nowait((number, *request))
        try:
            return await self._replies[number]
        finally:
            del self._replies[number]

    async def _run(self, job: Job, host: "_WorkerHost") -> Result:
        work = spawn(self._running, getattr(self._session, job.method)(host=host, **job.arguments))
        [outcome] = await asyncio.gather(work, return_exceptions=True)
        return outcome, host.take_trace()


class _WorkerHost:
    """Steps travel with the next request or with the result, which keeps them in order."""

    def __init__(self, actor: CandidateActor, number: int) -> None:
        self._actor, self._number = actor, number
        self._trace: Trace = []

    def record(self, step: Step) -> None:
        self._trace.append(step)

    def restart(self) -> None:
        self._trace.append(None)

    async def call(self, service: str, arguments: dict[str, Any]) -> Any:
        if service == "http":
            # What writes to the app's connection cannot leave this machine, so its stream comes whole.
            arguments = {name: value for name, value in arguments.items() if name != "send"}
        return await self._actor.ask(self._number, self.take_trace(), service, arguments)

    def take_trace(self) -> Trace:
        trace, self._trace = self._trace, []
        return trace

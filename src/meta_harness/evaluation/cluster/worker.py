"""The coordinator's side of one worker: it submits the tasks, answers the requests, and notices a loss."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import orjson

from meta_harness.errors import (
    MetaHarnessError,
    RequestError,
    SandboxError,
)
from meta_harness.evaluation.cluster.actor import (
    LEARNING,
    POLL_S,
    CandidateActor,
    HostError,
    Job,
    Result,
    Trace,
    fingerprint,
    solve,
    train,
)
from meta_harness.evaluation.cluster.tasks import cancel, drain, spawn
from meta_harness.records import Candidate, Outcome, Step
from meta_harness.runtime import Runtime
from meta_harness.runtime.execution import Host

if TYPE_CHECKING:
    from meta_harness.evaluation.cluster import Cluster


_FINISH_S = 5


class WorkerLostError(Exception):
    """A worker died, fell silent or broke. It says nothing about the candidate."""


class LearningHost:
    """Keeps the replies of the traced pass, and gives them again to a worker that repeats it."""

    def __init__(self, host: Host, replies: dict[tuple[bytes, int], Any]) -> None:
        self.traced = False
        self._host, self._replies = host, replies
        self._asked: Counter[bytes] = Counter()

    def record(self, step: Step) -> None:
        if self.traced:
            self._host.record(step)

    def restart(self) -> None:
        self._asked.clear()
        if self.traced:
            self._host.restart()

    async def call(self, service: str, arguments: dict[str, Any]) -> Any:
        request = orjson.dumps([service, arguments])
        self._asked[request] += 1
        key = request, self._asked[request]
        if self.traced or key not in self._replies:
            self._replies[key] = await self._host.call(service, arguments)
        return self._replies[key]


class Worker:
    """The coordinator's side of a CandidateActor. Any fault of the worker raises WorkerLostError."""

    def __init__(self, cluster: "Cluster", address: str) -> None:
        self.address, self.load = address, 0
        self._cluster = cluster
        self._lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._futures: list[Any] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        self._sandbox: asyncio.Task[Any] | None = None
        self._hosts: dict[int, Host] = {}
        self._learning: LearningHost | None = None
        self._calls: defaultdict[int, set[asyncio.Task[None]]] = defaultdict(set)
        self._replies: asyncio.Queue[tuple[int, Any]] = asyncio.Queue()
        self._errors: dict[int, Exception] = {}

    @property
    def alive(self) -> bool:
        return not self._lost.done()

    async def open(self, runtime: Runtime, candidate: Candidate, task: dict[str, Any]) -> None:
        """Raises if the worker has other code, or not the same sandbox."""
        client, launcher = self._cluster.client, self._cluster.launcher
        if (theirs := await self._call(self._fingerprint, timed=True)) != fingerprint():
            raise MetaHarnessError(
                f"Worker {self.address} has {theirs}, and this machine has {fingerprint()}. "
                "Install the same on both, and restart the worker."
            )
        actor = self._submit(CandidateActor, runtime, candidate, task, actor=True)
        self._futures.append(actor)
        self._actor = await self._call(actor.result, timed=True)
        spawn(self._tasks, self._collect_requests())
        spawn(self._tasks, self._send_replies())
        if obstacle := await self._ask("obstacle"):
            raise SandboxError(
                f"Worker {self.address} cannot give the `{runtime.config.kind}` sandbox that this machine "
                f"uses: {obstacle}. Mend or retire that worker, or set a [sandbox] kind that all have."
            )
        self._futures.append(launcher.keep_sandbox(client, self.address, actor.key))
        self._sandbox = spawn(self._tasks, self._call(self._futures[-1].result))
        await self._ask("opened")

    async def close(self) -> None:
        with suppress(WorkerLostError):
            if self._sandbox:
                await self._ask("close")
                await asyncio.wait([self._sandbox], timeout=_FINISH_S)
        await cancel(self._tasks.union(*self._calls.values()))
        with suppress(OSError):
            await self._cluster.call(self._cluster.client.cancel, self._futures)

    async def train(self, jobs: list[Job], host: LearningHost, *, traced: bool = False) -> Outcome:
        """The first host is kept, since a sandbox that restarts learns again."""
        self._hosts[LEARNING] = host = self._learning = self._learning or host
        host.traced = traced
        try:
            outcome = (await self._run(train, jobs))[-1]
        finally:
            host.traced = False
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def solve(self, jobs: list[tuple[Job, Host]]) -> list[Outcome | Exception]:
        self._hosts |= {job.host: host for job, host in jobs}
        try:
            outcomes = await self._run(solve, [job for job, _ in jobs])
        finally:
            for job, _ in jobs:
                del self._hosts[job.host]
        self._cluster.solved[self.address] += sum(isinstance(each, Outcome) for each in outcomes)
        return outcomes

    async def _run(self, task: Callable[..., list[Result]], jobs: list[Job]) -> list[Outcome | Exception]:
        future = self._submit(task, self._actor.key, jobs)
        try:
            results = await self._call(future.result)
        finally:
            future.release()
            await cancel({call for job in jobs for call in self._calls.pop(job.host, ())})
        outcomes: list[Outcome | Exception] = []
        for job, (outcome, trace) in zip(jobs, results, strict=False):
            _record(trace, self._hosts[job.host])
            if isinstance(outcome, HostError):
                outcome = self._errors[outcome.args[0]]
            elif not isinstance(outcome, Outcome):
                outcome = self._lose(f"{type(outcome).__name__}: {outcome}")
            outcomes.append(outcome)
        return outcomes

    async def _collect_requests(self) -> None:
        while True:
            for number, host, trace, *request in await self._ask("requests", timed=True):
                if host in self._hosts:
                    _record(trace, self._hosts[host])
                    spawn(self._calls[host], self._answer(number, self._hosts[host], *request))

    async def _answer(self, number: int, host: Host, service: str, arguments: dict[str, Any]) -> None:
        try:
            reply = await host.call(service, arguments)
        except RequestError as error:
            reply = RequestError(str(error), error.kind)
        except Exception as error:
            self._errors[number], reply = error, HostError(number)
        self._replies.put_nowait((number, reply))

    async def _send_replies(self) -> None:
        while True:
            await self._ask("reply", [await self._replies.get(), *drain(self._replies)])

    async def _fingerprint(self) -> str:
        try:
            return str((await self._cluster.client.run(fingerprint, workers=[self.address]))[self.address])
        except (ImportError, AttributeError) as error:
            return f"no meta-harness that can be used ({error})"

    def _submit(self, function: Any, *arguments: Any, **options: Any) -> Any:
        return self._cluster.client.submit(
            function, *arguments, workers=[self.address], pure=False, **options
        )

    async def _ask(self, method: str, *arguments: Any, timed: bool = False) -> Any:
        return await self._call(lambda: getattr(self._actor, method)(*arguments), timed=timed)

    async def _call(self, function: Callable[[], Awaitable[Any]], *, timed: bool = False) -> Any:
        """Dask would wait for a dead worker to come back, so this also ends when the worker is lost."""
        call = asyncio.ensure_future(self._cluster.call(function))
        timeout_s, waited_s = self._cluster.settings.timeout_s, 0.0
        try:
            while self.alive:
                await asyncio.wait([call, self._lost], timeout=POLL_S, return_when=asyncio.FIRST_COMPLETED)
                if call.done():
                    return call.result()
                # Not by the clock: a coordinator that was busy or suspended must not blame the worker.
                waited_s += POLL_S
                if self._futures and self._futures[0].status not in ("pending", "finished"):
                    self._lose("its connection broke")
                elif timed and waited_s > timeout_s:
                    self._lose(f"it was silent for {timeout_s:g} s")
        except Exception as error:
            broke = isinstance(error, OSError) or (self._futures and self._futures[0].status == "lost")
            self._lose("its connection broke" if broke else f"{type(error).__name__}: {error}")
        finally:
            call.cancel()
        raise self._lose(self._lost.result())

    def _lose(self, reason: str) -> WorkerLostError:
        if self.alive:
            self._lost.set_result(reason)
            self._cluster.observer.note(
                f"Worker {self.address} is lost after {self._cluster.solved[self.address]:,} trials: "
                f"{reason.rstrip('.')}. Its samples go to the others."
            )
        return WorkerLostError(f"{self.address}: {self._lost.result()}")


def _record(trace: Trace, host: Host) -> None:
    for step in trace:
        if step is None:
            host.restart()
        else:
            host.record(step)

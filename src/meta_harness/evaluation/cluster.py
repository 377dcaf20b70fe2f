"""A runtime whose sandboxes are on the workers of a Dask cluster.

On each worker a candidate is a Dask actor, which the tasks `train` and `solve` are run on. The coordinator,
which holds the workspace, collects the harness's requests from the actor and answers them as it would
locally. So keys, labels, the call cache, the budget and the provider's limit never leave it.
"""

import asyncio
import functools
import itertools
import logging
import math
import platform
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self, TypeVar

import orjson

from meta_harness.core.config.search import ClusterConfig
from meta_harness.core.observer import Observer
from meta_harness.errors import (
    IncompleteError,
    InputError,
    MetaHarnessError,
    RequestError,
    SandboxError,
    UnscoredError,
)
from meta_harness.records import Candidate, Outcome, SolveLimits, Step, digest
from meta_harness.runtime import Runtime
from meta_harness.runtime.execution import Host

T = TypeVar("T")

_POLL_S = 0.5
_FINISH_S = 5
_TASKS_A_SECOND = 50
"""Samples share a task only as far as is needed to keep to this, since a task waits for its slowest."""
_MOST_LOSSES = 3
"""So that a sample which brings machines down cannot go through a whole cluster."""
_LEARNING = 0
"""The number of the host that answers while a candidate learns."""
_SHARED_CODE = (
    "evaluation/cluster.py",
    "harness/*.py",
    "runtime/*.py",
    "sandbox/**/*.py",
    "core/config/*.py",
    "records.py",
)
_LOCAL_SETTINGS: dict[str, Any] = {
    # Dask would set these, such as OMP_NUM_THREADS, in this process too, and slow the local model.
    "distributed.nanny.pre-spawn-environ": {},
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
}

Trace = list[Step | None]
"""The steps that the coordinator has not seen yet. None stands for a restart."""

Result = tuple[Outcome | BaseException, Trace]


@dataclass(frozen=True)
class Job:
    """A call of a method of the session, with the number of its host."""

    host: int
    method: str
    arguments: dict[str, Any]


class _HostError(Exception):
    """Stands for an exception that the coordinator keeps, since a provider's message may quote a key."""


class _WorkerLostError(Exception):
    """A worker died, fell silent or broke. It says nothing about the candidate."""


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
    package = Path(__file__).parents[1]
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
        self._learning = _WorkerHost(self, _LEARNING)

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
                    await asyncio.wait_for(self._closed.wait(), _POLL_S)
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
            async with asyncio.timeout(_POLL_S):
                first = await self._requests.get()
            return [first, *_drain(self._requests)]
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
        work = _spawn(self._running, getattr(self._session, job.method)(host=host, **job.arguments))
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
        return await self._actor.ask(self._number, self.take_trace(), service, arguments)

    def take_trace(self) -> Trace:
        trace, self._trace = self._trace, []
        return trace


class Launcher:
    """Opens the client, and submits the long task of each worker. A flow has Prefect do both."""

    def open_client(self, stack: ExitStack, address: str, options: dict[str, Any]) -> Any:
        from distributed import Client

        client = Client(address, **options)
        stack.callback(client.close)
        return client

    def keep_sandbox(self, client: Any, worker: str, candidate: str) -> Any:
        return client.submit(keep_sandbox, candidate, workers=[worker], pure=False)


class Cluster(Runtime):
    """Connects when a session first needs it, and again after `close`."""

    def __init__(self, config: ClusterConfig, local: Runtime, trials: int, observer: Observer) -> None:
        """`trials` is how many run at once, over all workers, unless the settings say."""
        self.concurrency = config.trials or trials
        super().__init__(local.config, local.owner, local.hidden, self.concurrency, observer, local.app)
        self.settings, self.local, self.observer = config, local, observer
        self.launcher = Launcher()
        self.client: Any = None
        self.solved: Counter[str] = Counter()
        """How many samples each worker has finished, by address."""
        self._stack = ExitStack()

    def session(self, candidate: Candidate, task: Mapping[str, Any]) -> "ClusterSession":  # type: ignore[override]
        # With `auto`, workers could choose differently, and a score would depend on where it was made.
        config = self.config.model_copy(update={"kind": self.local.sandbox.name})
        runtime = Runtime(config, self.owner, self.hidden, self.concurrency, Observer(), self.app)
        return ClusterSession(self, runtime, candidate, task)

    def close(self) -> None:
        self.client = None
        self._stack.close()

    async def call(self, function: Callable[..., Awaitable[Any]], *arguments: Any, **options: Any) -> Any:
        """Calls Dask on the client's own event loop, where its methods are asynchronous."""

        async def there() -> Any:
            with self.client.as_current():
                return await function(*arguments, **options)

        return await asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(there(), self.client.loop.asyncio_loop)
        )

    async def addresses(self) -> list[str]:
        """Of the workers. Gives a cluster with none a while to start one."""
        timeout_s = self.settings.timeout_s
        try:
            self.client = self.client or self._connect()
            deadline = time.monotonic() + timeout_s
            while True:
                found = await self.call(self.client.nthreads, callback_timeout=timeout_s)
                if found or time.monotonic() > deadline:
                    return sorted(found)
                await asyncio.sleep(_POLL_S)
        except (OSError, RuntimeError, TypeError, AttributeError) as error:
            raise MetaHarnessError(
                f"The Dask scheduler `{self.settings.scheduler}` cannot be used: {error}. "
                "Start it, check Dask's TLS settings, or remove [cluster] to evaluate on this machine."
            ) from None

    def _connect(self) -> Any:
        if not (find_spec("distributed") and find_spec("prefect_dask")):
            raise InputError(
                "[cluster] needs Dask. Run `pip install 'meta-harness-flows[dask]'`, or remove the table."
            )
        address = str(self.settings.scheduler)
        options = {"timeout": self.settings.timeout_s, "set_as_default": False, "direct_to_workers": True}
        if address == "local":
            local = _local_cluster(self._stack, self.settings.local_workers)
            address, options["security"] = local.scheduler_address, local.security
        else:
            _check_tls(address)
        return self.launcher.open_client(self._stack, address, options)


class ClusterSession:
    """As HarnessSession. One worker's learning is traced, and the others repeat it as samples need them."""

    def __init__(
        self, cluster: Cluster, runtime: Runtime, candidate: Candidate, task: Mapping[str, Any]
    ) -> None:
        self._cluster, self._runtime, self._candidate, self._task = cluster, runtime, candidate, dict(task)
        self._workers: list[_Worker] = []
        self._trained: list[_Worker] = []
        self._training: set[_Worker] = set()
        self._lessons: list[Job] = []
        self._replies: dict[tuple[bytes, int], Any] = {}
        self._waiting: asyncio.Queue[tuple[Job, Host, asyncio.Future[Outcome]]] = asyncio.Queue()
        self._numbers = itertools.count(_LEARNING + 1)
        self._tasks: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._last_fault = "no worker answered"

    async def __aenter__(self) -> Self:
        cluster = self._cluster
        self._workers = [_Worker(cluster, address) for address in await cluster.addresses()]
        try:
            opening = (worker.open(self._runtime, self._candidate, self._task) for worker in self._workers)
            for error in await asyncio.gather(*opening, return_exceptions=True):
                if isinstance(error, _WorkerLostError):
                    self._last_fault = str(error)
                elif error:
                    raise error
        except BaseException:
            await self.__aexit__()
            raise
        self._unused = [worker for worker in self._workers if worker.alive]
        self._share = math.ceil(cluster.concurrency / (len(self._unused) or 1))
        if any(worker.address not in cluster.solved for worker in self._unused):
            cluster.solved.update({worker.address: 0 for worker in self._unused})
            cluster.observer.note(f"Cluster: {len(self._unused)} worker(s) at {cluster.settings.scheduler}")
        _spawn(self._tasks, self._submit_samples())
        return self

    async def __aexit__(self, *_: object) -> None:
        await _cancel(self._tasks)
        await asyncio.gather(*(worker.close() for worker in self._workers))

    async def load(self, host: Host) -> Outcome:
        return await self._teach(host, "load")

    async def learn(self, examples: Iterable[Mapping[str, Any]], host: Host) -> Outcome:
        return await self._teach(host, "learn", examples=list(examples))

    async def freeze(self, host: Host) -> Outcome:
        return await self._teach(host, "freeze")

    async def solve(self, query: Any, host: Host, seed: int = 0, terms: SolveLimits | None = None) -> Outcome:
        """A try that loses its worker is forgotten, and the next finds its calls in the cache."""
        if terms:
            raise InputError("This domain times its own trials, so they cannot be spread. Remove [cluster].")
        for _ in range(_MOST_LOSSES):
            outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
            job = Job(next(self._numbers), "solve", {"query": query, "seed": seed})
            self._waiting.put_nowait((job, host, outcome))
            try:
                return await outcome
            except _WorkerLostError as error:
                self._last_fault = str(error)
                host.restart()
        raise UnscoredError(f"{_MOST_LOSSES} workers were lost under one sample; {self._last_fault}")

    async def _teach(self, host: Host, method: str, **arguments: Any) -> Outcome:
        self._host = host
        self._lessons.append(Job(_LEARNING, method, arguments))
        for _ in range(_MOST_LOSSES):
            if trained := [worker for worker in self._trained if worker.alive]:
                worker, jobs = trained[0], self._lessons[-1:]
            elif self._unused:
                worker, jobs = self._unused.pop(0), self._lessons
                host.restart()
            else:
                break
            self._trained = [worker]
            try:
                return await worker.train(jobs, _LearningHost(host, self._replies), traced=True)
            except _WorkerLostError as error:
                self._last_fault = str(error)
        raise self._incomplete()

    async def _repeat_learning(self, worker: "_Worker") -> None:
        """The candidate has learned once, so a failure to do so again is not held against it."""
        try:
            outcome = await worker.train(self._lessons, _LearningHost(self._host, self._replies))
            if outcome.status != "ok":
                raise MetaHarnessError(f"learning failed there: {outcome.error}")
            self._trained.append(worker)
        except _WorkerLostError as error:
            self._last_fault = str(error)
        except Exception as error:
            self._last_fault = f"{worker.address}: {error}"
            self._cluster.observer.note(f"{self._candidate.name} goes on without worker {self._last_fault}")
        finally:
            self._training.discard(worker)
            self._changed.set()

    async def _submit_samples(self) -> None:
        batch = [await self._waiting.get()]
        started, before = time.monotonic(), self._cluster.solved.total()
        while True:
            rate = (self._cluster.solved.total() - before) / (time.monotonic() - started + _POLL_S)
            batch += _drain(self._waiting, int(rate / _TASKS_A_SECOND))
            if worker := await self._least_busy():
                worker.load += len(batch)
                _spawn(self._tasks, self._solve_on(worker, batch))
            else:
                for _, _, outcome in batch:
                    _settle(outcome, self._incomplete())
            batch = [await self._waiting.get()]

    async def _solve_on(
        self, worker: "_Worker", batch: list[tuple[Job, Host, asyncio.Future[Outcome]]]
    ) -> None:
        try:
            results = await worker.solve([(job, host) for job, host, _ in batch])
        except Exception as error:
            results = [error] * len(batch)
        worker.load -= len(batch)
        self._changed.set()
        for (_, _, outcome), result in zip(batch, results, strict=True):
            _settle(outcome, result)

    async def _least_busy(self) -> "_Worker | None":
        while True:
            ready = [worker for worker in self._trained if worker.alive]
            wanted = 1 + self._waiting.qsize() + sum(worker.load for worker in ready)
            while self._unused and len(ready) + len(self._training) < wanted:
                self._training.add(worker := self._unused.pop(0))
                _spawn(self._tasks, self._repeat_learning(worker))
            least = min(ready, key=lambda worker: worker.load, default=None)
            # While others are learning, the first must not be handed the whole cluster's samples.
            if not self._training or (least and least.load < self._share):
                return least
            self._changed.clear()
            await self._changed.wait()

    def _incomplete(self) -> IncompleteError:
        return IncompleteError(
            f"The evaluation of {self._candidate.name} is incomplete: it has no worker left "
            f"({self._last_fault}). Nothing was scored as wrong. Start workers, or remove [cluster], "
            "and run the command again to do only what is missing."
        )


class _LearningHost:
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


class _Worker:
    """The coordinator's side of a CandidateActor. Any fault of the worker raises _WorkerLostError."""

    def __init__(self, cluster: Cluster, address: str) -> None:
        self.address, self.load = address, 0
        self._cluster = cluster
        self._lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._futures: list[Any] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        self._sandbox: asyncio.Task[Any] | None = None
        self._hosts: dict[int, Host] = {}
        self._learning: _LearningHost | None = None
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
        _spawn(self._tasks, self._collect_requests())
        _spawn(self._tasks, self._send_replies())
        if obstacle := await self._ask("obstacle"):
            raise SandboxError(
                f"Worker {self.address} cannot give the `{runtime.config.kind}` sandbox that this machine "
                f"uses: {obstacle}. Mend or retire that worker, or set a [sandbox] kind that all have."
            )
        self._futures.append(launcher.keep_sandbox(client, self.address, actor.key))
        self._sandbox = _spawn(self._tasks, self._call(self._futures[-1].result))
        await self._ask("opened")

    async def close(self) -> None:
        with suppress(_WorkerLostError):
            if self._sandbox:
                await self._ask("close")
                await asyncio.wait([self._sandbox], timeout=_FINISH_S)
        await _cancel(self._tasks.union(*self._calls.values()))
        with suppress(OSError):
            await self._cluster.call(self._cluster.client.cancel, self._futures)

    async def train(self, jobs: list[Job], host: _LearningHost, *, traced: bool = False) -> Outcome:
        """The first host is kept, since a sandbox that restarts learns again."""
        self._hosts[_LEARNING] = host = self._learning = self._learning or host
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
            await _cancel({call for job in jobs for call in self._calls.pop(job.host, ())})
        outcomes: list[Outcome | Exception] = []
        for job, (outcome, trace) in zip(jobs, results, strict=False):
            _record(trace, self._hosts[job.host])
            if isinstance(outcome, _HostError):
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
                    _spawn(self._calls[host], self._answer(number, self._hosts[host], *request))

    async def _answer(self, number: int, host: Host, service: str, arguments: dict[str, Any]) -> None:
        try:
            reply = await host.call(service, arguments)
        except RequestError as error:
            reply = RequestError(str(error), error.kind)
        except Exception as error:
            self._errors[number], reply = error, _HostError(number)
        self._replies.put_nowait((number, reply))

    async def _send_replies(self) -> None:
        while True:
            await self._ask("reply", [await self._replies.get(), *_drain(self._replies)])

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
                await asyncio.wait([call, self._lost], timeout=_POLL_S, return_when=asyncio.FIRST_COMPLETED)
                if call.done():
                    return call.result()
                # Not by the clock: a coordinator that was busy or suspended must not blame the worker.
                waited_s += _POLL_S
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

    def _lose(self, reason: str) -> _WorkerLostError:
        if self.alive:
            self._lost.set_result(reason)
            self._cluster.observer.note(
                f"Worker {self.address} is lost after {self._cluster.solved[self.address]:,} trials: "
                f"{reason.rstrip('.')}. Its samples go to the others."
            )
        return _WorkerLostError(f"{self.address}: {self._lost.result()}")


def _record(trace: Trace, host: Host) -> None:
    for step in trace:
        if step is None:
            host.restart()
        else:
            host.record(step)


def _settle(future: asyncio.Future[Outcome], result: Outcome | Exception) -> None:
    if future.done():
        return
    if isinstance(result, Exception):
        future.set_exception(result)
    else:
        future.set_result(result)


def _drain(queue: asyncio.Queue[T], most: float = math.inf) -> list[T]:
    return [queue.get_nowait() for _ in range(int(min(queue.qsize(), most)))]


def _spawn(tasks: set[asyncio.Task[T]], work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """The task is in `tasks` while it runs. Its exception is not logged, as losses are noted already."""

    def done(task: asyncio.Task[T]) -> None:
        tasks.discard(task)
        if not task.cancelled():
            task.exception()

    tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(done)
    return task


async def _cancel(tasks: set[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _check_tls(address: str) -> None:
    """A client that finds this out by itself takes a minute to close."""
    from distributed import Security

    security = Security().get_connection_args("client")
    if address.startswith("tls://") and not security["ssl_context"]:
        raise InputError(
            f"{address} needs a certificate. Set DASK_DISTRIBUTED__COMM__TLS__CA_FILE and "
            "DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT."
        )
    if address.startswith("tcp://") and security["require_encryption"]:
        raise InputError("Dask's settings require encryption, so [cluster] scheduler must begin with tls://.")


def _local_cluster(stack: ExitStack, workers: int) -> Any:
    import dask
    from distributed import LocalCluster

    stack.enter_context(dask.config.set(_LOCAL_SETTINGS))
    cluster = LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        memory_limit=0,
        host="127.0.0.1",
        # Whoever can connect to Dask can run code, and that would include a proposer's sandbox.
        security=True,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.CRITICAL,
    )
    return stack.enter_context(cluster)

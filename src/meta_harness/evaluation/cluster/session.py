"""Spreads one candidate's samples over the workers, and repeats those of a worker that is lost."""

import asyncio
import itertools
import math
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from meta_harness.core.text import counted
from meta_harness.errors import (
    IncompleteError,
    InputError,
    MetaHarnessError,
    UnscoredError,
)
from meta_harness.evaluation.cluster.actor import (
    LEARNING,
    POLL_S,
    Job,
)
from meta_harness.evaluation.cluster.tasks import cancel, drain, spawn
from meta_harness.evaluation.cluster.worker import LearningHost, Worker, WorkerLostError
from meta_harness.records import Candidate, Outcome, SolveLimits
from meta_harness.runtime import Runtime
from meta_harness.runtime.execution import Host

if TYPE_CHECKING:
    from meta_harness.evaluation.cluster import Cluster


_TASKS_A_SECOND = 50
"""Samples share a task only as far as is needed to keep to this, since a task waits for its slowest."""
_MOST_LOSSES = 3
"""So that a sample which brings machines down cannot go through a whole cluster."""


class ClusterSession:
    """As HarnessSession. One worker's learning is traced, and the others repeat it as samples need them."""

    def __init__(
        self, cluster: "Cluster", runtime: Runtime, candidate: Candidate, task: Mapping[str, Any]
    ) -> None:
        self._cluster, self._runtime, self._candidate, self._task = cluster, runtime, candidate, dict(task)
        self._workers: list[Worker] = []
        self._trained: list[Worker] = []
        self._training: set[Worker] = set()
        self._lessons: list[Job] = []
        self._replies: dict[tuple[bytes, int], Any] = {}
        self._waiting: asyncio.Queue[tuple[Job, Host, asyncio.Future[Outcome]]] = asyncio.Queue()
        self._numbers = itertools.count(LEARNING + 1)
        self._tasks: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._last_fault = "no worker answered"

    async def __aenter__(self) -> Self:
        cluster = self._cluster
        self._workers = [Worker(cluster, address) for address in await cluster.addresses()]
        try:
            opening = (worker.open(self._runtime, self._candidate, self._task) for worker in self._workers)
            for error in await asyncio.gather(*opening, return_exceptions=True):
                if isinstance(error, WorkerLostError):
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
            workers = counted(len(self._unused), "worker")
            cluster.observer.note(f"Cluster: {workers} at {cluster.settings.scheduler}")
        spawn(self._tasks, self._submit_samples())
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel(self._tasks)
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
            except WorkerLostError as error:
                self._last_fault = str(error)
                host.restart()
        raise UnscoredError(f"{_MOST_LOSSES} workers were lost under one sample; {self._last_fault}")

    async def _teach(self, host: Host, method: str, **arguments: Any) -> Outcome:
        self._host = host
        self._lessons.append(Job(LEARNING, method, arguments))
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
                return await worker.train(jobs, LearningHost(host, self._replies), traced=True)
            except WorkerLostError as error:
                self._last_fault = str(error)
        raise self._incomplete()

    async def _repeat_learning(self, worker: Worker) -> None:
        """The candidate has learned once, so a failure to do so again is not held against it."""
        try:
            outcome = await worker.train(self._lessons, LearningHost(self._host, self._replies))
            if outcome.status != "ok":
                raise MetaHarnessError(f"learning failed there: {outcome.error}")
            self._trained.append(worker)
        except WorkerLostError as error:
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
            rate = (self._cluster.solved.total() - before) / (time.monotonic() - started + POLL_S)
            batch += drain(self._waiting, int(rate / _TASKS_A_SECOND))
            if worker := await self._least_busy():
                worker.load += len(batch)
                spawn(self._tasks, self._solve_on(worker, batch))
            else:
                for _, _, outcome in batch:
                    _settle(outcome, self._incomplete())
            batch = [await self._waiting.get()]

    async def _solve_on(self, worker: Worker, batch: list[tuple[Job, Host, asyncio.Future[Outcome]]]) -> None:
        try:
            results = await worker.solve([(job, host) for job, host, _ in batch])
        except Exception as error:
            results = [error] * len(batch)
        worker.load -= len(batch)
        self._changed.set()
        for (_, _, outcome), result in zip(batch, results, strict=True):
            _settle(outcome, result)

    async def _least_busy(self) -> Worker | None:
        while True:
            ready = [worker for worker in self._trained if worker.alive]
            wanted = 1 + self._waiting.qsize() + sum(worker.load for worker in ready)
            while self._unused and len(ready) + len(self._training) < wanted:
                self._training.add(worker := self._unused.pop(0))
                spawn(self._tasks, self._repeat_learning(worker))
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


def _settle(future: asyncio.Future[Outcome], result: Outcome | Exception) -> None:
    if future.done():
        return
    if isinstance(result, Exception):
        future.set_exception(result)
    else:
        future.set_result(result)

"""One candidate, taught one dataset, on as many workers as its samples can keep busy."""

import asyncio
import math
from contextlib import suppress
from typing import Self

from meta_harness.errors import IncompleteError, MetaHarnessError, UnscoredError
from meta_harness.evaluation.cluster.link import LostError
from meta_harness.evaluation.cluster.pool import Cluster
from meta_harness.evaluation.cluster.worker import RemoteWorker
from meta_harness.evaluation.trial import Runner, TrainedHarness
from meta_harness.inputs.datasets.load import Dataset
from meta_harness.records import Candidate, Sample, Trial

_LOSSES_A_SAMPLE = 3
"""So that a sample which brings machines down cannot go through a whole cluster."""


class Team:
    """As TrainedHarness. The first worker's learning is traced, and the others repeat it."""

    def __init__(self, run: Runner, cluster: Cluster, candidate: Candidate, dataset: Dataset) -> None:
        self._run, self._cluster, self._candidate, self._dataset = run, cluster, candidate, dataset
        self._opened: list[TrainedHarness] = []
        self._learners: dict[RemoteWorker, TrainedHarness] = {}
        self._loads: dict[RemoteWorker, int] = {}
        self._joining: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._wanted = 0
        self._last_fault = "no worker answered"

    async def __aenter__(self) -> Self:
        self._unused = await self._cluster.muster()
        self._share = math.ceil(self._cluster.trials / (len(self._unused) or 1))
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._joining:
            task.cancel()
        await asyncio.gather(*self._joining, return_exceptions=True)
        await asyncio.gather(*(learner.session.__aexit__() for learner in self._opened))

    async def learn(self, skipped: set[str] | None = None) -> list[Trial]:
        for worker in self._unused[:_LOSSES_A_SAMPLE]:
            self._unused.remove(worker)
            try:
                self._first = await self._open(worker)
                trials = await self._first.learn()
            except LostError as error:
                self._last_fault = f"{worker.address}: {error}"
            else:
                self._learners[worker], self._loads[worker] = self._first, 0
                return trials
        raise self._incomplete()

    async def trial(self, sample: Sample, repeat: int) -> Trial:
        """A try that loses its worker is forgotten, and the next finds its calls in the cache."""
        if self._first.failed:
            return await self._first.trial(sample, repeat)
        self._wanted += 1
        try:
            for _ in range(_LOSSES_A_SAMPLE):
                with suppress(LostError):
                    return await self._trial_on(await self._least_busy(), sample, repeat)
        finally:
            self._wanted -= 1
        raise UnscoredError(f"{_LOSSES_A_SAMPLE} workers were lost under one sample; {self._last_fault}")

    async def _trial_on(self, worker: RemoteWorker, sample: Sample, repeat: int) -> Trial:
        self._loads[worker] += 1
        try:
            trial = await self._learners[worker].trial(sample, repeat)
        except LostError as error:
            self._last_fault = f"{worker.address}: {error}"
            raise
        finally:
            self._loads[worker] -= 1
            self._changed.set()
        worker.trials += 1
        return trial

    async def _least_busy(self) -> RemoteWorker:
        while True:
            ready = [worker for worker in self._loads if worker.alive]
            while self._unused and len(ready) + len(self._joining) < self._wanted:
                task = asyncio.create_task(self._join(self._unused.pop(0)))
                self._joining.add(task)
            least = min(ready, key=self._loads.__getitem__, default=None)
            # While others are learning, the first must not be handed the whole cluster's samples.
            if least and (not self._joining or self._loads[least] < self._share):
                return least
            if not self._joining:
                raise self._incomplete()
            self._changed.clear()
            await self._changed.wait()

    async def _join(self, worker: RemoteWorker) -> None:
        """The candidate has learned once, so a failure to do so again is not held against it."""
        try:
            learner = await self._open(worker)
            outcome = (await learner.learn(predictions=self._first.predictions))[-1].grade
            if outcome.status != "ok":
                raise MetaHarnessError(f"learning failed there: {outcome.error}")
            self._learners[worker], self._loads[worker] = learner, 0
        except Exception as error:
            self._last_fault = f"{worker.address}: {error}"
            if worker.alive:
                self._run.observer.note(f"{self._candidate.name} goes on without worker {self._last_fault}")
        finally:
            self._joining.discard(asyncio.current_task())
            self._changed.set()

    async def _open(self, worker: RemoteWorker) -> TrainedHarness:
        learner = TrainedHarness(self._run, self._candidate, self._dataset, worker=worker)
        await learner.session.__aenter__()
        self._opened.append(learner)
        return learner

    def _incomplete(self) -> IncompleteError:
        return IncompleteError(
            f"The evaluation of {self._candidate.name} is incomplete: it has no worker left "
            f"({self._last_fault}). Nothing was scored as wrong. Start workers, or remove [cluster], "
            "and run the command again to do only what is missing."
        )

"""Evaluates in waves: run each trial up to its uncached calls, batch those, and run it again.

No process waits for a batch, so a wave holds all the samples of several candidates.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from meta_harness.core.config.model import ModelConfig
from meta_harness.errors import (
    BudgetExhaustedError,
    DeferredError,
    MetaHarnessError,
    ProviderUnavailableError,
    UnscoredError,
)
from meta_harness.evaluation.scheduler import TrialScheduler, Work
from meta_harness.evaluation.task import Task
from meta_harness.evaluation.trial import Runner
from meta_harness.models.batches.queue import BatchQueue
from meta_harness.models.batches.replay import Replay
from meta_harness.records import Candidate, Sample, Trial
from meta_harness.store.batches import open_batches
from meta_harness.store.layout import Layout

Job = Callable[[], Coroutine[Any, Any, None]]

MOST_WAVES = 8
"""After so many, the trials that are left finish with ordinary calls."""
# Each keeps its sandbox while it waits.
_MOST_JOBS = 8
# A prompt that holds the time differs after this long.
_REPEAT_AFTER_S = 1.0


def why_not_batched(task: Task) -> str | None:
    if not task.domain.servable:
        return f"a `{task.domain.name}` trial cannot be replayed"
    if task.config.objective.is_timed:
        return "[objective] names a latency, and a batch does not time its calls"
    if task.config.app and task.config.app.hosts:
        return "a replay would repeat the app's requests to `[app] hosts`"
    return None


class Waves:
    """Runs jobs in turn, each until it waits, then sends all their calls together."""

    def __init__(self, runner: Runner, layout: Layout, models: Sequence[ModelConfig]) -> None:
        """If none of `models` can use batches, it only cancels and collects what earlier runs left open."""
        self._queue = BatchQueue(
            layout.batches, runner.gateway.budget, runner.observer, open_batches(layout.batches)
        )
        self._is_on = any(model.batches for model in models)
        if self._is_on and (reason := why_not_batched(runner.task)):
            runner.observer.note(f"`batches` is not used: {reason}.")
            self._is_on = False
        self._for_proposer = runner.task.config.batches_proposer
        self._waits: asyncio.Future[asyncio.Future[bool]] | None = None

    @property
    def is_running(self) -> bool:
        return self._waits is not None

    def takes(self, task: Task) -> bool:
        models = (*task.config.all_models().values(), *task.domain.judges)
        return self._is_on and any(map(self._queue.takes, models))

    async def run(self, jobs: Sequence[Job]) -> None:
        await self._queue.resume(keep_waves=self._is_on, keep_turns=self._for_proposer)
        try:
            for start in range(0, len(jobs), _MOST_JOBS):
                await self._run(jobs[start : start + _MOST_JOBS])
        except MetaHarnessError:
            await self._queue.delete_collected()
            raise
        await self._queue.delete_collected()

    async def wait(self) -> bool:
        """For a job: returns once its calls are back, with whether all the wave's were answered."""
        assert self._waits
        back: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._waits.set_result(back)
        return await back

    def scheduler(self, wait: Callable[[], Awaitable[bool]]) -> Callable[..., TrialScheduler]:
        return partial(WaveScheduler, queue=self._queue, wait=wait)

    async def close(self) -> None:
        await self._queue.close()

    async def _run(self, jobs: Sequence[Job]) -> None:
        tasks: list[asyncio.Task[None]] = []
        waiting: dict[asyncio.Task[None], asyncio.Future[bool]] = {}
        stops: list[BudgetExhaustedError] = []

        async def follow(task: asyncio.Task[None]) -> None:
            self._waits = asyncio.get_running_loop().create_future()
            either: list[asyncio.Future[Any]] = [task, self._waits]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                waiting[task] = self._waits.result()
            elif isinstance(error := task.exception(), BudgetExhaustedError):
                # The others still score what has been paid for.
                stops.append(error)
            elif error:
                raise error

        try:
            for job in jobs:
                tasks.append(asyncio.create_task(job()))
                await follow(tasks[-1])
            while waiting and not stops:
                is_whole = await self._queue.send()
                for task in list(waiting):
                    waiting.pop(task).set_result(is_whole)
                    await follow(task)
        finally:
            self._waits = None
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self._queue.clear()
        if stops:
            raise stops[0]


class WaveScheduler(TrialScheduler):
    """Learning is never batched. Nor is the pilot, the first trial that has something to pay for.

    The pilot shows what the endpoint rejects and whether the model thinks, which a batch would show only
    hours later. Run a second time, it shows whether the candidate's prompts repeat.
    """

    def __init__(
        self,
        runner: Runner,
        candidate: Candidate,
        keep: Callable[[Trial], None],
        queue: BatchQueue,
        wait: Callable[[], Awaitable[bool]],
        **options: Any,
    ) -> None:
        super().__init__(runner, candidate, keep, **options)
        self._queue, self._wait = queue, wait
        self._replays: dict[tuple[str, int], Replay] = {}
        self._deferred: list[Work] = []
        self._pilot: Replay | None = None
        self._pilot_keys: set[bytes] = set()
        self._piloted = asyncio.Event()
        self._repeats = True
        self._wave = self._stalled = 0

    async def _pass(self, work: Sequence[Work]) -> list[Work]:
        self._wave, self._deferred = 0, []
        pending = await super()._pass(work)
        while self._deferred:
            work, self._deferred = self._deferred, []
            is_whole = await self._wait()
            self._wave, self._stalled = self._wave + 1, 0
            pending += await super()._pass(work)
            if is_whole and self._stalled > len(work) / 2:
                self._give_up()
        return pending

    async def _trial(self, sample: Sample, repeat: int) -> Trial:
        harness, name = self._harnesses[sample.dataset], (sample.sample_id, repeat)
        replay = self._replays.setdefault(name, Replay(self._admit))
        while True:
            try:
                trial = await harness.trial(sample, repeat, replay)
                self._stalled += not replay.has_advanced
                del self._replays[name]
                if replay is self._pilot:
                    await self._repeat_pilot(sample, repeat)
                return trial
            except DeferredError:
                asked, replay.asked = replay.asked, {}
                if not asked:
                    await self._piloted.wait()
                    continue
                for key, call in asked.items():
                    await self._queue.add(key, call)
                replay.wait_for(tuple(asked))
                self._deferred.append((sample, repeat))
                raise
            finally:
                replay.asked = {}
                if replay is self._pilot:
                    self._piloted.set()

    def _admit(self, replay: Replay, key: bytes, model: ModelConfig) -> bool:
        if not (self._repeats and self._wave < MOST_WAVES and self._queue.takes(model)):
            return False
        self._pilot = self._pilot or replay
        if replay is self._pilot:
            self._pilot_keys.add(key)
            return False
        if not self._piloted.is_set():
            # With nothing asked: what the pilot teaches may change this very request.
            raise DeferredError
        return True

    async def _repeat_pilot(self, sample: Sample, repeat: int) -> None:
        def stop(_replay: Replay, key: bytes, _model: ModelConfig) -> bool:
            if key not in self._pilot_keys:
                self._give_up()
            raise DeferredError

        await asyncio.sleep(_REPEAT_AFTER_S)
        with suppress(DeferredError, ProviderUnavailableError, UnscoredError, BudgetExhaustedError):
            await self._harnesses[sample.dataset].trial(sample, repeat, Replay(stop, is_rehearsal=True))

    def _give_up(self) -> None:
        if self._repeats:
            self._repeats = False
            self._runner.observer.note(
                f"The prompts of {self._candidate.name} differ from one run of a sample to the next, "
                "so its calls are made at the ordinary price."
            )

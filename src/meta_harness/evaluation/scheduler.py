"""Runs one candidate's trials concurrently, and keeps the provider's faults out of them."""

import asyncio
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple, Self

from meta_harness.core.media import names_in
from meta_harness.errors import (
    BudgetExhaustedError,
    DeferredError,
    IncompleteError,
    InputError,
    MetaHarnessError,
    ProviderUnavailableError,
    UnscoredError,
)
from meta_harness.evaluation.task import Task
from meta_harness.evaluation.trial import KeepUnscored, Runner, TrainedHarness
from meta_harness.records import Candidate, Sample, Trial

Work = tuple[Sample, int]
"""A sample, and the number of the repeat."""

Control = tuple[Candidate, Sample, int]
"""A trial that has been scored before, and so shows whether scoring still works."""

_FINISH_AFTER_BUDGET_S = 2.0
_FAILURES_IN_A_ROW = 10
_MOST_SKIPPED_ROWS = 3
_SHARED_START_CHARS = 1024
_LANE_CHARS, _FEWEST_LANES, _MEASURED_INPUTS = 125_000, 8, 32
_OUTSIDE_FAULTS = (ProviderUnavailableError, UnscoredError)
_OUTSIDE_ROLES = {"judge", "user"}


class Failure(NamedTuple):
    """A sample with no trial. It has no `error` if so many others failed that it was never tried."""

    sample: Sample
    error: Exception | None


class TrialScheduler:
    """Hands each finished trial to `keep`. The candidate learns when its first sample needs it to."""

    def __init__(
        self,
        runner: Runner,
        candidate: Candidate,
        keep: Callable[[Trial], None],
        *,
        graded_by: Task | None = None,
        keep_unscored: KeepUnscored | None = None,
        train_rows: int | None = None,
        find_control: Callable[[], Control | None] = lambda: None,
    ) -> None:
        """`train_rows` cuts learning short. `graded_by` and `keep_unscored` are as in `TrainedHarness`.

        `find_control` is asked if samples fail before any has been scored here.
        """
        self.skipped: list[Failure] = []
        """The train rows that the candidate has learned without."""
        self._find_control = find_control
        self._train_rows = train_rows
        self._graded_by, self._keep_unscored = graded_by, keep_unscored
        self._runner = runner
        self._candidate = candidate
        self._keep = keep
        self._harnesses: dict[str, TrainedHarness] = {}
        self._stack = AsyncExitStack()
        self._scored: Work | None = None
        self._errors: dict[tuple[str, int], Exception] = {}
        self._failures_in_a_row = 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def learn(self, samples: Iterable[Sample]) -> None:
        """Has the candidate learn from each dataset that these samples belong to, unless it has."""
        for name in dict.fromkeys(sample.dataset for sample in samples):
            if name not in self._harnesses:
                await self._learn(name)

    async def run(self, work: Sequence[Work]) -> list[Failure]:
        """Returns the samples that keep failing, through no fault of the candidate, while a control works.

        Raises IncompleteError if the control fails too, or InputError if the workspace's own code does.
        """
        await self.learn(sample for sample, _ in work)
        pending, before = await self._pass(_related_together(work)), None
        while pending:
            await self._check_control(pending)
            if len(pending) == before:
                break
            # The untried first, then backwards: the last may have failed only because of those before them.
            before = len(pending)
            pending.reverse()
            pending = await self._pass(sorted(pending, key=lambda each: bool(self._error(each))))
        return list({each[0].sample_id: Failure(each[0], self._error(each)) for each in pending}.values())

    async def answer(self, sample: Sample) -> Trial:
        """A trial that is not graded or kept, for an input with no label."""
        await self.learn([sample])
        return await self._harnesses[sample.dataset].answer(sample)

    def _error(self, work: Work) -> Exception | None:
        return self._errors.get((work[0].sample_id, work[1]))

    async def _check_control(self, pending: list[Work]) -> None:
        """Raises unless the model answers and a trial that was scored before can be scored again."""
        errors = [error for each in pending if (error := self._error(each))]
        state = f"{len(pending)} of its samples are pending"
        control = (self._candidate, *self._scored) if self._scored else self._find_control()
        if control is None:
            raise self._incomplete(state, errors[-1])
        judges = [self._runner.gateway.client(judge) for judge in self._runner.task.domain.judges]
        try:
            await self._recover(errors)
            for judge in judges:
                judge.uncached_roles |= _OUTSIDE_ROLES
            trial = await self._repeat(*control)
        except _OUTSIDE_FAULTS as error:
            raise self._incomplete(state, error) from None
        finally:
            for judge in judges:
                judge.uncached_roles -= _OUTSIDE_ROLES
        if trial.grade.status != "ok":
            raise self._incomplete(state, errors[-1])

    async def _repeat(self, candidate: Candidate, sample: Sample, repeat: int) -> Trial:
        if candidate.name == self._candidate.name and sample.dataset in self._harnesses:
            return await self._harnesses[sample.dataset].trial(sample, repeat)
        async with TrialScheduler(
            self._runner, candidate, lambda _: None, graded_by=self._graded_by
        ) as other:
            await other.learn([sample])
            return await other._harnesses[sample.dataset].trial(sample, repeat)

    async def _recover(self, errors: list[Exception]) -> None:
        """Lets calls through again. Raises ProviderUnavailableError if the model failed and still does."""
        for model in (*self._runner.task.config.all_models().values(), *self._runner.task.domain.judges):
            self._runner.gateway.client(model).recover()
        if any(isinstance(error, ProviderUnavailableError) for error in errors):
            await self._runner.model.check()

    async def _learn(self, name: str) -> None:
        """After a failure it learns again a row at a time, and leaves out a row that fails twice."""
        await self._runner.prepare()
        dataset = self._runner.task.datasets[name]
        if self._train_rows:
            dataset = replace(
                dataset, splits={**dataset.splits, "train": dataset.splits["train"][: self._train_rows]}
            )
        most = min(_MOST_SKIPPED_ROWS, len(dataset.splits["train"]) // 2)
        skipped: set[str] | None = None
        suspects: set[str] = set()
        while True:
            async with AsyncExitStack() as stack:
                harness = TrainedHarness(
                    self._runner,
                    self._candidate,
                    dataset,
                    graded_by=self._graded_by,
                    keep_unscored=self._keep_unscored,
                )
                await stack.enter_async_context(harness)
                try:
                    trials = await harness.learn(skipped)
                except _OUTSIDE_FAULTS as error:
                    failure = error
                else:
                    self._stack.push_async_exit(stack.pop_all())
                    break
            try:
                await self._recover([failure])
            except ProviderUnavailableError as error:
                raise self._incomplete("it could not finish learning", error) from None
            row = harness.row
            if skipped is not None and (row is None or len(skipped) >= most):
                raise self._incomplete("it could not finish learning", failure)
            skipped = skipped or set()
            if row and row.sample_id in suspects:
                skipped.add(row.sample_id)
                self.skipped.append(Failure(row, failure))
            elif row:
                suspects.add(row.sample_id)
        for trial in trials:
            self._keep(trial)
        self._harnesses[name] = harness

    async def _pass(self, work: Sequence[Work]) -> list[Work]:
        """Tries everything once, and returns what is still pending."""
        self._failures_in_a_row = 0
        pending: list[Work] = []
        queue = iter(work)
        count = _lane_count(work, self._runner.runtime.concurrency)
        lanes = [asyncio.create_task(self._lane(queue, pending)) for _ in range(count)]
        try:
            await asyncio.gather(*lanes)
        except BudgetExhaustedError:
            # Start nothing new, but let the trials that have been paid for end, however slow the model.
            for _ in queue:
                pass
            while not all(lane.done() for lane in lanes):
                # A reply that comes as one wait ends leaves its trial the whole of the next.
                was_busy = self._runner.gateway.busy
                await asyncio.wait(lanes, timeout=_FINISH_AFTER_BUDGET_S)
                if not (was_busy or self._runner.gateway.busy):
                    break
            raise
        finally:
            for lane in lanes:
                lane.cancel()
            await asyncio.gather(*lanes, return_exceptions=True)
        return pending

    async def _lane(self, queue: Iterator[Work], pending: list[Work]) -> None:
        for sample, repeat in queue:
            self._runner.gateway.budget.check_time()
            # Nothing new is started, or a scorer that hangs on everything would take hours to show it.
            if self._failures_in_a_row >= _FAILURES_IN_A_ROW and not self._error((sample, repeat)):
                pending.append((sample, repeat))
                continue
            try:
                trial = await self._trial(sample, repeat)
            except DeferredError:
                continue
            except _OUTSIDE_FAULTS as error:
                self._errors[sample.sample_id, repeat] = error.with_traceback(None)
                self._failures_in_a_row += 1
                pending.append((sample, repeat))
            else:
                self._failures_in_a_row = 0
                self._scored = (sample, repeat) if trial.grade.status == "ok" else self._scored
                self._keep(trial)

    async def _trial(self, sample: Sample, repeat: int) -> Trial:
        """Whoever overrides it and raises DeferredError must run that trial again."""
        return await self._harnesses[sample.dataset].trial(sample, repeat)

    def _incomplete(self, state: str, cause: Exception) -> MetaHarnessError:
        if isinstance(cause, InputError):
            return InputError(f"{cause}\nMend it and run again; no candidate was charged with this.")
        reason = (
            "of a fault outside the harness" if isinstance(cause, UnscoredError) else "the provider failed"
        )
        return IncompleteError(
            f"The evaluation of {self._candidate.name} is incomplete: {state}, because {reason}. "
            f"Nothing was scored as wrong; run the command again to retry only those. Last error: {cause}"
        )


def _lane_count(work: Sequence[Work], concurrency: int) -> int:
    """A very long input counts as several, since a running trial holds many copies of it."""
    sizes = [len(sample.input) for sample, _ in work[:: 1 + len(work) // _MEASURED_INPUTS]]
    fitting = concurrency * _LANE_CHARS * len(sizes) // (sum(sizes) or 1)
    return min(len(work), concurrency, max(_FEWEST_LANES, fitting))


def _related_together(work: Sequence[Work]) -> list[Work]:
    """Samples that begin with the same document follow the first of them, while the provider has it cached.

    A race is judged only between whole stages, so the order within one changes no verdict.
    """

    def start(sample: Sample) -> int:
        """0 for a sample with no document."""
        text = sample.input
        is_long = len(text) > _SHARED_START_CHARS
        return hash(text[:_SHARED_START_CHARS] if is_long else next(iter(names_in(text)), ""))

    starts = array("q", (start(sample) for sample, _ in work))
    groups: dict[int, list[Work]] = {a: [] for a, b in pairwise(sorted(starts)) if a and a == b}
    for key, each in zip(starts, work, strict=True):
        if key in groups:
            groups[key].append(each)
    ordered: list[Work] = []
    for key, each in zip(starts, work, strict=True):
        if key in groups:
            ordered += groups[key]
            groups[key].clear()
        else:
            ordered.append(each)
    return ordered

"""The releases that a server keeps trained, and which of them answers."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from meta_harness.core.observer import Observer
from meta_harness.domains.classification import grade
from meta_harness.errors import (
    InputError,
    MetaHarnessError,
    ProviderRefusedError,
    ProviderUnavailableError,
)
from meta_harness.evaluation.frozen import open_release
from meta_harness.evaluation.project import Project
from meta_harness.evaluation.trial import Attempt, TrainedHarness
from meta_harness.harness.labels import normalize
from meta_harness.models.gateway import Gateway
from meta_harness.records import MAIN_DATASET, Outcome, Sample
from meta_harness.release import require_servable
from meta_harness.release.handover import pending_promotion, report_ready
from meta_harness.serving.inputs import Input, InputFormat
from meta_harness.store.ledger import SERVED_SPLIT, LedgerError
from meta_harness.store.releases import LiveState, Release

_PROVIDER_RETRY_S = 1.0


class Predictor:
    """Starts learning when it is made. `settled` is set once that has ended, well or with a `problem`."""

    def __init__(self, project: Project, release: Release, gateway: Gateway) -> None:
        """It closes the gateway when it ends."""
        self.release = release
        self.settled = asyncio.Event()
        self.problem: str | None = None
        self.failed_at = 0.0
        self.busy = 0
        self._halted_at: float | None = None
        self.task = asyncio.create_task(self._run(project, gateway))

    @property
    def ready(self) -> bool:
        return self.settled.is_set() and self.problem is None

    async def receive(self, given: Input | bytes) -> str:
        """The text of a request's input. Call `solve` before any other `await`, as after `choose`."""
        if not self.input_format.takes_files:
            return self.input_format.receive(given)
        self.busy += 1
        try:
            return await asyncio.to_thread(self.input_format.receive, given)
        finally:
            self.busy -= 1

    def attempt(self, request_id: str, text: str) -> Attempt:
        return Attempt(self._harness, Sample(request_id, MAIN_DATASET, SERVED_SPLIT, text, "", ()), 0)

    async def solve(self, attempt: Attempt, text: str) -> Outcome:
        """Raises where the fault is not the harness's. The sandbox stays open until it ends."""
        if self._halted_at is not None and time.monotonic() - self._halted_at > _PROVIDER_RETRY_S:
            # A run stops at an outage or a refusal; a server has to try again.
            self._halted_at = None
            for model in self._runner.models.values():
                model.recover(refused=True)
        self.busy += 1
        try:
            return self._normalized(await self._runner.task.domain.answer(text, attempt))
        except (ProviderUnavailableError, ProviderRefusedError, LedgerError):
            self._halted_at = self._halted_at or time.monotonic()
            raise
        finally:
            attempt.close()
            self.busy -= 1

    def _normalized(self, outcome: Outcome) -> Outcome:
        """With an object as its output, and labels checked and spelt as they were for scoring."""
        output: Any = outcome.output
        if outcome.status != "ok":
            return outcome
        if not self._runner.task.domain.has_labels:
            return Outcome("ok", output if isinstance(output, dict) else {"answer": output})
        graded = grade(output, (), self._spellings)
        if graded.status != "ok":
            return Outcome(graded.status, output, graded.error)
        label = graded.prediction if isinstance(output["label"], str) else list(graded.predictions)
        return Outcome("ok", {**output, "label": label})

    async def _run(self, project: Project, gateway: Gateway) -> None:
        try:
            async with open_release(project, self.release, gateway, Observer()) as self._runner:
                dataset = self._runner.task.datasets[MAIN_DATASET]
                self.input_format = InputFormat.of(self._runner.task.config, dataset, self._runner.blobs)
                known = {label for rows in dataset.splits.values() for row in rows for label in row.targets}
                self._spellings = {normalize(label): label for label in (*sorted(known), *dataset.labels)}
                await self._runner.task.domain.prepare()
                if self.release.calls_model:
                    await self._runner.model.prepare()
                candidate = self.release.harness(project.layout)
                async with TrainedHarness(self._runner, candidate, dataset) as self._harness:
                    learning = (await self._harness.learn())[-1].grade
                    if learning.status != "ok":
                        raise MetaHarnessError(f"it failed while learning: {learning.error}")
                    self.settled.set()
                    await asyncio.Future()
        except Exception as error:
            self.problem = f"{self.release.candidate}: {error}"
            self.failed_at = time.monotonic()
        finally:
            self.settled.set()
            await gateway.close()


_POLL_S = 0.05
_WAIT_FOR_LIVE_S = 1.0
_RETRY_AFTER_S = 5.0


class NotServingError(MetaHarnessError):
    """No release can answer."""


class ReleasePool:
    """While the live release is not ready, the one that answered last goes on answering."""

    def __init__(self, workspace: Project, start: Callable[[Release], Predictor], observer: Observer) -> None:
        self._workspace, self._layout = workspace, workspace.layout
        self._start, self._observer = start, observer
        self._predictors: dict[str, Predictor] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._state = LiveState()
        self._stamp: object = None
        self._changed_at = 0.0
        self._started_for: str | None = None
        self._reported_for: str | None = None
        self.answering: Predictor | None = None
        self.problem: str | None = None
        """Why the live release is not the one answering, unless it is only learning."""

    @property
    def live(self) -> Release | None:
        """As of this moment, so that the first request after a switch gets the new release."""
        with suppress(FileNotFoundError):
            stat = self._layout.live.stat()
            stamp = stat.st_ino, stat.st_mtime_ns, stat.st_size
            if stamp != self._stamp:
                # A damaged file stops no traffic: the release that was live stays so.
                with suppress(*([InputError] if self._state.live else [])):
                    self._state = LiveState.read(self._layout)
                self._stamp, self._changed_at = stamp, time.monotonic()
        return self._state.live

    async def choose(self) -> Predictor:
        """The caller must call its `solve` before any other `await`, or it may be closed as idle."""
        while True:
            release = self.live
            if release is None:
                require_servable(self._workspace)
                raise NotServingError(
                    "Nothing is live. Put a candidate live with `meta-harness promote NAME`."
                )
            predictor = self._predictor(release)
            if predictor.ready:
                return self._answer_with(predictor)
            overdue = time.monotonic() - self._changed_at > _WAIT_FOR_LIVE_S
            if self.answering and (predictor.problem or overdue):
                return self.answering
            if predictor.problem:
                raise NotServingError(f"The live release cannot run. {predictor.problem}")
            with suppress(TimeoutError):
                await asyncio.wait_for(predictor.settled.wait(), _POLL_S)

    async def follow(self, report_path: Path) -> None:
        while True:
            try:
                problem = self._update(report_path)
            except (MetaHarnessError, OSError) as error:
                problem = str(error)
            if problem and problem != self.problem:
                self._observer.note(f"The live release cannot run. {problem}")
            self.problem = problem
            await asyncio.sleep(_POLL_S)

    async def close(self) -> None:
        for release_id in list(self._predictors):
            self._stop(release_id)
        await asyncio.gather(*self._closing, return_exceptions=True)

    def _update(self, report_path: Path) -> str | None:
        # Read before the live release, so that one which goes live in between is seen as one or the other.
        promotion = pending_promotion(self._layout)
        release = self.live
        wanted = {each.release_id for each in self._state.stack[-2:]}
        if promotion:
            wanted.add(promotion[1].release_id)
            self._prepare(*promotion, report_path)
        predictor = self._predictor(release) if release else None
        if predictor and predictor.ready:
            self._answer_with(predictor)
            for earlier in self._state.stack[-2:-1]:
                if earlier.release_id not in self._predictors:
                    self._predictor(earlier)
        for release_id, each in list(self._predictors.items()):
            if release_id not in wanted and each is not self.answering and not each.busy:
                self._stop(release_id)
        return predictor.problem if predictor else None

    def _prepare(self, promotion_id: str, release: Release, report_path: Path) -> None:
        if promotion_id != self._started_for or release.release_id not in self._predictors:
            self._started_for = promotion_id
            self._predictor(release, retry_after_s=0)
        predictor = self._predictors[release.release_id]
        if predictor.settled.is_set() and promotion_id != self._reported_for:
            report_ready(report_path, promotion_id, predictor.problem)
            self._reported_for = promotion_id

    def _predictor(self, release: Release, retry_after_s: float = _RETRY_AFTER_S) -> Predictor:
        found = self._predictors.get(release.release_id)
        if found is None or (found.problem and time.monotonic() - found.failed_at >= retry_after_s):
            found = self._predictors[release.release_id] = self._start(release)
        return found

    def _answer_with(self, predictor: Predictor) -> Predictor:
        if predictor is not self.answering:
            self.answering = predictor
            self._observer.note(f"Live: {predictor.release.candidate}")
        return predictor

    def _stop(self, release_id: str) -> None:
        task = self._predictors.pop(release_id).task
        task.cancel()
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

"""Keeps the live release, the one before it and the next one warm, and says which is to answer."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from meta_harness.core.observer import Observer
from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.evaluation.project import Project
from meta_harness.release import require_servable
from meta_harness.release.standby import announced, report
from meta_harness.serving.predictor import Predictor
from meta_harness.store.releases import LiveState, Release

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
        self._heard: str | None = None
        self._reported: str | None = None
        self.answering: Predictor | None = None
        self.problem: str | None = None
        """Why the live release is not the one answering, unless it is only learning."""

    @property
    def live(self) -> Release | None:
        """As of this moment, so that a request after a switch already meets the new release."""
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
        """The caller must take it up before it next waits, or it may be closed."""
        while True:
            release = self.live
            if release is None:
                require_servable(self._workspace)
                raise NotServingError(
                    "Nothing is live. Put a candidate live with `meta-harness promote NAME`."
                )
            predictor = self._warm(release)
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
                problem = self._tend(report_path)
            except (MetaHarnessError, OSError) as error:
                problem = str(error)
            if problem and problem != self.problem:
                self._observer.note(f"The live release cannot run. {problem}")
            self.problem = problem
            await asyncio.sleep(_POLL_S)

    async def close(self) -> None:
        for release_id in list(self._predictors):
            self._retire(release_id)
        await asyncio.gather(*self._closing, return_exceptions=True)

    def _tend(self, report_path: Path) -> str | None:
        # Read before the live one: a release leaves this notice only after it has become live.
        notice = announced(self._layout)
        release = self.live
        wanted = {each.release_id for each in self._state.stack[-2:]}
        if notice:
            wanted.add(notice[1].release_id)
            self._prepare(*notice, report_path)
        predictor = self._warm(release) if release else None
        if predictor and predictor.ready:
            self._answer_with(predictor)
            for earlier in self._state.stack[-2:-1]:
                if earlier.release_id not in self._predictors:
                    self._warm(earlier)
        for release_id, each in list(self._predictors.items()):
            if release_id not in wanted and each is not self.answering and not each.busy:
                self._retire(release_id)
        return predictor.problem if predictor else None

    def _prepare(self, call: str, release: Release, report_path: Path) -> None:
        if call != self._heard or release.release_id not in self._predictors:
            self._heard = call
            self._warm(release, retry_after_s=0)
        predictor = self._predictors[release.release_id]
        if predictor.settled.is_set() and call != self._reported:
            report(report_path, call, predictor.problem)
            self._reported = call

    def _warm(self, release: Release, retry_after_s: float = _RETRY_AFTER_S) -> Predictor:
        found = self._predictors.get(release.release_id)
        if found is None or (found.problem and time.monotonic() - found.failed_at >= retry_after_s):
            found = self._predictors[release.release_id] = self._start(release)
        return found

    def _answer_with(self, predictor: Predictor) -> Predictor:
        if predictor is not self.answering:
            self.answering = predictor
            self._observer.note(f"Live: {predictor.release.candidate}")
        return predictor

    def _retire(self, release_id: str) -> None:
        task = self._predictors.pop(release_id).task
        task.cancel()
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

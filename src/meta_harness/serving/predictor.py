"""One release in its sandbox, with all that it has learned."""

import asyncio
import time
from typing import Any

from meta_harness.core.observer import Observer
from meta_harness.core.text import normalize
from meta_harness.domains.classification import grade
from meta_harness.errors import MetaHarnessError, ProviderRefusedError, ProviderUnavailableError
from meta_harness.evaluation.frozen import open_release
from meta_harness.evaluation.project import Project
from meta_harness.evaluation.trial import Attempt, TrainedHarness
from meta_harness.models.gateway import Gateway
from meta_harness.records import MAIN_DATASET, Outcome, Sample
from meta_harness.store.ledger import LedgerError
from meta_harness.store.releases import Release

SPLIT = "live"
"""What charges for served requests have as their split."""
_PROVIDER_REST_S = 1.0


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
        self.task = asyncio.create_task(self._hold(project, gateway))

    @property
    def ready(self) -> bool:
        return self.settled.is_set() and self.problem is None

    @property
    def columns(self) -> tuple[str, ...]:
        """The task's input columns, where the settings name them."""
        names = self._runner.task.config.task.input or ()
        return (names,) if isinstance(names, str) else names

    def attempt(self, request_id: str, text: str) -> Attempt:
        return Attempt(self._harness, Sample(request_id, MAIN_DATASET, SPLIT, text, "", ()), 0)

    async def solve(self, attempt: Attempt, text: str) -> Outcome:
        """Raises where the fault is not the harness's. The sandbox stays open until it ends."""
        if self._halted_at is not None and time.monotonic() - self._halted_at > _PROVIDER_REST_S:
            # A run stops at an outage or a refusal; a server has to try again.
            self._halted_at = None
            self._runner.model.recover(refused=True)
        self.busy += 1
        try:
            return self._shape(await attempt.solve(text))
        except (ProviderUnavailableError, ProviderRefusedError, LedgerError):
            self._halted_at = self._halted_at or time.monotonic()
            raise
        finally:
            self.busy -= 1

    def _shape(self, outcome: Outcome) -> Outcome:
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

    async def _hold(self, project: Project, gateway: Gateway) -> None:
        try:
            async with open_release(project, self.release, gateway, Observer()) as self._runner:
                dataset = self._runner.task.datasets[MAIN_DATASET]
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

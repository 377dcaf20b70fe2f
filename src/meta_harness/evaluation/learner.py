"""A candidate that has learned from one dataset's train split, ready to solve its samples."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from meta_harness.datasets.load import Dataset
from meta_harness.domains.base import failed
from meta_harness.evaluation.attempt import TracedAttempt
from meta_harness.evaluation.run import Run
from meta_harness.records import Candidate, Grade, Outcome, Sample, SolveLimits, Step, Trial
from meta_harness.sandbox.session import HarnessSession
from meta_harness.store.unscored import store_unscored

if TYPE_CHECKING:
    from meta_harness.cluster.worker import RemoteWorker


class Learner:
    """One sandbox session. A candidate that fails to load or learn fails each sample with that error."""

    def __init__(
        self,
        run: Run,
        candidate: Candidate,
        dataset: Dataset,
        worker: "RemoteWorker | None" = None,
        skipped: set[str] | None = None,
    ) -> None:
        """Given `skipped`, even if empty, it learns a row at a time, and leaves out those ids."""
        self.row: Sample | None = None
        """The train row that is being learned, where that is known."""
        self._skipped = skipped
        self._run = run
        self._candidate = candidate
        self._name = candidate.name
        self._dataset = dataset
        # A document's label is one label, which may itself hold "; ", or a train row's several, joined.
        self._labels = {sample.target: sample.targets for sample in dataset.splits["train"]}
        self._labels.update({label: (label,) for label in dataset.labels})
        self._shown = 0
        self._predictions: list[str | None] = []
        self._failure: Outcome | None = None
        self._tracebacks: list[Step] = []
        task = {
            "domain": run.domain.name,
            "description": run.config.task.description,
            "labels": list(dataset.labels),
            "multi_label": dataset.multi_label,
            "tools": run.domain.tools(),
        }
        concurrency = run.cluster.trials if worker and run.cluster else run.concurrency
        session = worker.session if worker else partial(HarnessSession, run.sandbox, run.config.sandbox)
        self.session = session(candidate.source, task, concurrency)

    @property
    def failed(self) -> bool:
        return self._failure is not None

    async def learn(self) -> list[Trial]:
        """Loads, learns and freezes. Returns the online predictions, if any, then the pass as a whole."""
        host = self._teacher()
        train = self._dataset.splits["train"]
        trials: list[Trial] = []
        outcome = await self.session.load(host)
        online = outcome.status == "ok" and (
            self._run.config.task.learning == "online" or outcome.output["online"]
        )
        if outcome.status == "ok" and (online or self._skipped is not None):
            for number, self.row in enumerate(train):
                if self.row.sample_id in (self._skipped or ()):
                    continue
                self._run.budget.check_time()
                prediction = None
                if online:
                    self._shown = number
                    trials.append(await self.trial(self.row, 0))
                    self._predictions.append(prediction := trials[-1].grade.prediction)
                self._shown = number + 1 if online else len(train)
                outcome = await self.session.learn([_example(self.row, prediction)], host)
                if outcome.status != "ok":
                    break
            self.row, self._shown = None, len(train)
        elif outcome.status == "ok":
            outcome = await self._teach([(sample, None) for sample in train], host)
        if outcome.status == "ok":
            outcome = await self.session.freeze(host)
        whole = host.finish(Grade("ok") if outcome.status == "ok" else failed(outcome), self._labels)
        if outcome.status != "ok":
            self._failure = replace(outcome, error=f"before solving: {outcome.error}")
            self._tracebacks = [step for step in whole.steps if step.kind == "traceback"]
        return [*trials, whole]

    async def repeat(self, first: "Learner") -> Outcome:
        """Learns as `first` did, with its online predictions instead of new ones, and keeps no trace."""
        host, train = self._teacher(), self._dataset.splits["train"]
        online = [[row] for row in zip(train, first._predictions, strict=False)]
        outcome = await self.session.load(host)
        for rows in online or [[(sample, None) for sample in train]]:
            if outcome.status == "ok":
                outcome = await self._teach(rows, host)
        return await self.session.freeze(host) if outcome.status == "ok" else outcome

    async def trial(self, sample: Sample, repeat: int) -> Trial:
        attempt = self.attempt(sample, repeat)
        if self._failure:
            for step in self._tracebacks:
                attempt.record(step)
            return attempt.finish(failed(self._failure), self._labels)
        try:
            grade = await self._run.domain.run_trial(sample, self._dataset, attempt)
        except BaseException:
            if self._run.domain.keeps_unscored:
                setup = self._run.setups[sample.dataset]
                store_unscored(self._run.store, self._candidate, setup, sample, repeat, attempt.steps)
            raise
        finally:
            # They refer to the attempt, whose trace would stay in memory until the next collection.
            attempt.services.clear()
        return attempt.finish(grade, self._labels)

    def attempt(self, sample: Sample, repeat: int) -> TracedAttempt:
        return TracedAttempt(self._run, self._name, sample, repeat, self._solve, lambda: self._shown)

    def _teacher(self) -> TracedAttempt:
        return self.attempt(Sample("learn", self._dataset.name, "train", "", "", ()), 0)

    async def _teach(self, rows: list[tuple[Sample, str | None]], host: TracedAttempt) -> Outcome:
        self._shown += len(rows)
        return await self.session.learn([_example(*row) for row in rows], host)

    async def _solve(self, query: str, host: TracedAttempt, seed: int, terms: SolveLimits | None) -> Outcome:
        return await self.session.solve(query, host, seed=seed, terms=terms)


def _example(sample: Sample, prediction: str | None) -> dict[str, Any]:
    return {"input": sample.input, "label": sample.target, "labels": sample.targets, "prediction": prediction}

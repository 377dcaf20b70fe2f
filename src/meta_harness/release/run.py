"""Runs a release from its frozen copy, beside whatever else writes to the workspace."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from copy import copy
from pathlib import Path
from typing import Any

from meta_harness.analysis.catalog import build_catalog
from meta_harness.analysis.scope import Scope, scope_of
from meta_harness.analysis.session import Analysis
from meta_harness.datasets.load import Dataset
from meta_harness.domains.base import Attempt
from meta_harness.errors import InputError
from meta_harness.evaluation.evaluate import scored_samples
from meta_harness.evaluation.observer import Observer
from meta_harness.evaluation.run import Run
from meta_harness.evaluation.runner import TrialRunner
from meta_harness.evaluation.set_aside import TooManyFailuresError, most_set_aside
from meta_harness.models.budget import Budget
from meta_harness.models.gateway import Gateway
from meta_harness.models.ledger import Ledger
from meta_harness.records import Candidate, Grade, Sample, Trial
from meta_harness.release.state import Release
from meta_harness.statistics.load import load_terms
from meta_harness.statistics.terms import Terms
from meta_harness.store.tables import Store
from meta_harness.store.trials import TrialWriter
from meta_harness.workspace import Workspace


class ReleaseRun(Run):
    """Takes no lock and stores no trial. It shares the workspace's call cache, so it learns as it did."""

    def __init__(
        self, workspace: Workspace, release: Release, ledger: Ledger, budget: Budget, observer: Observer
    ) -> None:
        """Reads the frozen data, which may take a while."""
        frozen = Workspace(release.workspace_path(workspace.layout))
        super().__init__(frozen, observer, budget.run_id)
        self.candidate = release.harness(workspace.layout)
        self.datasets = frozen.datasets()
        self.frozen_scope = scope_of(self.config, self.domain, self.datasets)
        self.setups, self._corpus_id = self.frozen_scope.setups, self.frozen_scope.corpus
        # The sandbox and the indexes are those of the real workspace.
        self.workspace, self.store = workspace, Store(workspace.layout.store)
        self.hidden = (workspace.root,)
        # A scorer or a tool that today's settings name may be gone, and the release has its own.
        with suppress(InputError):
            self.hidden = Run(workspace).hidden
        self.ledger, self.budget = ledger, budget
        self.gateway = Gateway(self.config.model, ledger, budget)
        self._gateways = {}
        self._stack = ExitStack()

    def grade_by(self, present: Run) -> None:
        """Has today's domain grade today's samples. What the harness learns and calls stays frozen."""
        own, self.domain = self.domain, copy(self.domain)

        async def run_trial(sample: Sample, dataset: Dataset, attempt: Attempt) -> Grade:
            if sample.split == "train":
                return await own.run_trial(sample, dataset, attempt)
            return await present.domain.run_trial(sample, present.datasets[sample.dataset], attempt)

        vars(self.domain)["run_trial"] = run_trial
        self.datasets = present.datasets | self.datasets

    async def close(self) -> None:
        self._stack.close()
        await self._close()


@asynccontextmanager
async def open_release(
    workspace: Workspace, release: Release, ledger: Ledger, budget: Budget, observer: Observer
) -> AsyncIterator[ReleaseRun]:
    run = await asyncio.to_thread(ReleaseRun, workspace, release, ledger, budget, observer)
    try:
        await asyncio.to_thread(lambda: run.sandbox)
        yield run
    finally:
        await run.close()


async def try_samples(run: ReleaseRun, samples: Sequence[Sample], repeats: int, fresh: bool) -> list[Trial]:
    """With `fresh`, no sample is answered from the cache. Learning still is.

    A few samples may have no trial, if they keep failing for a reason outside the harness.
    """
    trials: list[Trial] = []

    def keep(trial: Trial) -> None:
        if trial.sample.split != "train":
            trials.append(trial)
            run.observer.advance()

    run.observer.begin(f"{run.candidate.name} as released", 0, len(samples) * repeats)
    try:
        async with TrialRunner(run, run.candidate, keep) as runner:
            await runner.learn(samples)
            if fresh:
                run.gateway.uncached_roles.add("model")
            failures = await runner.run([(sample, repeat) for sample in samples for repeat in range(repeats)])
    finally:
        run.observer.end()
    if len(failures) > most_set_aside(len(samples)) or not all(failure.error for failure in failures):
        raise TooManyFailuresError(run.candidate.name, failures)
    for sample, error in failures:
        run.observer.note(f"Sample {sample.sample_id} is left out of the comparison. {error}")
    failed = {failure.sample.sample_id for failure in failures}
    return [trial for trial in trials if trial.sample.sample_id not in failed]


def have_trials(samples: Sequence[Sample], trials: Sequence[Trial]) -> list[bool]:
    scored = {trial.sample.sample_id for trial in trials}
    return [sample.sample_id in scored for sample in samples]


async def served_terms(present: Run, release: Release) -> tuple[Terms, list[bool]]:
    """How the release, as it is served, does on today's test split, and which samples it was scored on."""
    await present.prepare_domain()
    samples = scored_samples(present, "test")
    async with open_release(
        present.workspace, release, present.ledger, present.budget, present.observer
    ) as run:
        run.grade_by(present)
        trials = await try_samples(run, samples, present.config.search.repeats, fresh=False)
    scope = scope_of(present.config, present.domain, present.datasets)
    return terms_of(run.candidate, trials, samples, scope), have_trials(samples, trials)


def terms_of(candidate: Candidate, trials: Sequence[Trial], samples: Sequence[Sample], scope: Scope) -> Terms:
    """The objective's terms, by the same SQL as any score, over a store that is then thrown away."""
    with tempfile.TemporaryDirectory() as scratch:
        store, catalog = Store(Path(scratch)), Path(scratch, "catalog.duckdb")
        store.create()
        fields: list[Mapping[str, Any]] = [{key: getattr(s, key) for key in s.__slots__} for s in samples]
        store.append("samples", fields, name=scope.samples)
        store.append("candidates", [{"serial": 1, "candidate": candidate.name, "version": candidate.version}])
        writer = TrialWriter(store, candidate, scope.setups)
        for trial in trials:
            writer.add(trial)
        writer.flush()
        build_catalog(catalog, store.folder, scope)
        ids = [sample.sample_id for sample in samples]
        with Analysis(catalog) as analysis:
            found = load_terms(analysis, [candidate.name], samples[0].split, scope.objective.metric, ids)
    return found[candidate.name]

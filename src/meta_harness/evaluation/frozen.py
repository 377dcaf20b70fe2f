"""Runs a release from its frozen copy, beside whatever else writes to the workspace."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from meta_harness.analysis.catalog import build_catalog
from meta_harness.analysis.connection import Analysis
from meta_harness.analysis.scope import Scope
from meta_harness.core.observer import Observer
from meta_harness.errors import InputError
from meta_harness.evaluation.project import Project
from meta_harness.evaluation.scheduler import TrialScheduler
from meta_harness.evaluation.set_aside import TooManyFailuresError, most_set_aside
from meta_harness.evaluation.statistics import Terms, load_terms
from meta_harness.evaluation.task import Task
from meta_harness.evaluation.trial import Runner
from meta_harness.models.gateway import Gateway
from meta_harness.records import Candidate, Sample, Trial
from meta_harness.runtime import Runtime
from meta_harness.store.layout import Layout
from meta_harness.store.releases import Release
from meta_harness.store.tables import Store
from meta_harness.store.trials import TrialWriter


def is_released_with(task: Task, release: Release, layout: Layout) -> bool:
    """Whether the release's frozen data and settings are the task's.

    Neither meta-harness nor an image is frozen, so those that the release was made under do not matter.
    """
    setups = task.scope.setups
    return (
        release.setups == setups
        or Project(release.workspace_path(layout)).read_task(task.scope.images).scope.setups == setups
    )


@asynccontextmanager
async def open_release(
    project: Project, release: Release, gateway: Gateway, observer: Observer
) -> AsyncIterator[Runner]:
    """Takes no lock, and leaves the gateway open. Through the call cache, the release learns as it did."""

    def open_runner() -> Runner:
        task = Project(release.workspace_path(project.layout)).read_task()
        hidden: Sequence[Path] = (project.root,)
        # A scorer or a tool that today's settings name may be gone, and the release has its own.
        with suppress(InputError):
            hidden = project.hidden()
        runtime = Runtime(
            task.config.sandbox, project.root, hidden, task.domain.concurrency, observer, task.config.app
        )
        return Runner(task, runtime, gateway, project.layout.corpora, observer)

    runner = await asyncio.to_thread(open_runner)
    try:
        await asyncio.to_thread(lambda: runner.runtime.sandbox)
        yield runner
    finally:
        await runner.close()


async def score_release(
    runner: Runner,
    candidate: Candidate,
    samples: Sequence[Sample],
    *,
    fresh: bool = False,
    graded_by: Task | None = None,
) -> tuple[Terms, list[bool]]:
    """The objective's terms, and which samples were scored: a few may fail for reasons outside the harness.

    With `fresh`, no sample is answered from the cache; learning still is. `graded_by` is today's task,
    for its samples. What the harness learns and calls stays frozen.
    """
    task, observer = graded_by or runner.task, runner.observer
    if graded_by:
        runner = runner.variant(task=replace(runner.task, datasets=task.datasets | runner.task.datasets))
    work = [(sample, repeat) for sample in samples for repeat in range(task.config.search.repeats)]
    trials: list[Trial] = []

    def keep(trial: Trial) -> None:
        if trial.sample.split != "train":
            trials.append(trial)
            observer.advance()

    observer.begin(f"{candidate.name} as released", 0, len(work))
    try:
        async with TrialScheduler(runner, candidate, keep, graded_by=graded_by) as scheduler:
            await scheduler.learn(samples)
            if fresh:
                for model in runner.models.values():
                    model.uncached_roles.add("model")
            failures = await scheduler.run(work)
    finally:
        observer.end()
    if len(failures) > most_set_aside(len(samples)) or not all(failure.error for failure in failures):
        raise TooManyFailuresError(candidate.name, failures)
    for sample, error in failures:
        observer.note(f"Sample {sample.sample_id} is left out of the comparison. {error}")
    failed = {failure.sample.sample_id for failure in failures}
    trials = [trial for trial in trials if trial.sample.sample_id not in failed]
    return _terms(candidate, trials, samples, task.scope), [s.sample_id not in failed for s in samples]


def _terms(candidate: Candidate, trials: Sequence[Trial], samples: Sequence[Sample], scope: Scope) -> Terms:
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

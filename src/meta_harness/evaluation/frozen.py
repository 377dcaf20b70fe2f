"""Runs trials that are not stored, such as a frozen release's, beside whatever writes to the workspace."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from meta_harness.analysis.catalog import build_catalog
from meta_harness.analysis.connection import Analysis
from meta_harness.analysis.scope import Scope
from meta_harness.core.observer import Observer
from meta_harness.errors import InputError
from meta_harness.evaluation.costs import Measured, measure
from meta_harness.evaluation.project import Project
from meta_harness.evaluation.scheduler import TrialScheduler
from meta_harness.evaluation.set_aside import TooManyFailuresError, most_set_aside
from meta_harness.evaluation.task import Task
from meta_harness.evaluation.trial import Runner
from meta_harness.models.gateway import Gateway
from meta_harness.records import Candidate, Sample, Trial
from meta_harness.store.layout import Layout
from meta_harness.store.releases import Release
from meta_harness.store.tables import Store, store_samples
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


def open_release(
    project: Project, release: Release, gateway: Gateway, observer: Observer
) -> AbstractAsyncContextManager[Runner]:
    """Through the call cache, the release learns as it did."""
    folder = release.workspace_path(project.layout)
    return open_runner(project, lambda: Project(folder).read_task(), gateway, observer)


@asynccontextmanager
async def open_runner(
    project: Project, read_task: Callable[[], Task], gateway: Gateway, observer: Observer
) -> AsyncIterator[Runner]:
    """Takes no lock, and leaves the gateway open."""

    def make() -> Runner:
        task = read_task()
        hidden: Sequence[Path] = (project.root,)
        # A scorer or a tool that today's settings name may be gone, and the release has its own.
        with suppress(InputError):
            hidden = project.hidden()
        return Runner.of(task, project.layout, hidden, gateway, observer)

    runner = await asyncio.to_thread(make)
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
) -> tuple[Measured, list[bool]]:
    """Its measures, and which samples were scored: a few may fail for reasons outside the harness.

    With `fresh`, no sample is answered from the cache; learning still is. `graded_by` is today's task,
    for its samples. What the harness learns and calls stays frozen.
    """
    trials, failed = await run_unstored(
        runner, candidate, samples, f"{candidate.name} as released", fresh=fresh, graded_by=graded_by
    )
    scope, ids = (graded_by or runner.task).scope, [sample.sample_id for sample in samples]
    with temporary_views({candidate: trials}, samples, scope) as analysis:
        measured = measure(analysis, scope.objective, [candidate.name], samples[0].split, ids)
    return measured[candidate.name], [each not in failed for each in ids]


async def run_unstored(
    runner: Runner,
    candidate: Candidate,
    samples: Sequence[Sample],
    title: str,
    *,
    run: int = 0,
    fresh: bool = False,
    graded_by: Task | None = None,
) -> tuple[list[Trial], set[str]]:
    """The trials, and the ids of the samples left out. Each `run` has cached replies of its own."""
    task, observer = graded_by or runner.task, runner.observer
    if graded_by:
        runner = runner.variant(task=replace(runner.task, datasets=task.datasets | runner.task.datasets))
    repeats = task.config.search.repeats
    work = [(sample, run * repeats + repeat) for sample in samples for repeat in range(repeats)]
    trials: list[Trial] = []

    def keep(trial: Trial) -> None:
        if trial.sample.split != "train":
            trials.append(replace(trial, repeat=trial.repeat % repeats))
            observer.advance()

    observer.begin(title, 0, len(work))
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
    return [trial for trial in trials if trial.sample.sample_id not in failed], failed


@contextmanager
def temporary_views(
    trials: Mapping[Candidate, Sequence[Trial]], samples: Sequence[Sample], scope: Scope
) -> Iterator[Analysis]:
    """The same SQL as for any score, over a store of only these that is then thrown away."""
    with tempfile.TemporaryDirectory() as scratch:
        store, catalog = Store(Path(scratch)), Path(scratch, "catalog.duckdb")
        store.create()
        store_samples(store, scope.samples, samples)
        for serial, (candidate, own) in enumerate(trials.items(), 1):
            row = {"serial": serial, "candidate": candidate.name, "version": candidate.version}
            store.append("candidates", [row | {"origin": "seed"}])
            writer = TrialWriter(store, candidate, scope.setups)
            for trial in own:
                writer.add(trial)
            writer.flush()
        build_catalog(catalog, store.folder, scope)
        with Analysis(catalog) as analysis:
            yield analysis

"""Scores a candidate on a split, doing only the trials that are not stored yet."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from meta_harness.analysis.connection import Analysis
from meta_harness.core.event_loop import EventLoop
from meta_harness.core.memory import release_freed_memory
from meta_harness.core.observer import Observer
from meta_harness.core.resources import preload
from meta_harness.core.text import counted
from meta_harness.evaluation.labels import join_labels
from meta_harness.evaluation.project import Project
from meta_harness.evaluation.results import Results
from meta_harness.evaluation.scheduler import Control, TrialScheduler, Work
from meta_harness.evaluation.seen import remember_open_splits
from meta_harness.evaluation.set_aside import set_aside
from meta_harness.evaluation.sources import edited
from meta_harness.evaluation.task import Task, app_environment
from meta_harness.evaluation.trial import KeepUnscored, Runner
from meta_harness.models.budget import Budget, Use
from meta_harness.models.gateway import Gateway
from meta_harness.records import Candidate, Grade, Sample, Trial
from meta_harness.store.ledger import Ledger
from meta_harness.store.machine import record_installed
from meta_harness.store.trials import TrialWriter

if TYPE_CHECKING:
    from meta_harness.evaluation.cluster import Cluster
    from meta_harness.evaluation.racing import FrontierRace
    from meta_harness.evaluation.waves import Job, Waves


@dataclass(frozen=True)
class Evaluator:
    """Has the runner make trials, and adds them to the results."""

    runner: Runner
    results: Results
    cluster: "Cluster | None" = None
    """Where `evaluate` runs its trials, if not here."""
    waves: "Waves | None" = None
    """If a model has `batches`, or an earlier run left one open."""

    @property
    def uses_batches(self) -> bool:
        return bool(self.waves and self.waves.takes(self.runner.task))

    async def together(self, jobs: Sequence["Job"]) -> None:
        """Runs calls of `evaluate` in order. With batches they take turns instead, and share each wave."""
        if self.waves:
            await self.waves.run(jobs)
        else:
            for job in jobs:
                await job()

    async def evaluate(
        self, candidate: Candidate, split: str = "search", race: "FrontierRace | None" = None
    ) -> None:
        """Ends with it fully scored, eliminated or dropped, or raises with every finished trial stored."""
        if self.waves and not self.waves.is_running:
            await self.together([partial(self.evaluate, candidate, split, race)])
            return
        results, observer = self.results, self.runner.observer
        remember_open_splits(results.layout, results.task)
        stages = race.stages if race else [results.scored_samples(split)]
        stored = results.analysis.execute(
            "select dataset, sample_id, repeat from stored_trials "
            "where is_current and candidate = ? and split in ('train', ?)",
            [candidate.name, split],
        )
        done = set(stored.fetchall())
        repeats = range(results.task.config.search.repeats)
        plan: list[list[Work]] = [
            [(s, repeat) for s in stage for repeat in repeats if (s.dataset, s.sample_id, repeat) not in done]
            for stage in stages
        ]
        total, left = sum(map(len, stages)) * len(repeats), sum(map(len, plan))
        release_freed_memory()
        writer = TrialWriter(results.store, candidate, results.task.scope.setups)

        def flush() -> None:
            writer.flush()
            self.store_charges()

        async def wait() -> bool:
            assert self.waves
            flush()
            observer.end()
            try:
                return await self.waves.wait()
            finally:
                observer.begin(title, total - left, total)

        def keep(trial: Trial) -> None:
            nonlocal left
            # Learning is redone on each resume, but stored once.
            if (trial.sample.dataset, trial.sample.sample_id, trial.repeat) not in done:
                writer.add(trial)
            if trial.sample.split == split:
                left -= 1
                observer.advance()
            if writer.due:
                writer.begin_flush()
                self.store_charges()

        title = candidate.name if split == "search" else f"{candidate.name} on {split}"
        observer.begin(title, total - left, total)
        try:
            runner = self.runner
            if self.cluster and any(plan):
                await runner.prepare()
                runner = runner.variant(runtime=self.cluster)
            ends = race.checkpoints() if race and self.uses_batches else range(len(plan))
            async with self.scheduler(runner, candidate, keep, wait=wait) as scheduler:
                for before, stage in pairwise([-1, *ends]):
                    if race and before >= 0 and results.is_dropped(candidate.name):
                        return
                    failures = await scheduler.run(list(chain(*plan[before + 1 : stage + 1])))
                    flush()
                    for part, failed in (("train", scheduler.skipped), (split, failures)):
                        if failed:
                            set_aside(results, candidate, part, failed, observer)
                    if race and any(plan[stage + 1 :]) and (reason := race.verdict(stage)):
                        results.eliminate(candidate, reason)
                        return
        finally:
            observer.end()
            flush()

    async def try_samples(
        self, candidate: Candidate, samples: Sequence[Sample], train_rows: int | None = None
    ) -> list[Trial]:
        """One trial of each sample, in order. Its calls are metered and cached, but no trial is stored.

        A sample that could not be scored comes back as an error.
        """
        trials: dict[str, Trial] = {}

        def keep(trial: Trial) -> None:
            trials[trial.sample.sample_id] = trial

        async with self.scheduler(self.runner, candidate, keep, train_rows) as scheduler:
            for sample, error in await scheduler.run([(sample, 0) for sample in samples]):
                self.runner.observer.note(
                    f"Sample {sample.sample_id} could not be scored for {candidate.name}. {error or ''}"
                )
                # The error may quote the scorer, which a proposer must not see.
                reason = "not scored: a model call, a tool or the scorer kept failing on it"
                keep(Trial(sample, 0, Grade("error", error=reason), [], None, 0.0, 0.0))
        return [trials[sample.sample_id] for sample in samples]

    def store_charges(self) -> None:
        self.runner.gateway.ledger.copy_charges(self.results.store)

    def scheduler(
        self,
        runner: Runner,
        candidate: Candidate,
        keep: Callable[[Trial], None],
        train_rows: int | None = None,
        unscored: KeepUnscored | None = None,
        wait: Callable[[], Awaitable[bool]] | None = None,
    ) -> TrialScheduler:
        """`unscored` takes the steps of attempts that end in an exception, in place of the store.

        Only with `wait`, as in `Waves.wait`, are calls batched.
        """
        if not unscored and runner.task.domain.keeps_unscored:
            unscored = partial(self.results.add_unscored, candidate)
        make = self.waves.scheduler(wait) if self.waves and wait and self.uses_batches else TrialScheduler
        return make(
            runner,
            candidate,
            keep,
            train_rows=train_rows,
            keep_unscored=unscored,
            find_control=partial(self._find_control, candidate),
        )

    def _find_control(self, candidate: Candidate) -> Control | None:
        """A stored trial that was scored, the candidate's own if it has one."""
        for row in self.results.analysis.rows(
            "select candidate, split, sample_id, repeat from trials anti join drops using (candidate) "
            "where status = 'ok' and split <> 'train' "
            "order by candidate = ? desc, split = 'search' desc, duration_s limit 1",
            [candidate.name],
        ):
            samples = self.results.task.samples(row["split"])
            sample = next(each for each in samples if each.sample_id == row["sample_id"])
            return self.results.candidate(row["candidate"]), sample, row["repeat"]
        return None


@contextmanager
def open_evaluator(
    project: Project,
    task: Task,
    catalog: Path,
    loop: EventLoop,
    observer: Observer,
    *,
    run_id: str | None = None,
    labels: bool = False,
    quick: bool = False,
) -> Iterator[Evaluator]:
    """Needs the writer's lock, a repaired store, and what `project.load` gave.

    An earlier `run_id` continues its budget. With `labels`, those that were sent in join the data first.
    `quick` is as in `Domain.survey`.
    """
    layout, config = project.layout, project.config
    with ExitStack() as stack:
        # A survey may pull or build images that differ from those of the last run's machine.
        if loop.wait(task.domain.survey(observer, quick)) or project.rebuilt_images() != task.scope.images:
            task, catalog = project.load()
        if not quick:
            if config.model.provider != "local":
                preload("aiohttp", *["genai_prices.data"] * (config.model.price is None))
            record_installed(
                layout, app_environment(config, project.root), task.domain.packages, task.scope.images
            )
        # Trials may pull an image that was not there to be seen at the start.
        stack.callback(project.rebuilt_images)
        analysis = stack.enter_context(Analysis(catalog))
        if labels and (count := join_labels(project, analysis)):
            observer.note(f"{counted(count, 'new label')} joined the data.")
            task, catalog = project.load()
            analysis = stack.enter_context(Analysis(catalog))
        for note in (note for dataset in task.datasets.values() for note in dataset.notes):
            observer.note(note)
        results = Results(task, layout, analysis)
        results.store.sweep()
        results.register([(candidate, None) for candidate in edited(layout, analysis, project.hidden)])

        ledger = stack.enter_context(Ledger(layout.ledger))
        ledger.copy_charges(results.store)
        stack.callback(ledger.copy_charges, results.store)
        gateway = Gateway(ledger, Budget(config.budget, ledger, run_id, stored_use(analysis, run_id)))
        runner = Runner.of(task, layout, project.hidden(), gateway, observer)
        stack.callback(lambda: loop.wait(_close(runner)))
        if config.app:
            from meta_harness.evaluation.baseline import register_baseline
            from meta_harness.runtime.check import run_check

            register_baseline(results, lambda tree: loop.wait(run_check(runner.runtime, tree)), observer)

        cluster = None
        if config.cluster.scheduler and not task.domain.servable:
            observer.note(f"[cluster] is not used: `{task.domain.name}` trials run on this machine.")
        elif config.cluster.scheduler:
            from meta_harness.evaluation.cluster import Cluster

            cluster = Cluster(config.cluster, runner.runtime, task.domain.concurrency, observer)
            stack.callback(cluster.close)

        waves = None
        models = (*config.all_models().values(), *config.transfer.values(), *task.domain.judges)
        if any(model.batches for model in models) or any(layout.batches.glob("*.json")):
            from meta_harness.evaluation.waves import Waves

            waves = Waves(runner, layout, models)
            stack.callback(lambda: loop.wait(waves.close()))
        yield Evaluator(runner, results, cluster, waves)


def stored_use(analysis: Analysis, run_id: str | None) -> list[Use]:
    """What a run has paid, on this machine or on one whose charges were pulled."""
    rows = analysis.execute(
        'select iteration, fsum(cost_usd), sum(input_tokens + output_tokens), epoch(min("at")) '
        "from charges where run_id = ? group by iteration",
        [run_id],
    )
    return [Use(*row) for row in rows.fetchall()]


async def _close(runner: Runner) -> None:
    await asyncio.gather(runner.close(), runner.gateway.close())

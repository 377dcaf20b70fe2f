"""Scores a candidate on a split, doing only the trials that are not stored yet."""

from collections.abc import Sequence
from typing import Protocol

from meta_harness.evaluation.run import Run
from meta_harness.evaluation.runner import TrialRunner, Work
from meta_harness.records import Candidate, Sample, Trial
from meta_harness.store.trials import TrialWriter


class Race(Protocol):
    """Decides whether a candidate is worth more samples."""

    @property
    def stages(self) -> Sequence[Sequence[Sample]]:
        """The split, cut into the parts to evaluate in turn."""

    def verdict(self, stage: int) -> str | None:
        """Why to drop the candidate now that this stage and all before it are stored, or None."""


def samples_of(run: Run, split: str) -> list[Sample]:
    return [sample for dataset in run.datasets.values() for sample in dataset.splits.get(split, ())]


async def evaluate(run: Run, candidate: Candidate, split: str = "search", race: Race | None = None) -> None:
    """Ends with the candidate fully scored or eliminated, or raises with every finished trial stored."""
    stages = race.stages if race else [samples_of(run, split)]
    stored = run.analysis.connection.execute(
        "select dataset, sample_id, repeat from stored_trials "
        "where is_current and candidate = ? and split in ('train', ?)",
        [candidate.name, split],
    )
    done = set(stored.fetchall())
    repeats = range(run.config.search.repeats)
    plan: list[list[Work]] = [
        [(s, repeat) for s in stage for repeat in repeats if (s.dataset, s.sample_id, repeat) not in done]
        for stage in stages
    ]
    writer = TrialWriter(run.store, candidate, run.setups)

    def flush() -> None:
        writer.flush()
        run.store_charges()

    def keep(trial: Trial) -> None:
        # Learning is redone on each resume, but stored once.
        if (trial.sample.dataset, trial.sample.sample_id, trial.repeat) not in done:
            writer.add(trial)
        if trial.sample.split == split:
            run.observer.advance()
        if writer.due:
            writer.begin_flush()
            run.store_charges()

    total = sum(map(len, stages)) * len(repeats)
    title = candidate.name if split == "search" else f"{candidate.name} on {split}"
    run.observer.begin(title, total - sum(map(len, plan)), total)
    try:
        async with TrialRunner(run, candidate, keep, spread=True) as runner:
            for stage, work in enumerate(plan):
                await runner.run(work)
                flush()
                reason = race.verdict(stage) if race and any(plan[stage + 1 :]) else None
                if reason:
                    row = {"candidate": candidate.name, "version": candidate.version, "scope": run.scope}
                    run.store.append("eliminations", [{**row, "reason": reason}])
                    return
    finally:
        run.observer.end()
        flush()


async def rehearse(
    run: Run, candidate: Candidate, samples: Sequence[Sample], train_rows: int | None = None
) -> list[Trial]:
    """One trial of each sample, in order. Its calls are metered and cached, but no trial is stored."""
    trials: dict[str, Trial] = {}

    def keep(trial: Trial) -> None:
        trials[trial.sample.sample_id] = trial

    async with TrialRunner(run, candidate, keep, train_rows=train_rows) as runner:
        await runner.run([(sample, 0) for sample in samples])
    return [trials[sample.sample_id] for sample in samples]

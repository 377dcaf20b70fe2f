"""Scores a candidate on a split, doing only the trials that are not stored yet."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

from meta_harness.evaluation.registry import stored_candidate
from meta_harness.evaluation.run import Run
from meta_harness.evaluation.runner import Control, TrialRunner, Work
from meta_harness.evaluation.set_aside import set_aside
from meta_harness.records import Candidate, Grade, Sample, Trial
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


def scored_samples(run: Run, split: str) -> list[Sample]:
    """The split without the samples that are set aside."""
    rows = run.analysis.rows("select sample_id from set_aside where split <> 'train'")
    left_out = {row["sample_id"] for row in rows}
    return [sample for sample in samples_of(run, split) if sample.sample_id not in left_out]


def eliminate(run: Run, candidate: Candidate, reason: str) -> None:
    row = {"candidate": candidate.name, "version": candidate.version, "scope": run.scope}
    run.store.append("eliminations", [{**row, "reason": reason}])


async def evaluate(run: Run, candidate: Candidate, split: str = "search", race: Race | None = None) -> None:
    """Ends with the candidate fully scored or eliminated, or raises with every finished trial stored."""
    stages = race.stages if race else [scored_samples(run, split)]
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
        find_control = partial(_find_control, run, candidate)
        async with TrialRunner(run, candidate, keep, spread=True, find_control=find_control) as runner:
            for stage, work in enumerate(plan):
                failures = await runner.run(work)
                flush()
                for part, failed in (("train", runner.skipped), (split, failures)):
                    if failed:
                        set_aside(run, candidate, part, failed)
                reason = race.verdict(stage) if race and any(plan[stage + 1 :]) else None
                if reason:
                    eliminate(run, candidate, reason)
                    return
    finally:
        run.observer.end()
        flush()


async def rehearse(
    run: Run, candidate: Candidate, samples: Sequence[Sample], train_rows: int | None = None
) -> list[Trial]:
    """One trial of each sample, in order. Its calls are metered and cached, but no trial is stored.

    A sample that could not be scored comes back as an error.
    """
    trials: dict[str, Trial] = {}

    def keep(trial: Trial) -> None:
        trials[trial.sample.sample_id] = trial

    find_control = partial(_find_control, run, candidate)
    async with TrialRunner(run, candidate, keep, train_rows=train_rows, find_control=find_control) as runner:
        for sample, error in await runner.run([(sample, 0) for sample in samples]):
            run.observer.note(
                f"Sample {sample.sample_id} could not be scored for {candidate.name}. {error or ''}"
            )
            # The error may quote the scorer, which a proposer must not see.
            grade = Grade("error", error="not scored: a model call, a tool or the scorer kept failing on it")
            keep(Trial(sample, 0, grade, [], None, 0.0, 0.0))
    return [trials[sample.sample_id] for sample in samples]


def _find_control(run: Run, candidate: Candidate) -> Control | None:
    """A stored trial that was scored, the candidate's own if it has one."""
    for row in run.analysis.rows(
        "select candidate, split, sample_id, repeat from trials where status = 'ok' and split <> 'train' "
        "order by candidate = ? desc, split = 'search' desc, duration_s limit 1",
        [candidate.name],
    ):
        sample = next(each for each in samples_of(run, row["split"]) if each.sample_id == row["sample_id"])
        return stored_candidate(run.analysis, row["candidate"]), sample, row["repeat"]
    return None

"""Scores candidates under other base models, apart from the leaderboard."""

import time
from collections.abc import Sequence
from functools import partial

from meta_harness.analysis.connection import Analysis, Row
from meta_harness.core.config import CONFIG_NAME
from meta_harness.core.config.model import ModelConfig
from meta_harness.errors import InputError
from meta_harness.evaluation.evaluator import Evaluator
from meta_harness.evaluation.project import Project
from meta_harness.evaluation.results import Results
from meta_harness.records import Candidate
from meta_harness.store.tables import microseconds

_MEASURES = ("score", "low", "high", "n", "tokens", "cost_usd", "latency_p50_s", "latency_p95_s", "faults")


async def transfer(
    project: Project, evaluator: Evaluator, names: Sequence[str] = (), models: Sequence[str] = ()
) -> list[Row]:
    """A row for each candidate and model; by default the frontier, and every `[transfer.NAME]`.

    A candidate's first row, with no `transfer`, is its score under `[model]`, where it has one already.
    """
    runner, results = evaluator.runner, evaluator.results
    chosen, candidates = _models(results, models), _candidates(results, names)
    tasks = {name: results.task.with_model(model) for name, model in chosen.items()}
    tables = {f"transfer.{name}": task.config.model for name, task in tasks.items()}
    # A missing key or price should be known before another model has been paid.
    for model in tables.values():
        await runner.gateway.client(model).prepare()
    await runner.prepare()
    runner.gateway.check_before_spending(tables | results.task.judges())
    rows = [_row(results, None, candidate) for candidate in candidates]

    async def score(other: Evaluator, name: str, candidate: Candidate) -> None:
        await other.evaluate(candidate)
        rows.append(_row(other.results, name, candidate))
        origin = {"scope": results.task.scope.id, "setups": list(other.runner.task.scope.setups.values())}
        stored = {**rows[-1], **origin, "version": candidate.version, "at": microseconds(time.time())}
        results.store.append("transfers", [stored])

    for name, task in tasks.items():
        runner.observer.note(f"Scoring under {name} ({task.config.model.name})")
        with Analysis(project.catalog_of(task)) as analysis:
            scored = Results(task, results.layout, analysis)
            other = Evaluator(runner.variant(task=task), scored, waves=evaluator.waves)
            await other.together([partial(score, other, name, candidate) for candidate in candidates])
    return [row for c in candidates for row in rows if row["candidate"] == c.name and row["n"] is not None]


def _models(results: Results, names: Sequence[str]) -> dict[str, ModelConfig]:
    known = results.task.config.transfer
    if not known:
        raise InputError(f"Name a model in {CONFIG_NAME} as [transfer.NAME], with the keys of [model].")
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"There is no [transfer.{unknown[0]}]. Choose among {', '.join(known)}.")
    return {name: known[name] for name in names or known}


def _candidates(results: Results, names: Sequence[str]) -> list[Candidate]:
    if names:
        return list({candidate.name: candidate for candidate in (results.resolve(n) for n in names)}.values())
    frontier = results.analysis.rows("select candidate from frontier order by rank")
    if not frontier:
        raise InputError("The frontier is empty. Run `search` or `eval` first, or name candidates.")
    return [results.candidate(row["candidate"]) for row in frontier]


def _row(results: Results, name: str | None, candidate: Candidate) -> Row:
    result = results.analysis.named("result", candidate=candidate.name)[0]
    measures = {key: result[key] for key in _MEASURES}
    return {
        "candidate": candidate.name,
        "transfer": name,
        "model": results.task.config.model.name,
        **measures,
    }

"""Scores candidates under other base models, apart from the leaderboard."""

import time
from collections.abc import Sequence

from meta_harness.analysis.session import Row
from meta_harness.config import CONFIG_NAME
from meta_harness.config.model import ModelConfig
from meta_harness.errors import InputError
from meta_harness.evaluation.evaluate import evaluate
from meta_harness.evaluation.preflight import check_before_spending
from meta_harness.evaluation.registry import resolve, stored_candidate
from meta_harness.evaluation.run import Run
from meta_harness.records import Candidate
from meta_harness.store.tables import microseconds

_MEASURES = ("score", "low", "high", "n", "tokens", "cost_usd", "faults")


def transfer(run: Run, names: Sequence[str] = (), models: Sequence[str] = ()) -> list[Row]:
    """A row for each candidate and model; by default the frontier, and every `[transfer.NAME]`.

    A candidate's first row, with no `transfer`, is its score under `[model]`, where it has one already.
    """
    chosen = _models(run, models)
    candidates = _candidates(run, names)
    # A missing key or price should be known before another model has been paid.
    for model in chosen.values():
        run.wait(run.gateway_to(model).prepare())
    run.wait(run.prepare_domain())
    check_before_spending(run, {f"transfer.{name}": model for name, model in chosen.items()})
    rows = [_row(run, None, candidate) for candidate in candidates]
    for name, model in chosen.items():
        run.observer.note(f"Scoring under {name} ({model.name})")
        with run.under(model) as other:
            for candidate in candidates:
                run.wait(evaluate(other, candidate))
                rows.append(_row(other, name, candidate))
                origin = {"version": candidate.version, "scope": run.scope, "at": microseconds(time.time())}
                run.store.append("transfers", [{**rows[-1], **origin, "setups": list(other.setups.values())}])
    return [row for c in candidates for row in rows if row["candidate"] == c.name and row["n"] is not None]


def _models(run: Run, names: Sequence[str]) -> dict[str, ModelConfig]:
    known = run.config.transfer
    if not known:
        raise InputError(f"Name a model in {CONFIG_NAME} as [transfer.NAME], with the keys of [model].")
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"There is no [transfer.{unknown[0]}]. Choose among {', '.join(known)}.")
    return {name: known[name] for name in names or known}


def _candidates(run: Run, names: Sequence[str]) -> list[Candidate]:
    if names:
        return list({candidate.name: candidate for candidate in (resolve(run, n) for n in names)}.values())
    frontier = run.analysis.rows("select candidate from frontier order by score desc")
    if not frontier:
        raise InputError("The frontier is empty. Run `search` or `eval` first, or name candidates.")
    return [stored_candidate(run.analysis, row["candidate"]) for row in frontier]


def _row(run: Run, name: str | None, candidate: Candidate) -> Row:
    result = run.analysis.named("result", candidate=candidate.name)[0]
    measures = {key: result[key] for key in _MEASURES}
    return {"candidate": candidate.name, "transfer": name, "model": run.config.model.name, **measures}

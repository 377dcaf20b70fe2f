"""One turn of the proposer, from the view to stored candidates. Each step can be killed and run again."""

import importlib
import json
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Literal

from meta_harness.errors import BudgetExhaustedError, InputError, MetaHarnessError, ProposerError
from meta_harness.evaluation.evaluator import Evaluator
from meta_harness.evaluation.results import Results
from meta_harness.proposer import instructions
from meta_harness.proposer.checks.drafts import PROPOSALS, Draft, read_drafts, safe_name
from meta_harness.proposer.journal import Journal
from meta_harness.proposer.view import View
from meta_harness.proposer.view.integrity import make_folder, remove
from meta_harness.proposer.workbench import Workbench, checkpoint_path
from meta_harness.records import Step
from meta_harness.store.files import writing
from meta_harness.store.login import keep_from_proposer
from meta_harness.store.tables import microseconds

BY_HAND = "hand"


@dataclass(frozen=True)
class Iteration:
    """What came of one turn. A failed one can still have candidates."""

    number: int
    status: Literal["proposed", "empty", "failed"]
    candidates: tuple[str, ...]
    """The names of those accepted."""
    rejected: dict[str, str]
    """The name and the reason of each of the others."""
    error: str | None = None


def prepare(evaluator: Evaluator) -> None:
    """Raises what would fail every iteration, such as a missing key, before anything is spent."""
    _recover(evaluator)
    results = evaluator.results
    keep_from_proposer(results.layout, results.task.config)
    instructions.render(results.task.config, results.task.root, results.task.domain)
    if check := getattr(_proposer(results), "prepare", None):
        check(results.task.config)


def analyze(evaluator: Evaluator) -> View:
    """Groups the failures, and renders them with the whole history for the proposer."""
    _recover(evaluator)
    return View(evaluator.results)


def next_iteration(results: Results) -> int:
    return int(results.analysis.rows("select coalesce(max(iteration), 0) + 1 as n from iterations")[0]["n"])


def open_workbench(evaluator: Evaluator) -> Workbench:
    """The tools of the next iteration, for someone who proposes by hand."""
    return Workbench(evaluator, analyze(evaluator), next_iteration(evaluator.results), BY_HAND)


async def propose(evaluator: Evaluator, view: View, iteration: int, target: int) -> Iteration:
    """Runs the configured proposer, and stores what it wrote. `target` is the run's last iteration.

    The proposer's own failure, or the end of the iteration's budget, is recorded. Any other error propagates,
    and the next call goes on from the drafts and notes as they then were.
    """
    results = evaluator.results
    if _stored_row(results, iteration) is None:
        keep_from_proposer(results.layout, results.task.config)
        bench = Workbench(evaluator, view, iteration)
        try:
            journal = _begin(results, view, bench, target)
            if not journal.finished:
                journal = await _run_proposer(results, view, bench, journal)
            await _register(evaluator, bench, journal)
        finally:
            bench.transcript.flush()
    return _result(results, iteration)


async def submit(evaluator: Evaluator) -> Iteration:
    """Stores the drafts now in the view as one iteration. Raises InputError if there is none."""
    _recover(evaluator)
    results = evaluator.results
    # Read first, since rendering shows a parent whose file was edited meanwhile as it is now.
    drafts = read_drafts(results.layout.view)
    view, number = View(results), next_iteration(results)
    if not drafts:
        raise InputError(
            f"There is nothing to submit. Write {view.path / PROPOSALS}/NAME/harness.py and proposal.json; "
            "`meta-harness brief` says how."
        )
    journal = Journal(number, number, BY_HAND, view.context, time.time(), view.notes(), drafts, finished=True)
    journal.save(_journal_path(results))
    await _register(evaluator, Workbench(evaluator, view, number, BY_HAND), journal)
    return _result(results, number)


def _proposer(results: Results) -> ModuleType:
    return importlib.import_module(f"meta_harness.proposer.{results.task.config.proposer.kind}")


def _journal_path(results: Results) -> Path:
    return results.layout.store / "iteration.json"


def _begin(results: Results, view: View, bench: Workbench, target: int) -> Journal:
    """The iteration's journal, with the view as the proposer should find it."""
    kind, earlier = results.task.config.proposer.kind, Journal.load(_journal_path(results))
    if earlier and (earlier.iteration, earlier.origin) == (bench.iteration, kind):
        earlier = replace(earlier, target=target)
        # A conversation about other data could hold rows that are now held out.
        if earlier.finished or (earlier.context == view.context and bench.checkpoint.exists()):
            return earlier
        if earlier.context == view.context:
            _rewind(view, bench, earlier)
    with writing(bench.checkpoint):
        bench.checkpoint.unlink(missing_ok=True)
    view.tidy()
    journal = Journal(
        bench.iteration, target, kind, view.context, time.time(), view.notes(), read_drafts(view.path)
    )
    journal.save(_journal_path(results))
    return journal


def _rewind(view: View, bench: Workbench, journal: Journal) -> None:
    """Undoes a killed proposer's half-done work. The transcript keeps it."""
    kept = {draft.name for draft in journal.drafts}
    for draft in read_drafts(view.path):
        if draft.name not in kept and draft.source:
            bench.record(Step("discarded", safe_name(draft.name), draft.source, detail=_described(draft)))
    if (notes := view.notes()) != journal.notes:
        bench.record(Step("discarded", "notes.md", notes))
    bench.transcript.flush()
    view.write_notes(journal.notes)
    with writing(view.path):
        make_folder(view.path / PROPOSALS, only=kept)


def _described(draft: Draft) -> str:
    return json.dumps({"parent": draft.parent, "hypothesis": draft.hypothesis, "predicate": draft.predicate})


async def _run_proposer(results: Results, view: View, bench: Workbench, journal: Journal) -> Journal:
    def save(finished: bool, error: str | None = None) -> Journal:
        view.reclaim()
        now = replace(
            journal, notes=view.notes(), drafts=read_drafts(view.path), finished=finished, error=error
        )
        now = replace(now, duration_s=journal.duration_s + time.monotonic() - started)
        now.save(_journal_path(results))
        return now

    started = time.monotonic()
    try:
        await _proposer(results).propose(bench)
    except Exception as error:
        if isinstance(error, ProposerError) or (
            isinstance(error, BudgetExhaustedError) and error.scope == "iteration"
        ):
            return save(True, str(error).encode(errors="replace").decode() or type(error).__name__)
        with suppress(MetaHarnessError):
            save(False)
        raise
    return save(True)


async def _register(evaluator: Evaluator, bench: Workbench, journal: Journal) -> None:
    results = evaluator.results
    rulings = await bench.checker.judge(journal.drafts, interrupted=journal.error is not None)
    if bench.checker.overspent and not journal.error:
        journal = replace(journal, error=str(bench.checker.overspent))
    if results.task.config.proposer.history:
        bench.record(Step("notes", output=journal.notes))
    bench.transcript.flush()
    results.register([(ruling.candidate, " ".join(ruling.problems) or None) for ruling in rulings])
    _close(evaluator, journal)


def _stored_row(results: Results, iteration: int) -> dict[str, object] | None:
    """Present once the iteration's candidates, or its own row, are stored."""
    return next(
        iter(results.analysis.rows("select * from iterations where iteration = ?", [iteration])), None
    )


def _close(evaluator: Evaluator, journal: Journal) -> None:
    results = evaluator.results
    row = _stored_row(results, journal.iteration) or {}
    if row.get("run_id") is None:
        record = {
            "iteration": journal.iteration,
            "target": journal.target,
            "run_id": evaluator.runner.gateway.budget.run_id,
            "proposer": journal.origin,
            "status": "failed" if journal.error else "proposed" if row.get("accepted") else "empty",
            "error": journal.error,
            "started_at": microseconds(journal.started_at),
            "duration_s": journal.duration_s,
        }
        results.store.append("iterations", [record], name=f"{journal.iteration:06}")
    evaluator.store_charges()
    view = results.layout.view
    with writing(view):
        make_folder(view)
        remove(view / PROPOSALS)
        make_folder(view / PROPOSALS)
        checkpoint_path(results.layout).unlink(missing_ok=True)
        _journal_path(results).unlink()


def _recover(evaluator: Evaluator) -> None:
    """Finishes the records of an iteration that was killed after its candidates were stored."""
    results = evaluator.results
    if (journal := Journal.load(_journal_path(results))) and _stored_row(results, journal.iteration):
        _close(evaluator, journal)


def _result(results: Results, number: int) -> Iteration:
    (row,) = results.analysis.rows("select status, error from iterations where iteration = ?", [number])
    made = results.analysis.rows(
        "select candidate, rejection from versions where iteration = ? order by serial", [number]
    )
    accepted = tuple(each["candidate"] for each in made if each["rejection"] is None)
    rejected = {each["candidate"]: each["rejection"] for each in made if each["rejection"] is not None}
    return Iteration(number, row["status"], accepted, rejected, row["error"])

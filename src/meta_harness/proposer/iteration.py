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
from meta_harness.evaluation.run import Run
from meta_harness.proposer import instructions
from meta_harness.proposer.checks.drafts import PROPOSALS, Draft, read_drafts, safe_name
from meta_harness.proposer.journal import Journal
from meta_harness.proposer.view import View
from meta_harness.proposer.view.seals import make_folder, remove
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


def prepare(run: Run) -> None:
    """Raises what would fail every iteration, such as a missing key, before anything is spent."""
    _recover(run)
    keep_from_proposer(run.workspace.layout, run.config)
    instructions.render(run.config, run.workspace.root, run.domain)
    if check := getattr(_proposer(run), "prepare", None):
        check(run.config)


def analyze(run: Run) -> str:
    """Renders the view, and returns its summary."""
    _recover(run)
    return View(run).summary


def next_iteration(run: Run) -> int:
    return int(run.analysis.rows("select coalesce(max(iteration), 0) + 1 as n from iterations")[0]["n"])


def open_workbench(run: Run) -> Workbench:
    """The tools of the next iteration, for someone who proposes by hand."""
    _recover(run)
    return Workbench(run, View(run), next_iteration(run), BY_HAND)


def propose(run: Run, iteration: int, target: int) -> Iteration:
    """Runs the configured proposer, and stores what it wrote. `target` is the run's last iteration.

    The proposer's own failure, or the end of the iteration's budget, is recorded. Any other error propagates,
    and the next call goes on from the drafts and notes as they then were.
    """
    _recover(run)
    if _stored_row(run, iteration) is None:
        keep_from_proposer(run.workspace.layout, run.config)
        view = View(run)
        bench = Workbench(run, view, iteration)
        try:
            journal = _begin(run, view, bench, target)
            if not journal.finished:
                journal = _run_proposer(run, view, bench, journal)
            _register(run, bench, journal)
        finally:
            bench.transcript.flush()
    return _result(run, iteration)


def submit(run: Run) -> Iteration:
    """Stores the drafts now in the view as one iteration. Raises InputError if there is none."""
    _recover(run)
    # Read first, since rendering shows a parent whose file was edited meanwhile as it is now.
    drafts = read_drafts(run.workspace.view_path)
    view, number = View(run), next_iteration(run)
    if not drafts:
        raise InputError(
            f"There is nothing to submit. Write {view.path / PROPOSALS}/NAME/harness.py and proposal.json; "
            "`meta-harness brief` says how."
        )
    journal = Journal(number, number, BY_HAND, view.context, time.time(), view.notes(), drafts, finished=True)
    journal.save(_journal_path(run))
    _register(run, Workbench(run, view, number, BY_HAND), journal)
    return _result(run, number)


def _proposer(run: Run) -> ModuleType:
    return importlib.import_module(f"meta_harness.proposer.{run.config.proposer.kind}")


def _journal_path(run: Run) -> Path:
    return run.workspace.layout.store / "iteration.json"


def _begin(run: Run, view: View, bench: Workbench, target: int) -> Journal:
    """The iteration's journal, with the view as the proposer should find it."""
    kind, earlier = run.config.proposer.kind, Journal.load(_journal_path(run))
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
    journal.save(_journal_path(run))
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


def _run_proposer(run: Run, view: View, bench: Workbench, journal: Journal) -> Journal:
    def save(finished: bool, error: str | None = None) -> Journal:
        view.reclaim()
        now = replace(
            journal, notes=view.notes(), drafts=read_drafts(view.path), finished=finished, error=error
        )
        now = replace(now, duration_s=journal.duration_s + time.monotonic() - started)
        now.save(_journal_path(run))
        return now

    started = time.monotonic()
    try:
        run.wait(_proposer(run).propose(bench))
    except Exception as error:
        if isinstance(error, ProposerError) or (
            isinstance(error, BudgetExhaustedError) and error.scope == "iteration"
        ):
            return save(True, str(error).encode(errors="replace").decode() or type(error).__name__)
        with suppress(MetaHarnessError):
            save(False)
        raise
    return save(True)


def _register(run: Run, bench: Workbench, journal: Journal) -> None:
    rulings = run.wait(bench.checker.judge(journal.drafts, interrupted=journal.error is not None))
    if bench.checker.overspent and not journal.error:
        journal = replace(journal, error=str(bench.checker.overspent))
    if run.config.proposer.history:
        bench.record(Step("notes", output=journal.notes))
    bench.transcript.flush()
    run.register([(ruling.candidate, " ".join(ruling.problems) or None) for ruling in rulings])
    _close(run, journal)


def _stored_row(run: Run, iteration: int) -> dict[str, object] | None:
    """Present once the iteration's candidates, or its own row, are stored."""
    return next(iter(run.analysis.rows("select * from iterations where iteration = ?", [iteration])), None)


def _close(run: Run, journal: Journal) -> None:
    row = _stored_row(run, journal.iteration) or {}
    if row.get("run_id") is None:
        record = {
            "iteration": journal.iteration,
            "target": journal.target,
            "run_id": run.run_id,
            "proposer": journal.origin,
            "status": "failed" if journal.error else "proposed" if row.get("accepted") else "empty",
            "error": journal.error,
            "started_at": microseconds(journal.started_at),
            "duration_s": journal.duration_s,
        }
        run.store.append("iterations", [record], name=f"{journal.iteration:06}")
    run.store_charges()
    view = run.workspace.view_path
    with writing(view):
        make_folder(view)
        remove(view / PROPOSALS)
        make_folder(view / PROPOSALS)
        checkpoint_path(run).unlink(missing_ok=True)
        _journal_path(run).unlink()


def _recover(run: Run) -> None:
    """Finishes the records of an iteration that was killed after its candidates were stored."""
    if (journal := Journal.load(_journal_path(run))) and _stored_row(run, journal.iteration):
        _close(run, journal)


def _result(run: Run, number: int) -> Iteration:
    (row,) = run.analysis.rows("select status, error from iterations where iteration = ?", [number])
    made = run.analysis.rows(
        "select candidate, rejection from versions where iteration = ? order by serial", [number]
    )
    accepted = tuple(each["candidate"] for each in made if each["rejection"] is None)
    rejected = {each["candidate"]: each["rejection"] for each in made if each["rejection"] is not None}
    return Iteration(number, row["status"], accepted, rejected, row["error"])

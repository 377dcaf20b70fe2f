"""One turn of the proposer, from its folder to stored candidates. Each step can be killed and run again."""

import asyncio
import json
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Literal

from meta_harness.errors import BudgetExhaustedError, InputError, MetaHarnessError, ProposerError
from meta_harness.evaluation.evaluator import Evaluator
from meta_harness.evaluation.results import Results
from meta_harness.evaluation.task import Task
from meta_harness.proposer import instructions, merge
from meta_harness.proposer.assignments import assignments
from meta_harness.proposer.base import Proposer, load_proposer
from meta_harness.proposer.checks.checker import CheckResult
from meta_harness.proposer.checks.drafts import PROPOSALS, Draft, read_drafts, safe_name
from meta_harness.proposer.context import ProposerContext, checkpoint_path
from meta_harness.proposer.folder import ProposerFolder
from meta_harness.proposer.folder.cache import make_folder, remove
from meta_harness.proposer.journal import Journal
from meta_harness.records import Step
from meta_harness.store.files import writing
from meta_harness.store.tables import microseconds

BY_HAND = "hand"


@dataclass(frozen=True)
class Iteration:
    """What came of one turn. It has failed if all its proposers have, and can still have candidates."""

    number: int
    status: Literal["proposed", "empty", "failed"]
    candidates: tuple[str, ...]
    """The names of those accepted."""
    rejected: dict[str, str]
    """The name and the reason of each of the others."""
    error: str | None = None


def configured(task: Task) -> Proposer:
    return load_proposer(task.root, task.config)


def prepare(evaluator: Evaluator) -> None:
    """Raises what would fail every iteration, such as a missing key, before anything is spent."""
    _recover(evaluator)
    results = evaluator.results
    instructions.render(results.task.config, results.task.root, results.task.domain)
    configured(results.task).check()


def analyze(evaluator: Evaluator) -> ProposerFolder:
    """Groups the failures, and renders them with the whole history for the proposer."""
    _recover(evaluator)
    return ProposerFolder(evaluator.results)


def next_iteration(results: Results) -> int:
    return int(results.analysis.rows("select coalesce(max(iteration), 0) + 1 as n from iterations")[0]["n"])


def open_context(evaluator: Evaluator) -> ProposerContext:
    """The tools of the next iteration, for someone who proposes by hand."""
    return ProposerContext(evaluator, analyze(evaluator), next_iteration(evaluator.results), BY_HAND)


async def propose(evaluator: Evaluator, findings: ProposerFolder, iteration: int, target: int) -> Iteration:
    """Runs the configured proposer, and stores what it wrote. `target` is the run's last iteration.

    The proposer's own failure, or the end of the iteration's budget, is recorded. Any other error propagates,
    and the next call goes on from the drafts and notes as they then were.
    """
    results = evaluator.results
    if _stored_row(results, iteration) is None:
        await evaluator.together([])  # Collects a turn that an earlier run left in a batch.
        count = results.task.config.proposer.parallel
        folders = [findings, *(ProposerFolder(results, member) for member in range(2, count + 1))]
        contexts = [ProposerContext(evaluator, folder, iteration) for folder in folders]
        transcript = contexts[0].transcript
        for context, assignment in zip(contexts, assignments(findings.tables.rows, count), strict=True):
            context.transcript, context.assignment = transcript, assignment
            context.has_begun, context.iterations_left = contexts[0].has_begun, max(1, target - iteration + 1)
        try:
            await _register(evaluator, contexts, await _run_all(evaluator, folders, contexts, target))
        finally:
            transcript.flush()
    return _result(results, iteration)


async def submit(evaluator: Evaluator) -> Iteration:
    """Stores the drafts now in the folder as one iteration. Raises InputError if there is none."""
    _recover(evaluator)
    results = evaluator.results
    # Read first, since rendering shows a parent whose file was edited meanwhile as it is now.
    drafts = read_drafts(results.layout.view, results.task.config.app)
    findings, number = ProposerFolder(results), next_iteration(results)
    if not drafts:
        raise InputError(
            f"There is nothing to submit in {findings.path / PROPOSALS}. "
            "`meta-harness brief` says what to write."
        )
    journal = Journal(
        number, number, BY_HAND, findings.visibility, time.time(), findings.notes(), drafts, finished=True
    )
    journal.save(results.layout)
    await _register(evaluator, [ProposerContext(evaluator, findings, number, BY_HAND)], [journal])
    return _result(results, number)


async def _run_all(
    evaluator: Evaluator, folders: Sequence[ProposerFolder], contexts: Sequence[ProposerContext], target: int
) -> list[Journal]:
    """Runs the proposers that have not finished, all at once. One's error is raised once the others end."""
    results, first = evaluator.results, contexts[0]
    journals = [_begin(results, *each, target) for each in zip(folders, contexts, strict=True)]
    running = (_run_proposer(results, *each) for each in zip(folders, contexts, journals, strict=True))
    with nullcontext() if len(contexts) == 1 else _shared_cap(evaluator, first):
        ended = await asyncio.gather(*running, return_exceptions=True)
    for each in ended:
        if isinstance(each, BaseException):
            raise each
    return [each for each in ended if isinstance(each, Journal)]


def _shared_cap(evaluator: Evaluator, context: ProposerContext) -> AbstractContextManager[object]:
    """`max_usd` for all proposers together, less what they spent before the iteration was stopped."""
    evaluator.store_charges()
    [spent] = evaluator.results.analysis.rows(
        "select coalesce(fsum(cost_usd), 0) as usd from charges where role = 'proposer' and iteration = ?",
        [context.iteration],
    )
    return context.budget.capped("proposer", context.config.proposer.max_usd - spent["usd"], role="proposer")


def _begin(results: Results, findings: ProposerFolder, context: ProposerContext, target: int) -> Journal:
    """The iteration's journal, with the folder as the proposer should find it."""
    kind, earlier = results.task.config.proposer.kind, Journal.load(results.layout, findings.member)
    if earlier and (earlier.iteration, earlier.origin) == (context.iteration, kind):
        earlier = replace(earlier, target=target)
        # The saved conversation is dropped if visibility changed: it could quote rows that are now held out.
        if earlier.finished or (earlier.context == findings.visibility and context.checkpoint.exists()):
            return earlier
        if earlier.context == findings.visibility:
            _rewind(findings, context, earlier)
    with writing(context.checkpoint):
        context.checkpoint.unlink(missing_ok=True)
    findings.remove_scratch()
    journal = Journal(
        context.iteration,
        target,
        kind,
        findings.visibility,
        time.time(),
        findings.notes(),
        findings.drafts(),
        member=findings.member,
    )
    journal.save(results.layout)
    return journal


def _rewind(findings: ProposerFolder, context: ProposerContext, journal: Journal) -> None:
    """Undoes a killed proposer's half-done work. The transcript keeps it."""
    kept = {draft.name for draft in journal.drafts}
    for draft in findings.drafts():
        if draft.name in kept:
            continue
        name = safe_name(draft.name)
        if draft.source:
            context.record(Step("discarded", name, draft.source, detail=_described(draft)))
        for path in context.checker.changed_paths(draft):
            context.record(Step("discarded", f"{name}/{path}", draft.others.text(path)))
    if (notes := findings.notes()) != journal.notes:
        context.record(Step("discarded", "notes.md", notes))
    context.transcript.flush()
    findings.write_notes(journal.notes)
    with writing(findings.path):
        make_folder(findings.path / PROPOSALS, only=kept)


def _described(draft: Draft) -> str:
    return json.dumps({"parent": draft.parent, "hypothesis": draft.hypothesis, "predicate": draft.predicate})


async def _run_proposer(
    results: Results, findings: ProposerFolder, context: ProposerContext, journal: Journal
) -> Journal:
    def save(finished: bool, error: str | None = None) -> Journal:
        findings.restore_access()
        now = replace(
            journal, notes=findings.notes(), drafts=findings.drafts(), finished=finished, error=error
        )
        now = replace(now, duration_s=journal.duration_s + time.monotonic() - started)
        now.save(results.layout)
        return now

    if journal.finished:
        return journal
    started, context.save_work = time.monotonic(), lambda: save(False)
    try:
        proposer = configured(results.task)
        proposer.check()
        await proposer.propose(context)
    except Exception as error:
        if isinstance(error, ProposerError) or (
            isinstance(error, BudgetExhaustedError) and error.scope == "iteration"
        ):
            return save(True, str(error).encode(errors="replace").decode() or type(error).__name__)
        with suppress(MetaHarnessError):
            save(False)
        raise
    return save(True)


async def _register(
    evaluator: Evaluator, contexts: Sequence[ProposerContext], journals: Sequence[Journal]
) -> None:
    """Stores the proposals of all proposers in one step."""
    results, judged = evaluator.results, []
    checked: list[CheckResult] = []
    for context, journal in zip(contexts, journals, strict=True):
        context.checker.exclude(checked)
        checked += await context.checker.judge(journal.drafts, interrupted=journal.error is not None)
        overspent = context.checker.overspent
        judged.append(replace(journal, error=str(overspent)) if overspent and not journal.error else journal)
    for context, journal in zip(contexts, journals, strict=True):
        if results.task.config.proposer.history:
            context.record(Step("notes", output=journal.notes))
        context.transcript.flush()
    results.register([(each.candidate, " ".join(each.problems) or None) for each in checked])
    _close(evaluator, judged)


def _stored_row(results: Results, iteration: int) -> dict[str, object] | None:
    """The iteration's row, which appears as soon as its candidates are stored. `_close` completes it."""
    return next(
        iter(results.analysis.rows("select * from iterations where iteration = ?", [iteration])), None
    )


def _close(evaluator: Evaluator, journals: Sequence[Journal]) -> None:
    results, journal = evaluator.results, journals[0]
    errors = [f"Proposer {each.member}: {each.error}" for each in journals if each.error]
    row = _stored_row(results, journal.iteration) or {}
    if row.get("run_id") is None:
        record = {
            "iteration": journal.iteration,
            "target": journal.target,
            "run_id": evaluator.runner.gateway.budget.run_id,
            "proposer": journal.origin,
            "status": "failed"
            if len(errors) == len(journals)
            else "proposed"
            if row.get("accepted")
            else "empty",
            "error": journal.error if len(journals) == 1 else " ".join(errors) or None,
            "started_at": microseconds(journal.started_at),
            "duration_s": max(each.duration_s for each in journals),
        }
        results.store.append("iterations", [record], name=f"{journal.iteration:06}")
    evaluator.store_charges()
    merge.request(results, journal.iteration)
    # The first proposer's journal goes last, since it tells `_recover` that something is left to do.
    for home in map(results.layout.of_proposer, reversed(results.layout.proposers())):
        with writing(home.view):
            make_folder(home.view)
            remove(home.view / PROPOSALS)
            make_folder(home.view / PROPOSALS)
            checkpoint_path(home).unlink(missing_ok=True)
            home.journal.unlink(missing_ok=True)


def _recover(evaluator: Evaluator) -> None:
    """Finishes the records of an iteration that was killed after its candidates were stored."""
    results = evaluator.results
    if (journal := Journal.load(results.layout)) and _stored_row(results, journal.iteration):
        saved = (Journal.load(results.layout, member) for member in results.layout.proposers())
        _close(evaluator, [each for each in saved if each and each.iteration == journal.iteration])


def _result(results: Results, number: int) -> Iteration:
    (row,) = results.analysis.rows("select status, error from iterations where iteration = ?", [number])
    made = results.analysis.rows(
        "select candidate, rejection from versions where iteration = ? order by serial", [number]
    )
    accepted = tuple(each["candidate"] for each in made if each["rejection"] is None)
    rejected = {each["candidate"]: each["rejection"] for each in made if each["rejection"] is not None}
    return Iteration(number, row["status"], accepted, rejected, row["error"])

"""The flows that run on a schedule."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path

from meta_harness import release
from meta_harness.analysis.formatting import check_outcome, percent, size, verdict_text, wear_text
from meta_harness.flows.endings import RegressionError, SkippedError, step
from meta_harness.flows.events import announce
from meta_harness.flows.reporting import regression_page, sealed_page
from meta_harness.flows.runs import Count, locked, open_search, open_when_free, spending, workspace_flow
from meta_harness.flows.search import iterate, planned
from meta_harness.flows.status import run_status
from meta_harness.models.budget import Budget
from meta_harness.pruning import catch_up, has_keep_days, prune
from meta_harness.release_check import check_release
from meta_harness.search import Search
from meta_harness.store.compaction import compact_tables
from meta_harness.store.generations import Generations
from meta_harness.store.repair import repair
from meta_harness.viewer.location import viewer_url
from meta_harness.workspace import Workspace

_SEARCH_SHARE = 0.85


@step("test", "test {candidate}")
def judge(search: Search, candidate: str) -> None:
    """Takes one look at the test split. The run remembers a `winner`, since a pause may follow at once."""
    status = run_status()
    status.stage("sealed test", _SEARCH_SHARE, parts=2)
    look, _ = search.test([candidate], nightly=True)
    rows = search.results.analysis.rows(
        "from verdicts where look_id = ? order by split <> 'test'", [look.look_id]
    )
    verdict = str(rows[0]["verdict"])
    line = f"Sealed test of {candidate} against {look.incumbent}: {verdict_text(rows[0])}."
    status.note(line)
    status.note(wear_text(search.results.analysis.named("wear")[0]))
    status.result(line, f"tested: {verdict}")
    page = sealed_page(rows, partial(viewer_url, search.project))
    status.publish("sealed-test", page, f"Verdict: {verdict}", candidate, f"against {look.incumbent}")
    if verdict == search.project.config.objective.winning_verdict:
        status.remembered("winner", candidate)


@step("promote", "promote {candidate}")
def promote(search: Search, candidate: str) -> None:
    status, before = run_status(), release.live(search.project)
    status.stage("releasing", 1)
    search.run.enter("promote", candidate)
    if release.promote(search.project, candidate, observer=search.observer) != before:
        previous = before and before.candidate
        announce("promotion", search.project.root, candidate=candidate, previous=previous, forced=False)
    status.remembered("released", candidate)
    line = f"{candidate} is live. `meta-harness rollback` undoes that."
    status.note(line)
    status.result(line, f"released {candidate}")


@workspace_flow
def nightly(workspace: str | Path = "", more: Count = None) -> None:
    """Searches for `more` iterations, then tests and promotes a new leader as far as `[schedule]` says.

    Args:
        workspace: The workspace's folder as an absolute path, or its remote as s3://BUCKET/PREFIX.
        more: Add this many iterations. If empty, [schedule] more.
    """
    with open_search(workspace, labels=True) as (search, reporter):
        status, schedule = run_status(), search.project.config.schedule
        if schedule.promote:
            release.require_servable(search.project)
        plan = planned(search, None, schedule.more if more is None else more)
        iterate(search, reporter, plan, _SEARCH_SHARE if schedule.test else 1)
        if not schedule.test:
            return
        if finalist := search.new_finalist():
            reporter.update()
            judge(search, finalist)
        elif not status.remembered("winner", None):
            status.note("There is no new leader, so the test split stays sealed.")
        winner = status.remembered("winner", None)
        if schedule.promote and winner and not status.remembered("released", None):
            promote(search, winner)


@workspace_flow
def regression(workspace: str | Path = "") -> None:
    """Scores the live harness with no cached reply, and fails if its score has dropped beyond noise.

    Args:
        workspace: The workspace's folder as an absolute path, or its remote as s3://BUCKET/PREFIX.
    """
    status = run_status()
    with open_when_free(workspace, locked, status) as opened, ExitStack() as stack:
        if release.live(opened) is None:
            raise SkippedError("Nothing is live, so there is nothing to check.")

        def watch(budget: Budget) -> None:
            stack.enter_context(spending(opened, budget))
            status.stage("checking")

        check = check_release(opened, status, on_budget=watch)
        verdict, headline = {
            "dropped": ("regression", "fell to {}"),
            "lower": ("lower, within noise", "{}, within noise"),
            "holds": ("no regression", "holds at {}"),
        }[check_outcome(asdict(check))]
        line = (
            f"{verdict.capitalize()}: {check.candidate} scores {percent(check.score)} on {check.n} samples, "
            f"and scored {percent(check.released_score)} when it was released."
        )
        if check.dropped:
            line += " Look for a change in the model; `meta-harness rollback` goes back."
        status.result(line, headline.format(percent(check.score)))
        scores = f"{percent(check.score)} now, {percent(check.released_score)} at release"
        page = regression_page(check, line, partial(viewer_url, opened))
        status.publish("regression", page, f"Verdict: {verdict}", scores, f"Spent {status.spend()}")
        if check.dropped:
            announce("regression", opened.root, **asdict(check))
            raise RegressionError(line)


@contextmanager
def _locked_for_pruning(workspace: Workspace) -> Iterator[tuple[Workspace, str | None]]:
    """With the answer of `catch_up`. A copy may have a remote that its settings do not name."""
    stale = catch_up(workspace.layout) if has_keep_days(workspace) else None
    # The pull may have changed the settings.
    with locked(Workspace(workspace.root, run_status())) as opened:
        yield opened, stale


@workspace_flow
def compaction(workspace: str | Path = "") -> None:
    """Prunes the store, and merges small Parquet files.

    Args:
        workspace: The workspace's folder as an absolute path, or its remote as s3://BUCKET/PREFIX.
    """
    status = run_status()
    with open_when_free(workspace, _locked_for_pruning, status) as (opened, stale):
        status.stage("compacting")
        for note in repair(opened.layout):
            status.note(note)
        # Opening the views makes the tables of a new workspace, and then points them at the merged files.
        opened.analysis(register_edits=False).close()
        freed = prune(opened, scheduled=True, stale=stale)
        done = compact_tables(Generations(opened.layout.store))
        opened.analysis(register_edits=False).close()
        line = f"Parquet files: {done.files_before:,} before, {done.files_after:,} after."
        line += "".join(f" Pruned {kind.kind}: {size(kind.bytes)}." for kind in freed.kinds)
        status.result(" ".join([line, *freed.notes]), f"{done.files_before:,} to {done.files_after:,} files")

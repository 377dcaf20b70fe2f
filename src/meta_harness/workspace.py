"""The Python API, which the commands and the flows call too."""

from __future__ import annotations

import html
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields
from datetime import datetime
from typing import TYPE_CHECKING

from meta_harness.analysis.connection import RANKING_VIEWS, Analysis, Parameters, Row
from meta_harness.analysis.earlier import find_earlier, last_scope
from meta_harness.analysis.formatting import SCORE_HEADERS, dollars, score_cells
from meta_harness.analysis.lookup import with_pass_k
from meta_harness.analysis.scope import is_outdated
from meta_harness.core.observer import Observer, Observers, default_observer
from meta_harness.evaluation.project import Project
from meta_harness.store.batches import open_batches
from meta_harness.store.damage import find_damage
from meta_harness.store.layout import LOCK_WAIT_S, writer_lock
from meta_harness.store.machine import begin_run_here
from meta_harness.store.releases import Release, live_release
from meta_harness.store.runs import Run, new_run_id, record_run

if TYPE_CHECKING:
    import polars as pl

    from meta_harness.erasure import Erased
    from meta_harness.evaluation.drops import Drop
    from meta_harness.gate import Gate
    from meta_harness.pruning import Pruned
    from meta_harness.release.patch import Branch, Patch
    from meta_harness.remote import Synced
    from meta_harness.search import Search
    from meta_harness.serving.inputs import Input

_FRONTIER_COLUMNS = [
    "candidate",
    "score",
    "low",
    "high",
    "tokens",
    "cost_usd",
    "latency_p50_s",
    "latency_p95_s",
]


@dataclass(frozen=True)
class Evaluation:
    """A candidate's result on the search split."""

    candidate: str
    score: float
    """The objective's metric, as a fraction."""
    low: float | None
    """The lower end of the score's 95% interval."""
    high: float | None
    """Its upper end."""
    n: int
    """Samples."""
    tokens: float
    """A sample's mean, cached calls included."""
    cost_usd: float
    """A sample's mean, with cached calls at their price."""
    latency_p50_s: float | None
    """Seconds for the median sample, as if nothing were cached."""
    latency_p95_s: float | None
    """The same at the 95th percentile."""
    faults: int
    """Trials that gave no answer."""
    spent_usd: float
    """What this evaluation paid."""

    def _repr_html_(self) -> str:
        return _scores_html(
            [vars(self)], f"{self.n:,} samples, {self.faults:,} with no answer.", self.spent_usd
        )


@dataclass(frozen=True, eq=False)
class SearchResult:
    """Where a search stands."""

    best: str | None
    """The leader's name. None if no candidate runs and meets the constraints."""
    frontier: pl.DataFrame
    """The candidates that no other beats in both score and cost, best first."""
    spent_usd: float
    """What this run paid."""

    def _repr_html_(self) -> str:
        return _scores_html(self.frontier.to_dicts(), f"Best: {self.best or 'none'}.", self.spent_usd)


class Workspace(Project):
    """A folder with `meta-harness.toml`. Raises InputError if it is not one.

    Each call reads the settings and data as they are then, and works inside a running event loop too.
    Reading never waits for a search. `observer` is told of progress. By default a notebook shows it, and
    elsewhere notes go to the logger `meta_harness`.
    """

    def __init__(self, root: str | os.PathLike[str] = ".", observer: Observer | None = None) -> None:
        super().__init__(root)
        self.observer = observer or default_observer()

    def __repr__(self) -> str:
        return f"Workspace({str(self.root)!r})"

    @classmethod
    @contextmanager
    def shared(
        cls, where: str | os.PathLike[str], observer: Observer | None = None, *, wait_s: float = 0
    ) -> Iterator[Workspace]:
        """A turn at a shared workspace: takes the lease, pulls, and pushes meanwhile and at any end.

        `where` is a folder with `[store] remote`, or `s3://BUCKET/PREFIX` for a temporary copy. Raises
        BusyError if another still has the lease after `wait_s`.
        """
        from meta_harness.remote.sharing import shared

        observer = observer or default_observer()
        with shared(where, observer, wait_s=wait_s) as root:
            yield cls(root, observer)

    def evaluate(self, harness: str | os.PathLike[str]) -> Evaluation:
        """Scores a file, or a candidate by name, on the search split. Stored trials are not done again."""
        row = score(self, os.fspath(harness))
        return Evaluation(**{field.name: row[field.name] for field in fields(Evaluation)})

    def search(self, iterations: int | None = None, more: int | None = None) -> SearchResult:
        """Searches until the workspace has `iterations` in all, or for `more`. Call it again to resume.

        It needs no Prefect. `meta_harness.flows.search` is the same search as a flow.
        """
        with self.open(command="search", labels=True) as search:
            plan = search.plan(iterations, more)
            plan.check()
            search.evaluate_pending()
            while iteration := plan.next():
                findings = search.analyze()
                search.propose(findings, iteration, plan.target)
                search.evaluate_pending()
            plan.finish()
            frontier = search.frontier()
            best = frontier[0]["candidate"] if frontier else None
            return SearchResult(best, _frame(frontier, _FRONTIER_COLUMNS), search.budget.spent_usd)

    def test(self, *names: str, against: str | None = None) -> pl.DataFrame:
        """The sealed test: a row for each candidate and split, with its gain and verdict.

        By default the leaders meet the live release, or else the best seed. The first look at the test split
        is judged less strictly than later ones.
        """
        with self.open(command="test") as search:
            return _frame(search.test(names, against)[1])

    def promote(self, name: str, *, force: bool = False) -> Release:
        """Makes a candidate live. After the first, that takes a winning sealed verdict, or `force`."""
        from meta_harness.release import promote

        return promote(Project(self.root), name, force=force, observer=self.observer)

    def rollback(self) -> Release:
        """Makes the release before the live one live again."""
        from meta_harness.release import rollback

        return rollback(self)

    def drop(
        self, name: str, reason: str | None = None, *, undo: bool = False, dry_run: bool = False
    ) -> Drop:
        """Takes a candidate out of the running, and keeps its record. The proposer is told the reason."""
        from meta_harness.evaluation.drops import drop

        return drop(Project(self.root), name, reason, undo=undo, dry_run=dry_run)

    def prune(self, *, dry_run: bool = False, keep_days: float | None = None, shared: bool = False) -> Pruned:
        """Frees what no result, release or lineage needs. Raises BusyError if another command is writing.

        `keep_days` replaces `[store] keep_days`. `shared` adds the unused environments of all your apps.
        A workspace that has a remote pulls first.
        """
        from meta_harness.pruning import catch_up, prune

        stale = None if dry_run else catch_up(self.layout)
        project = Project(self.root)
        with nullcontext() if dry_run else writer_lock(project.layout, LOCK_WAIT_S):
            return prune(project, dry_run=dry_run, keep_days=keep_days, shared=shared, stale=stale)

    def label(
        self,
        label: str | Sequence[str] | None,
        *,
        input: Input | bytes | None = None,
        request_id: str | None = None,
        person: str | int | None = None,
    ) -> bool:
        """Gives or corrects the label of an input or a served request; None withdraws it.

        That counts when the next search begins. Returns whether it changed anything.
        """
        from meta_harness.serving.labels import Label, add_labels

        return bool(add_labels(Project(self.root), [Label(label, input, request_id, person=person)]))

    def erase(
        self,
        person: str | int | None = None,
        *,
        request_ids: Sequence[str] = (),
        words: Sequence[str] = (),
        dry_run: bool = False,
    ) -> Erased:
        """Erases one person's traces for good. Read `left` of the result: it names what must stay, and why.

        `person` is the identifier that was sent with their requests. Raises BusyError during a search.
        """
        from meta_harness.erasure.request import Subject
        from meta_harness.remote.erasing import erase_everywhere

        subject = Subject([] if person is None else [person], request_ids, words)
        return erase_everywhere(Project(self.root), subject, dry_run=dry_run)

    def export_patch(self, name: str, *, merge: bool = True) -> Patch:
        """A candidate's changes to the app, merged into its working tree, as a diff for `git apply`.

        Raises ConflictError. Without `merge`, the diff is against the candidate's baseline.
        """
        from meta_harness.release.patch import export_patch

        return export_patch(Project(self.root), name, merge=merge)

    def export_branch(self, name: str, branch: str | None = None) -> Branch:
        """Commits those changes on a new branch from the app's HEAD, by default `meta-harness/NAME`."""
        from meta_harness.release.patch import export_branch

        return export_branch(Project(self.root), name, branch)

    def gate(self, base: str) -> Gate:
        """Compares the app's working tree with the git revision `base`, and stores no score.

        With `[store] remote`, it shares that call cache.
        """
        from meta_harness.gate import run_gate
        from meta_harness.remote.sharing import shared_cache

        project = Project(self.root)
        with shared_cache(project, self.observer):
            return run_gate(project, base, self.observer)

    def push(self, url: str | None = None, *, files: bool = True) -> Synced:
        """Merges what is new on the [remote](remote.md), then sends what it lacks.

        Without `files`, the settings, data and app stay out of it.
        """
        from meta_harness.remote import push

        return push(self.root, url, files=files, observer=self.observer)

    def pull(self, url: str | None = None, *, files: bool = True, join: bool = False) -> Synced:
        """Merges what is new on the remote. `meta_harness.remote.pull` also fills an empty folder."""
        from meta_harness.remote import pull

        return pull(self.root, url, files=files, join=join, observer=self.observer)

    def sql(self, query: str, parameters: Parameters = None) -> pl.DataFrame:
        """The result of a query over the views, or of a named query. Raises InputError if it is wrong."""
        import polars as pl

        from meta_harness.analysis.library import answer

        with Project(self.root).analysis() as analysis, answer(analysis, query, parameters) as relation:
            return pl.DataFrame(None if relation is None else relation.to_arrow_table())

    def status(self) -> Row:
        """What `status --json` prints: the totals, the last runs, the live release and the standings."""
        with Project(self.root).analysis() as analysis, analysis.snapshot(*RANKING_VIEWS):
            candidates, release = with_pass_k(analysis, analysis.named("overview")), live_release(self.layout)
            pending = [row["candidate"] for row in candidates if row["status"] == "pending"]
            scope = last_scope(analysis, *pending) if pending else None
            earlier = find_earlier(analysis, scope) if scope else None
            return analysis.named("totals")[0] | {
                "live": release and release.candidate,
                "release_id": release and release.release_id,
                "candidates": candidates,
                "upgraded": bool(pending) and _scored_before_upgrade(analysis, pending),
                "runs": [_with_iso_times(row) for row in analysis.named("notable_runs")],
                "open_batches": [
                    {
                        "batch": each.id,
                        "model": each.model.get("name"),
                        "calls": len(each.calls),
                        "most_usd": each.worst_usd,
                    }
                    for each in open_batches(self.layout.batches)
                    if not each.is_collected
                ],
                "changes": earlier.changes if earlier else [],
                "wear": analysis.named("wear")[0],
                "set_aside": analysis.rows("from set_aside order by split, sample_id"),
                "skipped_tasks": analysis.rows("from skipped_tasks order by split, task"),
            }

    @contextmanager
    def open(
        self, *, command: str = "python", run_id: str | None = None, labels: bool = False, quick: bool = False
    ) -> Iterator[Search]:
        """The steps of a search, under one lock and one budget. An earlier `run_id` continues its budget.

        The view `runs` lists it under `command`. With `labels`, those that were sent in join the data first.
        With `quick`, it is not listed, no terminal task's image is built ahead, and none that failed is tried
        again. Raises BusyError if another is writing.
        """
        from meta_harness.core.event_loop import EventLoop
        from meta_harness.erasure import finish

        project, observer = Project(self.root), Observers(self.observer)
        layout, run_id = project.layout, run_id or new_run_id()
        with EventLoop() as loop, writer_lock(layout, LOCK_WAIT_S):
            if find_damage(layout):
                from meta_harness.store.repair import repair

                for note in repair(layout):
                    observer.note(note)
            if finish(layout, locked=True):
                observer.note("An erasure that was begun earlier, or elsewhere, is now finished.")
            with (
                nullcontext(Run(command, run_id)) if quick else record_run(layout, command, run_id) as run,
                observer.including(run),
            ):
                if not quick:
                    begin_run_here(layout)
                task, catalog = project.load(meanwhile=["meta_harness.search"])
                from meta_harness.evaluation.evaluator import open_evaluator
                from meta_harness.search import Search

                with open_evaluator(
                    project, task, catalog, loop, observer, run_id=run_id, labels=labels, quick=quick
                ) as evaluator:
                    run.enter("check")
                    yield Search(project, evaluator, loop, observer, run)


def score(workspace: Workspace, harness: str) -> Row:
    """What `eval --json` prints. An unchanged candidate takes no lock, and is no run."""
    from meta_harness.erasure.record import unapplied
    from meta_harness.evaluation.unchanged import stored_result

    project = Project(workspace.root)
    if not unapplied(project.layout) and (row := stored_result(project, harness)):
        return row
    with workspace.open(command="eval") as search:
        return search.score(harness)


def _scored_before_upgrade(analysis: Analysis, names: list[str]) -> bool:
    due = [row["candidate"] for row in analysis.named("pending") if row["candidate"] in names]
    setups = [row["setup"] for row in analysis.named("scored_setups", candidates=due)]
    return bool(setups) and is_outdated(setups)


def _with_iso_times(row: Row) -> Row:
    return {key: value.isoformat() if isinstance(value, datetime) else value for key, value in row.items()}


def _frame(rows: list[Row], columns: list[str] | None = None) -> pl.DataFrame:
    import polars as pl

    return pl.DataFrame(rows, columns, infer_schema_length=None)


def _scores_html(rows: list[Row], summary: str, spent_usd: float) -> str:
    """The table that the commands print."""
    lines = [("th", SCORE_HEADERS), *(("td", score_cells(row)) for row in rows)]
    cells = ("".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in line) for tag, line in lines)
    table = "".join(f"<tr>{line}</tr>" for line in cells)
    return f"<table>{table}</table><p>{html.escape(f'{summary} This run spent {dollars(spent_usd)}.')}</p>"

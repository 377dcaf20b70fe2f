"""The Python API, which the commands and the flows call too."""

from __future__ import annotations

import html
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

from meta_harness.analysis.connection import Parameters, Row
from meta_harness.core.observer import Observer, Observers
from meta_harness.evaluation.project import Project

if TYPE_CHECKING:
    import polars as pl

    from meta_harness.search import Search
    from meta_harness.store.releases import Release


@dataclass(frozen=True)
class Evaluation:
    """A candidate's result on the search split."""

    candidate: str
    score: float
    """The objective's metric, as a fraction."""
    low: float | None
    high: float | None
    """The ends of the score's 95% interval."""
    n: int
    """Samples."""
    tokens: float
    cost_usd: float
    """A sample's mean, with cached calls at their price."""
    faults: int
    """Trials that gave no answer."""
    spent_usd: float
    """What this evaluation paid."""

    def _repr_html_(self) -> str:
        import polars as pl

        return pl.DataFrame([vars(self)])._repr_html_()


@dataclass(frozen=True, eq=False)
class SearchResult:
    """Where a search stands."""

    best: str | None
    """The leader's name. None if no candidate runs and meets the constraints."""
    frontier: pl.DataFrame
    """The candidates that no other beats in both score and tokens, best first."""
    spent_usd: float
    """What this run paid."""

    def _repr_html_(self) -> str:
        heading = f"Best: <b>{html.escape(self.best or 'none')}</b>. This run spent ${self.spent_usd:.2f}."
        return f"<p>{heading}</p>{self.frontier._repr_html_()}"


class Workspace(Project):
    """A folder with `meta-harness.toml`. Raises InputError if it is not one.

    Each call reads the settings and data as they are then, and works inside a running event loop too.
    Reading never waits for a search. `observer` hears of progress; by default, notes are logged.
    """

    def __init__(self, root: str | os.PathLike[str] = ".", observer: Observer | None = None) -> None:
        super().__init__(root)
        self.observer = observer or Observer()

    def __repr__(self) -> str:
        return f"Workspace({str(self.root)!r})"

    def evaluate(self, harness: str | os.PathLike[str]) -> Evaluation:
        """Scores a file, or a candidate by name, on the search split. Stored trials are not done again."""
        with self.open() as search:
            row = search.score(os.fspath(harness))
        return Evaluation(**{field.name: row[field.name] for field in fields(Evaluation)})

    def search(self, iterations: int | None = None, more: int | None = None) -> SearchResult:
        """Searches until the workspace has `iterations` in all, or for `more`. Call it again to resume.

        It needs no Prefect. `meta_harness.flows.search` is the same search as a flow.
        """
        with self.open(labels=True) as search:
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
            return SearchResult(best, _frame(frontier), search.budget.spent_usd)

    def test(self, *names: str, against: str | None = None) -> pl.DataFrame:
        """The sealed test: a row for each candidate and split, with its gain and verdict.

        By default the leaders meet the live release, or else the best seed. Each new look at the test split
        makes later verdicts stricter.
        """
        with self.open() as search:
            return _frame(search.test(names, against)[1])

    def promote(self, name: str, *, force: bool = False) -> Release:
        """Makes a candidate live. After the first, that takes a sealed verdict of `better`, or `force`."""
        from meta_harness.release import promote

        return promote(Project(self.root), name, force=force, observer=self.observer)

    def rollback(self) -> Release:
        """Makes the release before the live one live again."""
        from meta_harness.release import rollback

        return rollback(self)

    def sql(self, query: str, parameters: Parameters = None) -> pl.DataFrame:
        """The result of a query over the views, or of a named query. Raises InputError if it is wrong."""
        import polars as pl

        from meta_harness.analysis.library import answer

        with Project(self.root).analysis() as analysis, answer(analysis, query, parameters) as relation:
            return pl.DataFrame(None if relation is None else relation.to_arrow_table())

    @contextmanager
    def open(self, *, run_id: str | None = None, labels: bool = False) -> Iterator[Search]:
        """The steps of a search, under one lock and one budget. An earlier `run_id` continues its budget.

        With `labels`, those that were sent in join the data first. Raises BusyError if another is writing.
        """
        from meta_harness.core.event_loop import EventLoop
        from meta_harness.evaluation.evaluator import open_evaluator
        from meta_harness.search import Search

        project, observer = Project(self.root), Observers(self.observer)
        with (
            EventLoop() as loop,
            open_evaluator(project, loop, observer, run_id=run_id, labels=labels) as evaluator,
        ):
            yield Search(project, evaluator, loop, observer)


def _frame(rows: list[Row]) -> pl.DataFrame:
    import polars as pl

    return pl.DataFrame(rows, infer_schema_length=None)

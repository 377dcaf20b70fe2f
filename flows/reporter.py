"""What an operator sees of a run in Prefect: its log, progress, report and hypotheses."""

from collections.abc import Iterator
from contextlib import contextmanager

from prefect import get_run_logger

from meta_harness.analysis.connection import Row
from meta_harness.analysis.formatting import percent
from meta_harness.core.observer import Observer
from meta_harness.flows import pages
from meta_harness.flows.markdown import text
from meta_harness.flows.publisher import Publisher, announce
from meta_harness.search import Search

_PROGRESS_STEPS = 10


class RunLog(Observer):
    """Writes notes to the flow run's log."""

    def note(self, message: str) -> None:
        get_run_logger().info("%s", message)


class Progress(Observer):
    """Keeps the `progress` artifact, with what `spender` has spent."""

    def __init__(self, publisher: Publisher, spender: Search | None = None) -> None:
        self._publisher, self._spender = publisher, spender
        self._title, self._done, self._total, self._due = "", 0, 0, 0.0

    def note(self, message: str) -> None:
        pass

    def begin(self, title: str, done: int, total: int) -> None:
        self._title, self._done, self._total = title, done, total
        self._show()

    def advance(self) -> None:
        self._done += 1
        if self._done >= self._due:
            self._show()

    def _show(self) -> None:
        self._due = min(self._total, self._done + self._total / _PROGRESS_STEPS)
        count = f": {self._done:,} of {self._total:,}" if self._total else ""
        line = f"{self._title}{count}." + (f" Spent {pages.spend(self._spender)}." if self._spender else "")
        self._publisher.put("progress", "progress", round(100 * self._done / (self._total or 1)), text(line))


class Reporter:
    """Publishes what has changed since it was made. A failure in it is a warning."""

    def __init__(self, search: Search, publisher: Publisher) -> None:
        self._search, self.publisher = search, publisher
        self._statuses: dict[str, str] = {}
        with _harmless():
            rows = search.results.analysis.rows("select candidate, status from candidates")
            self._statuses = {row["candidate"]: row["status"] for row in rows}
        self._scored = {name for name, status in self._statuses.items() if status == "evaluated"}

    def update(self) -> None:
        with _harmless():
            self._publish_hypotheses()
        with _harmless():
            if board := self._search.results.analysis.rows("from leaderboard"):
                leader = board[0]
                self._announce_if_best(board)
                line = f"{leader['candidate']} leads with {percent(leader['score'])}."
                self.publisher.put("report", "markdown", pages.report(self._search, board), text(line))

    def _publish_hypotheses(self) -> None:
        history = self._search.results.analysis.named("summary_history")[::-1]
        changed = {r["iteration"] for r in history if self._statuses.get(r["candidate"]) != r["status"]}
        self._statuses = {row["candidate"]: row["status"] for row in history}
        for iteration in sorted(changed - {0}):
            rows = [row for row in history if row["iteration"] == iteration]
            line = ", ".join(f"{row['candidate']} {percent(row['score']) or row['status']}" for row in rows)
            page = pages.hypotheses(self._search.results.analysis, rows)
            self.publisher.put(f"iteration-{iteration}", "markdown", page, text(line))

    def _announce_if_best(self, board: list[Row]) -> None:
        """Against the scores on this board, because new labels change those of the earlier candidates too."""
        leader = board[0]
        earlier = [r for r in board if r["candidate"] in self._scored or r["origin"] == "seed"]
        previous = max((row["score"] for row in earlier if row["feasible"]), default=None)
        self._scored |= {row["candidate"] for row in board}
        if leader["feasible"] and (previous is None or leader["score"] > previous):
            details = {name: leader[name] for name in ("candidate", "score", "iteration")}
            announce("new-best", self._search.project.root, **details, previous_score=previous)


@contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except Exception:
        get_run_logger().warning("An artifact could not be made. The work goes on.", exc_info=True)

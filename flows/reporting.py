"""A flow run's Markdown artifacts: the report, the analysis, each iteration, and the verdicts."""

import re
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from prefect import get_run_logger

from meta_harness.analysis.connection import Analysis, Row
from meta_harness.analysis.formatting import (
    COST_NAMES,
    cost_text,
    cost_value,
    dollars,
    goal,
    group_examples,
    interval,
    percent,
    points,
    shortcoming,
    verdict_text,
)
from meta_harness.analysis.lookup import find_candidate, parent_version, trees_by_version
from meta_harness.flows.events import announce
from meta_harness.flows.markdown import fenced, link, outline, table, text
from meta_harness.flows.status import run_status
from meta_harness.proposer.diff import tree_diff
from meta_harness.release_check import ReleaseCheck
from meta_harness.search import Search
from meta_harness.store.layout import Layout
from meta_harness.viewer.location import viewer_url
from meta_harness.viewer.rendering import progress_svg

Url = Callable[..., str | None]
"""Takes a page of the viewer and its parameters. Gives None where no viewer is known."""

_LEADERS = 15
_GROUPS = 10
_TRACE = re.compile(
    r"candidates/(?!NAME/)([\w.-]+)/trajectory/(?:all\.jsonl )?([\w-]+)(?:\.jsonl)?(?: \(repeat (\d{1,6})\))?"
)


class Reporter:
    """Publishes what has changed since it was made. A failure in it is a warning."""

    def __init__(self, search: Search) -> None:
        self._search, self._status, self._url = search, run_status(), partial(viewer_url, search.project)
        self._statuses: dict[str, str] = {}
        self._first_leader, self._minimize = "", search.project.config.objective.minimize
        self._failures: dict[str, list[Row]] = {}
        # An earlier run may have left its last iteration's candidates pending.
        self._since = max(1, search.next_iteration() - 1)
        with _warn_on_failure():
            rows = search.results.analysis.rows("select candidate, status from candidates")
            self._statuses = {row["candidate"]: row["status"] for row in rows}
            leader = self._leader()
            self._first_leader = self._status.remembered("leader", leader["candidate"] if leader else "")
        self._scored = {name for name, status in self._statuses.items() if status == "evaluated"}

    def standing(self) -> tuple[str, str]:
        """Who leads and whether that is news, as a sentence and as a headline."""
        if not (leader := self._leader()):
            return "No candidate runs and meets the constraints.", "no leader"
        name, score = leader["candidate"], _score_text(leader, self._minimize)
        figure = (leader["no_worse"] and _cost_text(leader, self._minimize)) or percent(leader["score"])
        if name == self._first_leader:
            return f"No new leader: {name} still leads, with {score} on the search split.", "no new leader"
        if leader["origin"] == "seed":
            return f"The seed {name} leads with {score} on the search split.", f"seed leads: {figure}"
        return f"{name} is the new leader, with {score} on the search split.", f"new leader: {figure}"

    def update(self, *, last: bool = False) -> None:
        """A leader's failures are slow to group, and are grouped again only for the `last` report."""
        with _warn_on_failure():
            self._publish_hypotheses()
        with _warn_on_failure():
            if board := self._search.results.analysis.rows("from leaderboard"):
                self._announce_if_best(board)
                name = board[0]["candidate"]
                if last or name not in self._failures:
                    self._failures = {
                        name: self._search.results.analysis.named("summary_failures", candidate=name)
                    }
                page = report_page(self._search, board, self._failures[name], self._url)
                self._status.publish("report", page, f"{_score_text(board[0], self._minimize)} leads:", name)

    def _leader(self) -> Row | None:
        query = "from leaderboard where feasible order by rank limit 1"
        return next(iter(self._search.results.analysis.rows(query)), None)

    def _publish_hypotheses(self) -> None:
        analysis = self._search.results.analysis
        query = "select candidate, iteration, status from candidates where iteration >= ?"
        recent = analysis.rows(query, [self._since])
        changed = {r["iteration"] for r in recent if self._statuses.get(r["candidate"]) != r["status"]}
        self._statuses = {row["candidate"]: row["status"] for row in recent}
        for iteration in sorted(changed):
            names = [row["candidate"] for row in recent if row["iteration"] == iteration]
            rows = analysis.named("proposal_results", candidates=names)
            lines = [f"{percent(row['score']) or row['status']}: {row['candidate']}" for row in rows]
            results, is_app = self._search.results, self._search.project.config.app is not None
            page = hypotheses_page(
                results.analysis, results.layout, rows, is_app=is_app, url=self._url, minimize=self._minimize
            )
            opening = _links({"This iteration in the viewer": self._url("iteration", number=iteration)})
            self._status.publish(f"iteration-{iteration}", opening + page, *lines)

    def _announce_if_best(self, board: list[Row]) -> None:
        """Compares with the earlier candidates' present scores, since new labels change those too."""
        leader = board[0]
        earlier = [r for r in board if r["candidate"] in self._scored or r["origin"] == "seed"]
        previous = max((row["score"] for row in earlier if row["feasible"]), default=None)
        self._scored |= {row["candidate"] for row in board}
        is_cheapest = leader["no_worse"] and leader not in earlier
        if leader["feasible"] and (previous is None or leader["score"] > previous or is_cheapest):
            details = {name: leader[name] for name in ("candidate", "score", "iteration")}
            announce("new-best", self._search.project.root, **details, previous_score=previous)


@contextmanager
def _warn_on_failure() -> Iterator[None]:
    try:
        yield
    except Exception:
        get_run_logger().warning("An artifact could not be made. The work goes on.", exc_info=True)


def _links(urls: dict[str, str | None]) -> str:
    """A paragraph, or nothing where no viewer is known."""
    line = " · ".join(link(label, url) for label, url in urls.items() if url)
    return line and f"{line}\n\n"


def publish_analysis(search: Search, summary: str, iteration: int) -> None:
    """The run keeps its latest."""
    url = partial(viewer_url, search.project)

    def inline(line: str) -> str:
        """The paths of traces become links."""
        parts, at = [], 0
        for found in _TRACE.finditer(line) if url() else ():
            trace = url("trace", candidate=found[1], sample=found[2], repeat=int(found[3] or 0))
            parts += [text(line[at : found.start()], 2000), link(f"trace {found[2]}", trace)]
            at = found.end()
        return " ".join([*parts, text(line[at:], 2000)]).strip()

    with _warn_on_failure():
        parts = [f"What the proposer is told for iteration {iteration}, without the samples' text."]
        for section in re.split(r"^(?=## )", summary, flags=re.MULTILINE):
            heading = section.partition("\n")[0]
            # Inputs stay in the workspace: others may read this server, and nothing is erased from it.
            if heading.startswith("## Samples that"):
                ids = re.findall(r"^- (\w\S*)", section, re.MULTILINE)
                parts += [outline(heading), ", ".join(link(each, url("sample", id=each)) for each in ids)]
            else:
                parts.append(outline(heading if heading.startswith("## Imported") else section, inline))
        page = _links({"Open the viewer": url(), "Samples": url("grid")}) + "\n\n".join(parts)
        run_status().publish("analysis", page, f"Findings for iteration {iteration}")


def report_page(search: Search, board: list[Row], groups: list[Row], url: Url) -> str:
    """From the rows of `leaderboard`, of which there is at least one, and the leader's `summary_failures`."""
    leader, totals = board[0], search.results.analysis.named("totals")[0]
    name, minimize = leader["candidate"], search.project.config.objective.minimize
    chart = b64encode(progress_svg(search.results.analysis, minimize).encode()).decode()
    # Prefect does not scroll a table, and three columns are what a phone shows.
    is_paid = any(row["cost_usd"] for row in board)
    rows, cost = [], minimize or ("cost_usd" if is_paid else "tokens")
    for row in board[:_LEADERS]:
        label = row["candidate"] + ("" if row["feasible"] else f" ({shortcoming(row)})")
        score = percent(row["score"]) + f" ({interval(row)})" * bool(interval(row))
        price = "" if row[cost] is None else cost_value(cost, row[cost])
        rows.append([link(label, url("candidate", name=row["candidate"])), score, price])
    shown = f"The first {_LEADERS} of {len(board)}. " * (len(board) > _LEADERS)
    failures = []
    for group in groups[:_GROUPS]:
        trace = url("trace", candidate=name, sample=group["sample_ids"][0], repeat=group["repeats"][0])
        cause = ": ".join(filter(None, [group["cause"], group["signature"]]))
        failures.append(
            [cause, f"{group['n']:,} ({percent(group['share'])})", link(group_examples(group, 1), trace)]
        )
    opening = {
        "Open the viewer": url(),
        "The leader": url("candidate", name=name),
        "Its worst trace": url("trace", candidate=name),
    }
    return _links(opening) + "\n\n".join(
        [
            *[text(" ".join(run_status().results), 2000)] * bool(run_status().results),
            f"**This run has spent** {text(run_status().spend())}. "
            f"All runs: {text(dollars(totals['spent_usd']))}.",
            f"![Progress by iteration](data:image/svg+xml;base64,{chart})",
            "### Leaderboard",
            *[text(goal(search.project.config.objective))] * bool(minimize),
            f"{shown}The score is {text(search.project.config.metric_name())} on {leader['n']} "
            "search samples. The search chose on these, so only the sealed test shows that a gain is real.",
            table(["candidate", "score (95% interval)", COST_NAMES[cost]], rows),
            f"### Failure groups of {text(name)}",
            table(["cause", "trials", "a trace"], failures) if failures else "None.",
        ]
    )


def hypotheses_page(
    analysis: Analysis,
    layout: Layout,
    proposals: list[Row],
    *,
    is_app: bool = False,
    url: Url | None = None,
    minimize: str | None = None,
) -> str:
    """From rows of `proposal_results`."""
    parts, tree_of = [], trees_by_version(analysis, layout)
    for row in proposals:
        name, parent = row["candidate"], row["parent"]
        found = find_candidate(analysis, name)
        before, after = tree_of(parent_version(analysis, found)), tree_of(found["version"])
        diff = tree_diff(before, after, parent or "nothing", name, is_app=is_app)
        heading, _, lines = diff.partition("\n")
        parts += [
            f"### {link(name, url('candidate', name=name) if url else None)}",
            f"**Hypothesis:** {text(row['hypothesis'], 2000)}",
            f"**Verdict:** {text(_verdict(row, minimize), 2000)}",
            text(heading),
            fenced(lines, "diff") if lines else "",
        ]
    return "\n\n".join(parts)


def _cost_text(row: Row, minimize: str | None) -> str:
    return cost_text(minimize, row["cost"]) if minimize and row["cost"] is not None else ""


def _score_text(row: Row, minimize: str | None) -> str:
    """With the cost, where that is what the search lowers."""
    return " at ".join(filter(None, [percent(row["score"]), _cost_text(row, minimize)]))


def _verdict(row: Row, minimize: str | None) -> str:
    if row["score"] is None:
        return ": ".join(filter(None, [row["status"], row["reason"]]))
    parts = [_score_text(row, minimize)]
    if row["gain"] is not None:
        parts.append(f"{100 * row['gain']:+.1f} points on {row['parent']}")
    if row["fixed"] is not None:
        noise = "beyond" if row["beyond_noise"] else "within"
        parts.append(f"fixed {row['fixed']} and broke {row['broke']}, which is {noise} noise")
    return ", ".join(filter(None, [*parts, shortcoming(row), row["reason"]]))


def sealed_page(verdicts: list[Row], url: Url) -> str:
    """From the rows of `verdicts` for one finalist."""
    parts = [f"This was look {verdicts[0]['look']} at these samples."]
    for row in verdicts:
        name, incumbent = (
            link(row[key], url("candidate", name=row[key])) for key in ("candidate", "incumbent")
        )
        rows = [
            ["verdict", verdict_text(row)],
            [name, percent(row["score"])],
            [incumbent, percent(row["incumbent_score"])],
            ["gain in points", points(row["gain"], row["low"], row["high"], "")],
            ["samples", f"{row['n']:,}"],
        ]
        parts.append(table(["split", row["split"]], rows))
    return "\n\n".join(parts)


def regression_page(check: ReleaseCheck, verdict: str, url: Url) -> str:
    rows = [
        ["samples", f"{check.n:,}"],
        ["score now", percent(check.score)],
        ["score at release", percent(check.released_score)],
        ["change in points", points(check.gain, check.low, check.high, "")],
        ["spent", run_status().spend()],
    ]
    opening = _links({"Open the viewer": url(), check.candidate: url("candidate", name=check.candidate)})
    return f"{opening}{text(verdict, 1000)}\n\n{table(['live release', check.candidate], rows)}"

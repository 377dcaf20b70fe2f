"""What each page shows. Nothing here returns a row or a trace of a sealed split.

Each page takes the parameters of its address, and has the template of its name.
"""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from meta_harness.analysis.connection import RANKING_VIEWS, Analysis, Row, named_query
from meta_harness.analysis.lookup import (
    NotFoundError,
    family,
    find_candidate,
    find_trajectory,
    parent_version,
    trees_by_version,
    with_pass_k,
)
from meta_harness.errors import MetaHarnessError
from meta_harness.evaluation.project import Project
from meta_harness.records import OWNER_ONLY_KINDS, digest
from meta_harness.store.ledger import SERVING_RUN_ID
from meta_harness.viewer import source
from meta_harness.viewer.lineage import tree
from meta_harness.viewer.paging import Paging, Query, required, whole_number
from meta_harness.viewer.rendering import Context

# What the rows of `viewer_candidates` are made from.
_RANKING_TABLES = ("candidates", "trials", "eliminations", "standings", "releases")


@dataclass
class RankingCache:
    """The rows of `viewer_candidates`, which are slow to compute, and the stamp that they are valid for."""

    entry: tuple[str, list[Row]] = field(default_factory=lambda: ("", []))


class Reader:
    """One request's access to a workspace, for one thread. Its snapshots last until `stack` is closed."""

    def __init__(self, workspace: Project, analysis: Analysis, cache: RankingCache, stack: ExitStack) -> None:
        self.workspace = workspace
        self.analysis = analysis
        self._cache, self._stack = cache, stack
        # Taken before anything is read, so that no rows are cached under a stamp that is newer than they are.
        self._stamp = self.stamp(*_RANKING_TABLES)
        self._is_focused = False

    def stamp(self, *tables: str) -> str:
        """Changes when the scope or one of the tables does, since a stored file never changes."""
        return digest(self.analysis.named("viewer_stamp", tables=tables))

    @cached_property
    def candidates(self) -> list[Row]:
        """The rows of `viewer_candidates`."""
        stamp, rows = self._cache.entry
        if stamp != self._stamp:
            self._stack.enter_context(self.analysis.snapshot(*RANKING_VIEWS))
            rows = self.analysis.named("viewer_candidates")
            self._cache.entry = self._stamp, rows
        return rows

    @cached_property
    def iterations(self) -> list[Row]:
        """The rows of `viewer_iterations`."""
        return self.analysis.named("viewer_iterations")

    @contextmanager
    def focus(self, candidates: Sequence[Row]) -> Iterator[None]:
        """Computes once what these candidates' pages show. Within the block, query no other candidate."""
        if self._is_focused:
            yield
            return
        snapshot, names = self.analysis.snapshot, family(candidates)
        with (
            # These two come first: they read candidates and texts that the snapshot of trials leaves out.
            snapshot("wording_groups"),
            snapshot("failure_texts", candidate=names),
            snapshot("trials", source=named_query("viewer_snapshot"), candidate=names),
            snapshot("metrics", candidate=names),
            snapshot("failure_groups", candidate=[row["candidate"] for row in candidates]),
        ):
            self._is_focused = True
            try:
                yield
            finally:
                self._is_focused = False

    def version(self, name: str) -> Row:
        """The candidate's row of `versions`."""
        self._stack.enter_context(self.analysis.snapshot("versions"))
        return find_candidate(self.analysis, name)

    def trajectory(self, candidate: str, sample: str | None, repeat: int) -> Row:
        """As `find_trajectory`, but with no more than a proposer may see."""
        trial = find_trajectory(self.analysis, candidate, sample, repeat, sealed=False)
        for step in trial["steps"]:
            if step["kind"] in OWNER_ONLY_KINDS:
                step.update(output=None, withheld=True)
            elif step["kind"] == "judge":
                step.update(thinking=None)
        return trial


@contextmanager
def reading(root: Path, cache: RankingCache | None = None) -> Iterator[Reader]:
    """Opens the workspace anew, so that changed settings and data count at once."""
    workspace = Project(root)
    with workspace.analysis(register_edits=False) as analysis, ExitStack() as stack:
        yield Reader(workspace, analysis, cache or RankingCache(), stack)


_LATEST_RUN = """
WITH latest AS (
    SELECT run_id, last_charge FROM starts WHERE iteration = -1 AND run_id <> ? ORDER BY at DESC LIMIT 1
)
SELECT latest.run_id, total(cost_usd), total(input_tokens + output_tokens)
FROM latest LEFT JOIN charges ON id > last_charge AND charges.run_id = latest.run_id
GROUP BY latest.run_id
"""


@dataclass(frozen=True)
class Cost:
    """The latest run, which the budget caps, and all runs together. Serving has a cap of its own."""

    run_usd: float
    run_tokens: int
    total_usd: float


def read_cost(reader: Reader) -> Cost:
    run_id, usd, tokens = _latest_run(reader.workspace.layout.ledger)
    query = "select coalesce(fsum(cost_usd), 0) as usd from charges where run_id <> ?"
    return Cost(usd, int(tokens), usd + reader.analysis.rows(query, [run_id])[0]["usd"])


def _latest_run(ledger: Path) -> tuple[str, float, float]:
    if not ledger.exists():
        return "", 0, 0
    # SQLite makes a file beside one in WAL mode, unless a writer has or it is told that nobody writes.
    is_frozen = not os.access(ledger.parent, os.W_OK) and not Path(f"{ledger}-shm").exists()
    try:
        with closing(
            sqlite3.connect(f"{ledger.as_uri()}?mode=ro&immutable={is_frozen:d}", uri=True)
        ) as connection:
            # A run that is only now making the file has no tables yet.
            ready = connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'starts'").fetchone()
            return (ready and connection.execute(_LATEST_RUN, [SERVING_RUN_ID]).fetchone()) or ("", 0, 0)
    except sqlite3.Error as error:
        raise MetaHarnessError(f"Cannot read the spend from {ledger}: {error}.") from None


_STEPS = 40
_EXAMPLES = 25


def live(reader: Reader, _: Query) -> Context:
    """The cost, and a stamp that changes when the rest of the overview does."""
    stamp = reader.stamp(*_RANKING_TABLES, "iterations", "proposer_steps", "verdicts")
    return {"cost": read_cost(reader), "stamp": stamp}


def overview(reader: Reader, query: Query) -> Context:
    context = live(reader, query)
    ranked = [row for row in reader.candidates if row["score"] is not None]
    return context | {
        "title": "Overview",
        "candidates": reader.candidates,
        "ranked": ranked,
        "best": next((row for row in ranked if row["feasible"]), None),
        "seed": min((row for row in ranked if row["origin"] == "seed"), key=_seed_order, default=None),
        "n": _search_samples(reader),
        "verdicts": reader.analysis.named("viewer_verdicts"),
        "passes": [row for row in with_pass_k(reader.analysis, ranked) if row.get("pass_k") is not None],
        "iterations": reader.iterations,
        "release": next(iter(reader.analysis.rows("from releases where is_live")), None),
    }


def _seed_order(row: Row) -> tuple[float, int]:
    """With `minimize`, the best seed is the one to match, and not the cheapest."""
    return -row["score"] if row["no_worse"] else 1, row["rank"]


def lineage(reader: Reader, _: Query) -> Context:
    return {"title": "Lineage", "nodes": tree(reader.candidates)}


def candidate(reader: Reader, query: Query) -> Context:
    name = required(query, "name")
    version = reader.version(name)
    standings = {row["candidate"]: row for row in reader.candidates}
    if name not in standings:
        raise NotFoundError(f"{name} is only now being registered. Load the page again.")
    row = standings[name]
    parent = standings.get(row["parent"])
    tree_of = trees_by_version(reader.analysis, reader.workspace.for_reading().layout)
    before = tree_of(parent_version(reader.analysis, version)) if parent else None
    return _results(reader, row) | {
        "title": name,
        "row": row,
        "parent": parent,
        "merges": reader.analysis.rows("from merges where serial = ?", [version["serial"]]),
        "children": [each for each in reader.candidates if each["parent"] == name],
        "n": _search_samples(reader),
        "files": source.Files(tree_of(version["version"]), before),
    }


def _results(reader: Reader, row: Row) -> Context:
    analysis, name = reader.analysis, row["candidate"]
    tried = "select count(distinct sample_id) as n from trials where candidate = ? and split = 'search'"
    with reader.focus([row]):
        metrics = analysis.named("viewer_metrics", candidate=name, parent=row["parent_ref"])
        return {
            "tried": analysis.rows(tried, [name])[0]["n"],
            "metrics": [each for each in metrics if each["candidate"] == name and each["low"] is not None],
            "earlier": {each["metric"]: each["value"] for each in metrics if each["candidate"] != name},
            "flips": analysis.named("viewer_flips", candidate=name, shown=_EXAMPLES),
            "groups": analysis.named("viewer_failures", candidate=name, shown=_EXAMPLES),
        }


def iteration(reader: Reader, query: Query) -> Context:
    required(query, "number")
    number, paging, analysis = whole_number(query, "number", 1), Paging(query, size=_STEPS), reader.analysis
    row = next((each for each in reader.iterations if each["iteration"] == number), None)
    if not row:
        raise NotFoundError(f"There is no iteration {number}.")
    steps = analysis.rows("from proposer_steps where iteration = ?", [number])
    said = [step for step in steps if step["kind"] != "model" and (step["input"] or step["output"])]
    proposals = [each for each in reader.candidates if each["iteration"] == number]
    return {
        "title": f"Iteration {number}",
        "number": number,
        "row": row,
        "proposals": proposals,
        "spend": analysis.named("viewer_spend", iteration=number),
        "read": analysis.named("viewer_reads", iteration=number),
        "steps": paging.cut(said),
        "paging": paging,
    }


def _search_samples(reader: Reader) -> int:
    return int(
        reader.analysis.rows("select count(*) as n from scored_samples where split = 'search'")[0]["n"]
    )

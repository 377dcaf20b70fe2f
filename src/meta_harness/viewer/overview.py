"""The first page: is it running, is it better, can that be trusted, what is live, its cost, and what fails.

It shows the top of each list, so that its size does not grow with the history.
"""

import os
import sqlite3
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from meta_harness.analysis.connection import Row
from meta_harness.analysis.earlier import UNKNOWN
from meta_harness.errors import MetaHarnessError
from meta_harness.store.ledger import SERVING_RUN_ID
from meta_harness.store.runs import settle_runs
from meta_harness.viewer.candidates import ranked_rows, search_samples
from meta_harness.viewer.history import releases, verdicts
from meta_harness.viewer.paging import Query
from meta_harness.viewer.reader import RANKING_TABLES, Reader
from meta_harness.viewer.rendering import Context

_LEADERS = 10
_RECENT = 5

_RUN_SPEND = """
WITH chosen AS (
    SELECT run_id, last_charge FROM starts
    WHERE iteration = -1 AND run_id <> ? AND run_id = coalesce(?, run_id) ORDER BY at DESC LIMIT 1
)
SELECT chosen.run_id, total(cost_usd), total(input_tokens + output_tokens)
FROM chosen LEFT JOIN charges ON id > last_charge AND charges.run_id = chosen.run_id
GROUP BY chosen.run_id
"""


@dataclass(frozen=True)
class Cost:
    """The latest run, which the budget caps, and all runs together, serving included."""

    run_usd: float
    run_tokens: int
    total_usd: float
    total_tokens: int
    serving_usd: float


def live(reader: Reader, _: Query) -> Context:
    """The runs and the cost, and a stamp that changes when the rest of the overview does."""
    reader = reader.present
    work = settle_runs(reader.workspace.for_reading().layout)
    # With the minute, since a run that falls silent changes no table.
    stamp = f"{reader.stamp('run_events', 'charges')} {time.time() // 60}"
    runs = reader.cached(("runs",), stamp, lambda: reader.analysis.named("notable_runs"))
    return {
        "runs": [run | {"work": work.get(run["run_id"])} for run in runs],
        "cost": _cost(reader, runs[0]["run_id"] if runs else None),
        "stamp": reader.stamp(
            *RANKING_TABLES, "iterations", "proposer_steps", "looks", "verdicts", "release_checks"
        ),
    }


def overview(reader: Reader, query: Query) -> Context:
    context, candidates = live(reader, query), reader.candidates
    ranked = ranked_rows(reader)
    best = next((row for row in ranked if row["feasible"]), None)
    seed = min((row for row in ranked if row["origin"] == "seed"), key=_seed_order, default=None)
    unranked = [row for row in candidates if row["rank"] is None and not row["is_earlier"]]
    left_behind = sum(row["is_earlier"] for row in candidates if not reader.earlier)
    looks = verdicts(reader)
    sealed = _headline([row for row in looks if row["split"] == "test"], best)
    release = next(iter(releases(reader.present)), None)
    return context | {
        "title": "Overview",
        "candidates": candidates,
        "ranked": ranked[:_LEADERS],
        "ranked_count": len(ranked),
        "unranked": unranked[-_RECENT:],
        "unranked_count": len(unranked),
        "left_behind": left_behind,
        "before": reader.find_earlier(reader.last_scope) if left_behind else None,
        "best": best,
        "seed": seed,
        "causes": reader.named("viewer_causes", candidate=best["candidate"]) if best else [],
        "n": search_samples(reader),
        "sealed": sealed,
        "outdated_by": _outdated_by(reader, sealed),
        "verdicts": looks[:_RECENT],
        "verdict_count": len(looks),
        "wear": reader.named("wear", "looks", "verdicts")[0] if looks else None,
        "iterations": reader.iterations[:_RECENT],
        "iteration_count": len(reader.iterations),
        "release": release,
    }


def _seed_order(row: Row) -> tuple[float, int]:
    """With `minimize`, the best seed is the one to match, and not the cheapest."""
    return -row["score"] if row["no_worse"] else 1, row["rank"]


def _headline(looks: list[Row], best: Row | None) -> Row | None:
    """The newest verdict that holds, the leader's if it has one; else what became of the newest look."""
    current = [row for row in looks if row["is_current"]]
    judged = [row for row in current if row["gain"] is not None]
    own = [row for row in judged if best and row["candidate"] == best["candidate"]]
    return next(iter(own or judged or current or looks), None)


def _outdated_by(reader: Reader, look: Row | None) -> str | None:
    if not look or look["is_current"] or look["gain"] is None:
        return None
    if look["is_in_scope"]:
        return f"{look['candidate']} or {look['incumbent']} was edited"
    earlier = reader.earlier or reader.find_earlier(look["scope"])
    return earlier.reason if earlier else UNKNOWN


def _cost(reader: Reader, run_id: str | None) -> Cost:
    """The tables get a run's charges some seconds after the ledger does."""
    paid = {row["run_id"]: (row["usd"], row["tokens"]) for row in reader.named("viewer_paid", "charges")}
    run_id, usd, tokens = _in_ledger(reader.workspace.layout.ledger, run_id) or (run_id, 0, 0)
    paid[run_id] = run = max(paid.get(run_id, (0, 0)), (usd, int(tokens)), key=lambda spent: spent[::-1])
    total_usd, total_tokens = map(sum, zip(*paid.values(), strict=True))
    return Cost(*run, total_usd, total_tokens, paid.get(SERVING_RUN_ID, (0, 0))[0])


def _in_ledger(ledger: Path, run_id: str | None) -> tuple[str, float, float] | None:
    """The id, dollars and tokens of that run, or of the latest."""
    if not ledger.exists():
        return None
    # SQLite makes a file beside one in WAL mode, unless a writer has or it is told that nobody writes.
    is_frozen = not os.access(ledger.parent, os.W_OK) and not Path(f"{ledger}-shm").exists()
    try:
        with closing(
            sqlite3.connect(f"{ledger.as_uri()}?mode=ro&immutable={is_frozen:d}", uri=True)
        ) as connection:
            # A run that is only now making the file has no tables yet.
            ready = connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'starts'").fetchone()
            return connection.execute(_RUN_SPEND, [SERVING_RUN_ID, run_id]).fetchone() if ready else None
    except sqlite3.Error as error:
        raise MetaHarnessError(f"Cannot read the spend from {ledger}: {error}.") from None

"""The Markdown of the artifacts."""

from base64 import b64encode

from meta_harness.analysis.connection import Analysis, Row
from meta_harness.analysis.formatting import SCORE_HEADERS, dollars, percent, score_cells, shortcoming
from meta_harness.analysis.lookup import find_candidate, parent_source
from meta_harness.flows.markdown import fenced, table, text
from meta_harness.proposer.diff import source_diff
from meta_harness.search import Search
from meta_harness.viewer.charts import progress_svg

_LEADERS = 15
_GROUPS = 10


def spend(search: Search) -> str:
    """This run's, against its budget."""
    caps = search.project.config.budget
    tokens = "" if caps.tokens is None else f" and {search.budget.spent_tokens:,} of {caps.tokens:,} tokens"
    return f"{dollars(search.budget.spent_usd)} of {dollars(caps.usd)}{tokens}"


def report(search: Search, board: list[Row]) -> str:
    """From the rows of `leaderboard`, of which there is at least one."""
    leader, totals = board[0], search.results.analysis.named("totals")[0]
    chart = b64encode(progress_svg(search.results.analysis).encode()).decode()
    rows = [score_cells(row) for row in board[:_LEADERS]]
    for cells, row in zip(rows, board, strict=False):
        cells[0] += "" if row["feasible"] else f" ({shortcoming(row)})"
    shown = f"The first {_LEADERS} of {len(board)}, by" if len(board) > _LEADERS else "By"
    groups = search.results.analysis.named("summary_failures", candidate=leader["candidate"])[:_GROUPS]
    failures = [[g["cause"], g["signature"], g["n"], percent(g["share"]), g["sample_ids"][0]] for g in groups]
    return "\n\n".join(
        [
            f"**This run has spent** {text(spend(search))}. All runs: {text(dollars(totals['spent_usd']))}.",
            f"![Score by iteration](data:image/svg+xml;base64,{chart})",
            "### Leaderboard",
            f"{shown} {text(search.project.config.objective.metric)} on {leader['n']} "
            "search samples. The search chose on these, so only the sealed test shows that a gain is real.",
            table(SCORE_HEADERS, rows),
            f"### Failure groups of {text(leader['candidate'])}",
            table(["cause", "signature", "trials", "share", "a sample"], failures) if groups else "None.",
        ]
    )


def hypotheses(analysis: Analysis, proposals: list[Row]) -> str:
    """From rows of `summary_history`."""
    parts = []
    for row in proposals:
        name, parent = row["candidate"], row["parent"]
        found = find_candidate(analysis, name)
        diff = source_diff(parent_source(analysis, found), found["source"], parent or "nothing", name)
        heading, _, lines = diff.partition("\n")
        parts += [
            f"### {text(name)}",
            f"**Hypothesis:** {text(row['hypothesis'], 2000)}",
            f"**Verdict:** {text(verdict(row), 2000)}",
            text(heading),
            fenced(lines, "diff") if lines else "",
        ]
    return "\n\n".join(parts)


def verdict(row: Row) -> str:
    if row["score"] is None:
        return ": ".join(filter(None, [row["status"], row["reason"]]))
    parts = [percent(row["score"])]
    if row["gain"] is not None:
        parts.append(f"{100 * row['gain']:+.1f} points on {row['parent']}")
    if row["fixed"] is not None:
        noise = "beyond" if row["beyond_noise"] else "within"
        parts.append(f"fixed {row['fixed']} and broke {row['broke']}, which is {noise} noise")
    return ", ".join(filter(None, [*parts, shortcoming(row), row["reason"]]))


def sealed(verdicts: list[Row]) -> str:
    """From the rows of `verdicts` for one finalist."""
    rows = [
        [
            *(row["split"], row["n"], percent(row["score"]), percent(row["incumbent_score"])),
            f"{100 * row['gain']:+.1f} ({100 * row['low']:+.1f} to {100 * row['high']:+.1f})",
            ": ".join(filter(None, [row["verdict"], row["veto"]])),
        ]
        for row in verdicts
    ]
    first = verdicts[0]
    headers = ["split", "samples", first["candidate"], first["incumbent"], "gain in points", "verdict"]
    return (
        f"Look {first['look']} at these samples. Each look makes the next stricter.\n\n{table(headers, rows)}"
    )

"""summary.md: what SQL finds in the history, each finding with the samples behind it, in a bounded length."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence

from meta_harness.analysis.connection import Row, named_query
from meta_harness.analysis.formatting import attempt_name, latency, shortcoming
from meta_harness.analysis.views import load_views
from meta_harness.core.config import Config
from meta_harness.core.text import counted
from meta_harness.models.prices import list_price
from meta_harness.proposer.diff import Rows
from meta_harness.proposer.folder.trajectories import EARLIER_DATA, PACKED, TRAJECTORY, ShownTraces

MAX_TOKENS = 4_000
SQL_FIRST_BYTES = 50_000_000
_RECENT = 6
_MOST_UNSOLVED = 20
_UNSOLVED = "select * replace (left(input, 1000) as input) from unsolved order by attempts desc, sample_id"
# These differ from the views of the same name, if there is one.
_MEANINGS = {
    "samples": "A row of the data.",
    "unsolved": "A search sample that no candidate has yet got fully right, with its commonest answer.",
}
_PIECES = re.compile(r"[A-Za-z]{1,5}|\S|\n")


def estimate_tokens(text: str) -> int:
    """Errs high for common tokenizers: digits and signs count one each, and other scripts more."""
    return sum(1 if piece.isascii() else len(piece.encode()) - 1 for piece in _PIECES.findall(text))


def summarize(
    rows: Rows,
    config: Config,
    traces: ShownTraces,
    imported: Sequence[Row] = (),
    speeds: Sequence[Row] | None = None,
) -> str:
    """`rows` reads only what the proposer may see, so what is withheld leaves its section empty."""
    history = rows(named_query("summary_history"), None)
    frontier = rows("select * from frontier order by rank", None)
    page = _Page(traces)
    page.lines += _opening(history, config, traces)
    timed = config.objective.is_timed
    page.section("Frontier", (_standing(row, timed) for row in frontier), 500, "frontier")
    if speeds is not None:
        page.section("Models", _models(config, speeds), 600, "steps")
    dropped = (_dropped(row) for row in history if row["status"] == "dropped")
    page.section(
        "Dropped by the owner: none can be a parent, and do not repeat them", dropped, 500, "candidates"
    )
    if config.proposer.sees_summaries:
        # With no feasible candidate, the best of the rest is the one to learn from.
        best = frontier or rows("select * from leaderboard where rank = 1", None)
        for name in [row["candidate"] for row in best[:1]]:
            groups = rows(named_query("summary_failures"), {"candidate": name})
            page.section(f"Failures of {_clip(name, 40)}", map(page.group, groups), 600, "failure_groups")
            confusions = rows(named_query("summary_confusions"), {"candidate": name})
            page.section("Its repeated mistakes", map(_confusion, confusions), 300, "confusions")
        recent = [row for row in history if row["fixed"] or row["broke"] or row["fault"]][:_RECENT]
        page.section("What recent candidates fixed and broke", map(page.flips, recent), 700, "flips")
        unsolved = rows(_UNSOLVED, None)
        scored = [row["candidate"] for row in history if row["status"] == "evaluated"]
        feedback = _feedback(rows, best, unsolved) if config.proposer.sees_traces else {}
        entries = (_unsolved(row, len(scored), feedback.get(row["sample_id"])) for row in unsolved)
        page.section(_unsolved_title(len(unsolved), scored), entries, 400, "unsolved")
    failed = sum(row["outcome"] == "failed" for row in imported)
    title = f"Imported trajectories ({failed:,} of {len(imported):,} failed; they are in no score)"
    page.section(title, map(_imported, imported), 400, "imported/index.jsonl")
    tried = [row for row in history if row["parent"] or row["iteration"]]
    claims = (_hypothesis(row, brief=number >= _RECENT) for number, row in enumerate(tried))
    page.section("Hypotheses, newest first", claims, MAX_TOKENS, "candidates")
    on_frontier = {row["candidate"] for row in frontier}
    others = [
        row for row in history if not (row["parent"] or row["iteration"] or row["candidate"] in on_frontier)
    ]
    page.section("Other starting points", (_hypothesis(row, brief=True) for row in others), 300, "candidates")
    return "\n".join(page.lines) + "\n"


def describe_tables(rows: Rows, tables: Sequence[str]) -> str:
    """What a row of each table is, and its columns."""
    meanings = {view.name: view.description for view in load_views()} | _MEANINGS
    sizes = rows("select split, count(*) as n from samples group by split order by split desc", None)
    held = " and ".join(f"{row['n']:,} {row['split']} rows" for row in sizes) or "no rows"
    lines = [f"# SQL tables\n\nThe dialect is DuckDB's. `samples` has {held}.\n"]
    for table in tables:
        columns = ", ".join(map(_column, rows(f"describe {table}", None)))
        lines.append(f"- `{table}({columns})`: {meanings[table]}")
    return "\n".join(lines) + "\n"


def _column(row: Row) -> str:
    """Its type is given only where it is a list or a map, which a name does not tell."""
    kind = row["column_type"]
    return f"{row['column_name']}{' MAP' * kind.startswith('MAP')}{'[]' * kind.endswith('[]')}"


class _Page:
    def __init__(self, traces: ShownTraces) -> None:
        self.lines: list[str] = []
        self._traces = traces

    def section(self, title: str, entries: Iterable[str], tokens: int, table: str) -> None:
        """Adds the entries that fit in `tokens`, and in what is left of the page."""
        heading, more = f"\n## {title}\n", f"- … more in the table `{table}`."
        left = (
            min(tokens, MAX_TOKENS - estimate_tokens("\n".join(self.lines)))
            - estimate_tokens(heading + more)
            - 3
        )
        kept: list[str] = []
        for entry in entries:
            if (left := left - estimate_tokens(entry) - 1) < 0:
                kept += [more] if kept else []
                break
            kept.append(entry)
        if kept:
            self.lines += [heading, *kept]

    def group(self, row: Row) -> str:
        signature = f" {_quote(row['signature'], 50)}" if row["signature"] else ""
        first, *others = zip(row["sample_ids"], row["repeats"], strict=True)
        return f"- {row['cause']}{signature}: {row['n']:,} ({row['share']:.1%}). " + " ".join(
            [self._path(row["candidate"], *first), *(attempt_name(*other) for other in others)]
        )

    def flips(self, row: Row) -> str:
        parts = [
            f"{change} {row[change]} ({' '.join(row[f'{change}_ids'])})" if row[change] else f"{change} 0"
            for change in ("fixed", "broke")
            if row["parent"]
        ]
        if fault := row["fault"]:
            where = self._path(row["candidate"], fault["sample_id"], fault["repeat"])
            parts.append(f"{fault['n']} × {fault['cause']} {_quote(fault['signature'], 30)} ({where})")
        return f"- {row['candidate']}{_against(row)}{_coverage(row)}: {'; '.join(parts)}"

    def _path(self, candidate: str, sample_id: str, repeat: int) -> str:
        if candidate not in self._traces.files:
            return attempt_name(sample_id, repeat)
        folder, file = f"candidates/{candidate}/{TRAJECTORY}", self._traces.files[candidate]
        return attempt_name(f"{folder}/{file} {sample_id}" if file else f"{folder}/{sample_id}.jsonl", repeat)


def _opening(history: list[Row], config: Config, traces: ShownTraces) -> Iterator[str]:
    statuses = [row["status"] for row in history]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in sorted(set(statuses)))
    yield f"# Findings\n\nCandidates: {counts or 'none yet'}."
    yield f"The score is {_clip(config.metric_name(), 30)} on the search split, with 95% intervals."
    yield "The search selects on it, so the best scores flatter."
    if config.proposer.sees_summaries and any(row["parent"] for row in history):
        yield "Verdicts are McNemar's test, at 5% each: of many tries, some pass by chance."
    if config.proposer.sees_traces:
        yield from _where_traces_are(traces)
    if "evaluated" in statuses and not any(row["feasible"] for row in history):
        yield "\nNo candidate runs and meets the constraints yet, so the frontier is empty."


def _where_traces_are(traces: ShownTraces) -> Iterator[str]:
    folder, files = f"candidates/NAME/{TRAJECTORY}", list(traces.files.values())
    if traces.size > SQL_FIRST_BYTES:
        yield (
            f"\nThe traces fill {traces.size / 1e6:,.0f} MB, too much to browse. Start with SQL on `trials` "
            f"and `steps` to choose samples, then read those: {folder}/SAMPLE.jsonl."
        )
    else:
        yield f"Read the traces before you conclude: {folder}/SAMPLE.jsonl."
    if count := files.count(PACKED):
        yield (
            f"For {counted(count, 'candidate')}, all samples are in one file, {PACKED}, with `sample_id` on "
            f"each line. `grep -rh SAMPLE {folder}` gives a trace either way."
        )
    if count := files.count(EARLIER_DATA):
        yield (
            f"For {counted(count, 'candidate')} with no score now, {folder}/{EARLIER_DATA} has traces of "
            "present search samples from before the train split grew. They are in no table: `grep` them."
        )


def _clip(text: str, tokens: int) -> str:
    """One line of about this many tokens at most."""
    line = " ".join(text[: tokens * 20].split())
    spent = 0
    for piece in _PIECES.finditer(line):
        if (spent := spent + estimate_tokens(piece[0])) > tokens:
            return line[: piece.start()].rstrip() + "…"
    return line + "…" * (len(text) > tokens * 20)


def _quote(text: str | None, tokens: int) -> str:
    """Line breaks are escaped and not dropped: a parser that is written from this must expect them."""
    if text is None:
        return "nothing"
    return f'"{_clip(json.dumps(text[: tokens * 20 + 1], ensure_ascii=False)[1:-1], tokens)}"'


def _against(row: Row) -> str:
    return f" (from {row['parent']})" if row["parent"] else ""


def _coverage(row: Row) -> str:
    """Says so if its flips and faults were counted on only a part of the search split."""
    if row["score"] is not None and (row["gain"] is not None or not row["parent"]):
        return ""
    who = "it" if row["score"] is None else "its parent"
    counted = f"the {row['compared']:,} samples that both ran" if row["compared"] else "the samples that ran"
    return f", incomplete as {who} has no full score, so only on {counted}"


def _models(config: Config, speeds: Sequence[Row]) -> Iterator[str]:
    measured = {row["model"]: row for row in speeds}
    for table, model in config.all_models().items():
        price, row = list_price(model), measured.get(table)
        cost = "no known price, so do not call it" if price is None else "free"
        if price and any(price):
            cost = f"${price[0]:.4g} a million tokens in and ${price[1]:.4g} out"
        speed = "not timed yet"
        if row:
            speed = f"a call takes {row['p50_s']:.2f} s (p95 {row['p95_s']:.2f})"
            speed += f" for {row['output_tokens']:,.0f} tokens out"
        yield f"- {_clip(model.name, 30)} ({table}): {cost}; {speed}"


def _price(row: Row) -> str:
    return f", ${1000 * row['cost_usd']:.3g} a 1,000" if row["cost_usd"] else ""


def _standing(row: Row, timed: bool) -> str:
    interval = f" ({row['low']:.3f} to {row['high']:.3f})" if row["low"] is not None else ""
    cost = f"{row['n']:,} samples, {row['tokens']:,.0f} tokens each{_price(row)}"
    cost += " (it calls no model)" * (row["calls"] == 0)
    cost += f", {latency(row)} at p50, p95" * timed + ", no worse" * row["no_worse"]
    return f"- {row['candidate']}: {row['score']:.3f}{interval} on {cost}"


def _dropped(row: Row) -> str:
    return f"- {row['candidate']}: {_clip(row['reason'] or 'no reason given', 150)}"


def _confusion(row: Row) -> str:
    mistake = f"{_quote(row['target'], 20)} taken for {_quote(row['prediction'], 20)}"
    return f"- {mistake}: {row['n']} ({row['sample_id']})"


def _unsolved_title(samples: int, scored: Sequence[str]) -> str:
    if len(scored) == 1:
        return f"Samples that {_clip(scored[0], 40)}, the only candidate scored so far, fails ({samples:,})"
    return f"Samples that no candidate has yet got fully right ({samples:,}; {len(scored):,} scored so far)"


def _feedback(rows: Rows, best: Sequence[Row], unsolved: Sequence[Row]) -> dict[str, str]:
    """What the scorer said of the best candidate's answers, for as many samples as a section can hold."""
    if not (best and unsolved):
        return {}
    ids = [row["sample_id"] for row in unsolved[:_MOST_UNSOLVED]]
    found = rows(named_query("summary_feedback"), {"candidate": best[0]["candidate"], "sample_ids": ids})
    return {row["sample_id"]: row["feedback"] for row in found}


def _unsolved(row: Row, candidates: int, feedback: str | None) -> str:
    opening = f"- {row['sample_id']} {_quote(row['input'], 35)}"
    wants, gets = _quote(row["target"], 20), _quote(row["prediction"], 20)
    # Long answers often begin alike, and are cut before they differ.
    if feedback and wants.endswith('…"'):
        return f"{opening}: the scorer says {_quote(feedback, 40)}"
    return f"{opening}: wants {wants}, {'mostly ' * (candidates > 1)}gets {gets}"


def _imported(row: Row) -> str:
    error = f" ({_quote(row['error'], 20)})" if "error" in row else ""
    about = _quote(row.get("input", row.get("task")), 30)
    return f"- {row['outcome']}{error}: {about} imported/{row['import_id']}.jsonl"


def _hypothesis(row: Row, *, brief: bool) -> str:
    claim = f" {_quote(row['hypothesis'], 20 if brief else 70)}" if row["hypothesis"] else ""
    return f"- {row['candidate']}{'' if brief else _against(row)}:{claim} -> {_verdict(row, brief)}"


def _verdict(row: Row, brief: bool) -> str:
    reason = _clip(row["reason"] or "", 15 if brief else 60)
    if row["status"] == "rejected":
        return f"rejected: {reason}"
    if row["status"] == "eliminated":
        return "eliminated early, so it has no score" + ("" if brief else f": {reason}")
    if row["status"] == "dropped":
        return "dropped by the owner"
    if row["status"] == "stale":
        return "built on an earlier state of the app, so it has no score and cannot be a parent"
    if row["status"] == "pending":
        return "no score: it did not lead before the task changed" if reason else "not fully evaluated yet"
    parts = [f"{row['score']:.3f}" + (f" ({row['gain']:+.3f})" if row["gain"] is not None else "")]
    if not brief or row["gain"] is None:
        parts.append(
            f"{row['tokens']:,.0f} tokens"
            + (f" ({row['extra_tokens']:+,.0f})" if row["extra_tokens"] else "")
            + _price(row)
        )
    if reason:
        parts.append("no effect" if brief else reason)
    elif row["gain"] is not None and (row["fixed"] or row["broke"]):
        direction = "more" if row["fixed"] > row["broke"] else "fewer"
        parts.append(
            f"gets {direction} samples right, beyond noise" if row["beyond_noise"] else "within noise"
        )
    if problem := shortcoming(row):
        parts.append(problem)
    return ", ".join(parts)

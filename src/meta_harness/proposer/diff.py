"""How two candidates differ: in logic, apart from formatting, and in behaviour on the search split."""

import difflib
from collections.abc import Callable
from itertools import takewhile, zip_longest
from operator import eq

from meta_harness.analysis.connection import Parameters, Row, named_query
from meta_harness.errors import RequestError
from meta_harness.proposer import syntax

Rows = Callable[[str, Parameters], list[Row]]
"""Runs a query, such as `Analysis.rows` or `ProposerContext.sql`."""

_IDS_SHOWN = 12
_EXCERPT_CHARS = 400
_LEAD_CHARS = 100


def edit_size(before: list[str], after: list[str]) -> int:
    """Lines added, removed or rewritten. A rewritten line counts once."""
    edits = difflib.SequenceMatcher(None, before, after).get_opcodes()
    return sum(
        max(old_end - old, new_end - new) for tag, old, old_end, new, new_end in edits if tag != "equal"
    )


def source_diff(before: str, after: str, before_name: str = "before", after_name: str = "after") -> str:
    """A unified diff of the logic alone, with a count of what else changed."""
    if before == after:
        return "The sources are identical."
    try:
        old, new = syntax.logic(before), syntax.logic(after)
        renamed = syntax.canonical(before) == syntax.canonical(after)
    except RequestError as error:
        old, new = (source.splitlines()[: syntax.MAX_STATEMENTS] for source in (before, after))
        heading = f"Compared as text, since one source cannot be parsed. {error}"
    else:
        if old == new:
            return "Logic: unchanged. Only comments, docstrings or layout differ."
        lines = edit_size(*(source.splitlines()[: syntax.MAX_STATEMENTS] for source in (before, after)))
        heading = (
            "Logic: unchanged but for names."
            if renamed
            else f"Logic: {edit_size(old, new)} lines changed, shown in a standard layout "
            f"({lines} lines as written, with comments and formatting)."
        )
    return "\n".join([heading, *difflib.unified_diff(old, new, before_name, after_name, lineterm="")])


def find_candidate(rows: Rows, name: str) -> Row:
    """The candidate's row. Raises RequestError if there is none."""
    found = rows(
        "select candidate, parent, source, parent_ref, parent_source from candidates where candidate = ?",
        [name],
    )
    if not found:
        raise RequestError(f"There is no candidate {name!r}. The table `candidates` lists them.")
    return found[0]


def compare(rows: Rows, candidate: str, other: str | None = None) -> str:
    """Both diffs of `candidate` against `other`, or the parent's version that it was made from.

    Raises RequestError for a wrong name.
    """
    after = find_candidate(rows, candidate)
    if not (other or after["parent"]):
        raise RequestError(f"{candidate} has no parent. Name a second candidate to compare it with.")
    name, ref = other or after["parent"], other or after["parent_ref"]
    before = find_candidate(rows, name)["source"] if ref == name else after["parent_source"]
    return f"{source_diff(before, after['source'], name, candidate)}\n\n{behavior_diff(rows, candidate, ref)}"


def behavior_diff(rows: Rows, candidate: str, other: str) -> str:
    """What `candidate` fixed and broke against `other`, on the search trials that both have.

    `other` may be `NAME@VERSION`, as in `earlier_trials`.
    """
    names = {"candidate": candidate, "other": other}
    pairs = rows(named_query("diff_samples"), names)
    if not pairs:
        return "Behaviour: there are no search trials of both to compare."
    before, after = (sum(pair[key] for pair in pairs) / len(pairs) for key in ("other_tokens", "tokens"))
    lines = [
        f"Behaviour of {candidate} against {other.partition('@')[0]}, on {len(pairs):,} search samples:",
        f"tokens a sample: {before:,.0f} -> {after:,.0f} ({after - before:+,.0f})",
    ]
    exemplars = []
    for change in ("fixed", "broke"):
        flipped = [pair for pair in pairs if pair["change"] == change]
        ids = " ".join(pair["sample_id"] for pair in flipped[:_IDS_SHOWN])
        lines.append(f"{change}: {len(flipped)} {ids}{' …' if flipped[_IDS_SHOWN:] else ''}".rstrip())
        exemplars += flipped[:1]
    differing = [pair for pair in pairs if not pair["same_behavior"]]
    if not differing:
        lines.append("No effect: every model request and every answer is the same.")
    for pair in exemplars or differing[:1]:
        lines += ["", *_exemplar(rows, names, pair)]
    return "\n".join(lines)


def _exemplar(rows: Rows, names: dict[str, str], pair: Row) -> list[str]:
    lines = [
        f"Sample {pair['sample_id']} ({pair['change'] or 'same score'}): {_excerpt(pair['input'])}",
        f"target {_excerpt(pair['target'])}; "
        f"answer {_excerpt(pair['other_prediction'])} -> {_excerpt(pair['prediction'])}",
    ]
    steps = rows(
        named_query("diff_steps"), names | {"sample_id": pair["sample_id"], "repeat": pair["repeat"]}
    )
    before, after = (
        [step for step in steps if step["candidate"] == names[key]] for key in ("other", "candidate")
    )
    absent = {"kind": "no step", "input": None, "output": None}
    for number, (old, new) in enumerate(zip_longest(before, after, fillvalue=absent)):
        for field in ("kind", "input", "output", "detail"):
            if old.get(field) != new.get(field):
                shared = sum(takewhile(bool, map(eq, old[field] or "", new[field] or "")))
                start = max(0, shared - _LEAD_CHARS)
                return [
                    *lines,
                    f"first difference: step {number} ({new['kind']}), {field}",
                    f"- {_excerpt(old[field], start)}",
                    f"+ {_excerpt(new[field], start)}",
                ]
    return [*lines, "Their steps are the same."]


def _excerpt(text: str | None, start: int = 0) -> str:
    if text is None:
        return "none"
    end = start + _EXCERPT_CHARS
    return f"{'…' if start else ''}{text[start:end]!r}{'…' if len(text) > end else ''}"

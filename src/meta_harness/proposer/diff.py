"""How two candidates differ: in logic, apart from formatting, and in behaviour on the search split."""

import difflib
from collections import Counter
from collections.abc import Callable
from itertools import takewhile, zip_longest
from operator import eq

from meta_harness.analysis.connection import Parameters, Row, named_query
from meta_harness.core.text import counted
from meta_harness.errors import RequestError
from meta_harness.proposer import syntax
from meta_harness.records import HARNESS_FILE, Tree

Rows = Callable[[str, Parameters], list[Row]]
"""Runs a query, such as `Analysis.rows` or `ProposerContext.sql`."""

_MOST_ALIGNED_LINES = 10_000
_FILES_SHOWN = 50
_IDS_SHOWN = 12
_EXCERPT_CHARS = 400
_LEAD_CHARS = 100


def edit_size(before: list[str], after: list[str]) -> int:
    """Lines added, removed or rewritten. A rewritten line counts once."""
    if max(len(before), len(after)) > _MOST_ALIGNED_LINES:
        # Aligning takes quadratic time, so order is ignored.
        old_lines, new_lines = Counter(before), Counter(after)
        return max((old_lines - new_lines).total(), (new_lines - old_lines).total(), before != after)
    edits = difflib.SequenceMatcher(None, before, after).get_opcodes()
    return sum(
        max(old_end - old, new_end - new) for tag, old, old_end, new, new_end in edits if tag != "equal"
    )


def tree_diff(
    before: Tree, after: Tree, before_name: str = "before", after_name: str = "after", *, is_app: bool = False
) -> str:
    """A heading line, then a diff of each file that differs: of its logic if it is a harness's Python.

    An app's is compared as written, since its libraries may send docstrings and names to the model.
    """
    if not is_app and {*before.files, *after.files} <= {HARNESS_FILE}:
        return source_diff(before.source, after.source, before_name, after_name)
    if not (paths := after.differences(before)):
        return "The files are identical."
    parts = [f"Files that differ: {len(paths):,}."]
    for path in paths[:_FILES_SHOWN]:
        names = f"{before_name}/{path}", f"{after_name}/{path}"
        old, new = (tree.text(path) if path in tree.files else "" for tree in (before, after))
        part = f"{path}: {after.describe_change(before, path)}."
        if old is None or new is None:
            part += " It is binary."
        elif old != new and path in after.files:
            by_logic = path.endswith(".py") and not is_app
            part += f" {source_diff(old, new, *names)}" if by_logic else _text_diff(old, new, *names)
        parts.append(part)
    if rest := paths[_FILES_SHOWN:]:
        parts.append(f"{len(rest):,} more are not shown, from {rest[0]} on.")
    return "\n\n".join(parts)


def _text_diff(before: str, after: str, before_name: str, after_name: str) -> str:
    old, new = before.split("\n"), after.split("\n")
    # A long file's common start and end are cut first, so that a small change in it is quick and shown.
    start = max(0, sum(takewhile(bool, map(eq, old, new))) - 3)
    end = max(0, sum(takewhile(bool, map(eq, reversed(old[start:]), reversed(new[start:])))) - 3)
    old, new = (lines[start : len(lines) - end] for lines in (old, new))
    if max(len(old), len(new)) > syntax.MAX_STATEMENTS:
        return f" {counted(edit_size(old, new), 'line')} changed, across too much of it to show."
    skipped = [""] * start
    lines = difflib.unified_diff(skipped + old, skipped + new, before_name, after_name, lineterm="")
    return "".join(f"\n{line}" for line in lines)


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
            else f"Logic: {counted(edit_size(old, new), 'line')} changed, shown in a standard layout "
            f"({counted(lines, 'line')} as written, with comments and formatting)."
        )
    return "\n".join([heading, *difflib.unified_diff(old, new, before_name, after_name, lineterm="")])


def find_candidate(rows: Rows, name: str) -> Row:
    """The candidate's row. Raises RequestError if there is none."""
    found = rows(
        "select parent, version, parent_ref, parent_version from candidates where candidate = ?", [name]
    )
    if not found:
        raise RequestError(f"There is no candidate {name!r}. The table `candidates` lists them.")
    return found[0]


def compare(
    rows: Rows,
    tree_of: Callable[[str], Tree],
    candidate: str,
    other: str | None = None,
    *,
    is_app: bool = False,
) -> str:
    """Both diffs of `candidate` against `other`, or the parent's version that it was made from.

    `tree_of` gives a version's files. Raises RequestError for a wrong name.
    """
    after = find_candidate(rows, candidate)
    if not (other or after["parent"]):
        raise RequestError(f"{candidate} has no parent. Name a second candidate to compare it with.")
    name, ref = other or after["parent"], other or after["parent_ref"]
    before = find_candidate(rows, name)["version"] if ref == name else after["parent_version"]
    files = tree_diff(tree_of(before), tree_of(after["version"]), name, candidate, is_app=is_app)
    return f"{files}\n\n{behavior_diff(rows, candidate, ref)}"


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

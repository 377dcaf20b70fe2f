"""What a reviewer is told of a change to an app, in Markdown that also reads as plain text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from meta_harness.analysis.connection import Analysis, Row
from meta_harness.analysis.formatting import dollars, percent, points, terms_of_verdict
from meta_harness.analysis.lookup import find_candidate, require_accepted, trees_by_version
from meta_harness.core.text import some
from meta_harness.errors import InputError
from meta_harness.evaluation.project import Project
from meta_harness.records import Tree

_MOST_FILES, _MOST_SAMPLES, _MOST_VERDICTS = 40, 5, 5
_HYPOTHESIS_CHARS = 2000
# A git host ignores code spans in a commit's message, and acts on `fixes #1`, an issue's address, `@name` and
# `[skip ci]` wherever they stand, as a CI log does on `##[error]`. An invisible word joiner stops that.
_ACTED_ON = re.compile(
    r"(?<=#)(?=[\d[])|(?<=gh-)(?=\d)|(?<=:)(?=//)|(?<=\W@)|(?<=^@)|(?<=\[)(?=(?:skip|no|ci|actions)[ _-])",
    re.IGNORECASE,
)


def quoted(value: object, limit: int = 100) -> str:
    """Text from a model or from data as a code span on one line, where it can be nothing but text."""
    line = " ".join("".join(c if c.isprintable() else " " for c in str(value or "")[: 4 * limit]).split())
    line = _ACTED_ON.sub("\u2060", line if len(line) <= limit else line[:limit] + "…")
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    padding = " " * ("`" in line)
    return f"{fence}{padding}{line}{padding}{fence}" if line else "nothing"


def some_paths(paths: Sequence[str]) -> str:
    return some(paths, show=quoted)


def sample_paragraphs(pairs: Sequence[Row]) -> list[str]:
    """From the query `diff_samples`, which has only search samples."""
    paragraphs = []
    for change, title in (("fixed", "Fixed"), ("broke", "Broken")):
        rows = [row for row in pairs if row["change"] == change]
        lines = [
            f"- {row['sample_id']}: {quoted(row['input'])}, expected {quoted(row['target'], 60)}, "
            f"was {quoted(row['other_prediction'], 60)}, now {quoted(row['prediction'], 60)}"
            for row in rows[:_MOST_SAMPLES]
        ]
        lines += [f"- and {len(rows) - len(lines):,} more"] * (len(rows) > len(lines))
        paragraphs.append("\n".join([f"{title}: {len(rows):,} of {len(pairs):,} search samples", *lines]))
    return paragraphs


@dataclass(frozen=True)
class Descent:
    """A candidate, and the state of the app that it was made from."""

    steps: list[Row]
    """The rows of the query `descent`: the baseline first, the candidate last."""
    baseline_tree: Tree
    tree: Tree


def find_descent(project: Project, analysis: Analysis, name: str) -> Descent:
    if not project.config.app:
        raise InputError(
            f"This workspace has no [app] to patch. `export harness {name} OUT` writes a harness out, and "
            f"`diff {name}` shows its changes."
        )
    row = find_candidate(analysis, name)
    require_accepted(row)
    steps = analysis.named("descent", serial=row["serial"])
    if steps[0]["origin"] != "seed":
        raise InputError(f"`{name}` descends from no baseline, so it has no changes of its own to export.")
    tree_of = trees_by_version(analysis, project.for_reading().layout)
    return Descent(steps, tree_of(steps[0]["version"]), tree_of(row["version"]))


def commit_message(project: Project, analysis: Analysis, descent: Descent, drift: Sequence[str]) -> str:
    """`drift` holds the files in which the commit's parent is not what the candidate was scored with."""
    own, tree, before = descent.steps[-1], descent.tree, descent.baseline_tree
    paths = tree.differences(before)
    files = [f"- {quoted(path, 200)}: {tree.describe_change(before, path)}" for path in paths[:_MOST_FILES]]
    files += [f"- and {len(paths) - len(files):,} more files"] * (len(paths) > len(files))
    reasons = [
        f"- {quoted(step['candidate'])}: {quoted(step['hypothesis'], _HYPOTHESIS_CHARS)}"
        for step in descent.steps[1:]
    ]
    paragraphs = [
        f"Apply {own['candidate']}",
        "\n".join(["What changed:", *files]),
        "\n".join(["Why, in the proposer's words:", *reasons]),
        _verdicts(project, analysis, descent),
        *_search_results(project, analysis, descent),
        *[f"These figures are from before other changes to {some_paths(drift)}."] * bool(drift),
        f"Made by meta-harness from version {descent.steps[0]['version']} of the app.",
    ]
    return "\n\n".join(paragraphs) + "\n"


def _verdicts(project: Project, analysis: Analysis, descent: Descent) -> str:
    own, lines = descent.steps[-1], []
    rows = analysis.named("version_verdicts", candidate=own["candidate"], version=own["version"])
    for row in rows[:_MOST_VERDICTS]:
        is_other_base = row["is_own"] and row["incumbent_version"] != descent.steps[0]["version"]
        remarks = [
            f"Vetoed: {quoted(row['veto'], 300)}." if row["veto"] else "",
            f"Judged {terms_of_verdict(row)}." if row["margin"] else "",
            f"About {row['samples_needed']:,} samples would settle it." if row["samples_needed"] else "",
            "" if row["is_own"] else "That was an earlier version of this change.",
            "That is not the version that this change starts from." if is_other_base else "",
            "" if row["is_in_scope"] else "The data or settings have changed since.",
        ]
        line = (
            f"- {row['verdict']}, against {quoted(row['incumbent'])} in look {row['look']}: "
            f"{quoted(project.config.metric_name(row['metric']))} "
            f"from {percent(row['incumbent_score'])} to {percent(row['score'])} on "
            f"{row['n']:,} test samples, {points(row['gain'], row['low'], row['high'])}."
        )
        lines.append(" ".join(filter(None, [line, *remarks])))
    if not lines:
        return "Sealed verdict: none. It has not been tested, so a gain on the search split may be chance."
    return "\n".join(["Sealed verdict:" + " none for this version." * (not rows[0]["is_own"]), *lines])


def _search_results(project: Project, analysis: Analysis, descent: Descent) -> list[str]:
    names = descent.steps[0]["ref"], descent.steps[-1]["ref"]
    scores = {row["candidate"]: row for row in analysis.named("score_and_cost", candidates=list(names))}
    spent = f"All work in the workspace so far cost {dollars(analysis.named('totals')[0]['spent_usd'])}."
    if len(scores) < len(names):
        return [
            "Search split: it and its baseline do not both have a score under the present data and model, "
            "so no samples are listed as fixed or broken.",
            f"Cost: {spent}",
        ]
    old, new = (scores[name] for name in names)
    return [
        f"Search split: {quoted(project.config.metric_name())} from {percent(old['score'])} to "
        f"{percent(new['score'])}. The search chose on these samples, so this is biased upward."
        + " It breaks a constraint, or does not run."
        * new["is_infeasible"],
        f"Cost: from {dollars(1000 * old['cost_usd'])} to {dollars(1000 * new['cost_usd'])} for 1,000 "
        f"samples, and from {old['tokens']:,.0f} to {new['tokens']:,.0f} tokens a sample. {spent}",
        *sample_paragraphs(analysis.named("diff_samples", candidate=names[1], other=names[0])),
    ]

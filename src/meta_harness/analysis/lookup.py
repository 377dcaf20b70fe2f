"""Finds one candidate or one trajectory by what a user typed."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from functools import cache

from meta_harness.analysis.connection import Analysis, Row
from meta_harness.errors import InputError
from meta_harness.records import Tree
from meta_harness.store.layout import Layout
from meta_harness.store.trees import Trees


class NotFoundError(InputError):
    """What was asked for is well formed, but names nothing that may be shown."""


class NoCandidateError(NotFoundError):
    """`likely` has the names nearest to `name`."""

    name: str
    likely: list[str]


def find_candidate(analysis: Analysis, name: str) -> Row:
    """Its current version. Raises NotFoundError with the nearest names."""
    rows = analysis.rows("from versions where is_current and candidate = ?", [name])
    if not rows:
        names = [
            row["candidate"] for row in analysis.rows("select distinct candidate from versions order by 1")
        ]
        likely = get_close_matches(name, names) or names[:10]
        hint = f"Try {', '.join(likely)}." if likely else "Run `search` or `eval` first."
        error = NoCandidateError(f"There is no candidate `{name}`. {hint}")
        error.name, error.likely = name, likely
        raise error
    return rows[0]


def require_accepted(version: Row) -> None:
    """Raises InputError for a row of `versions` that failed the checks."""
    if version["rejection"]:
        raise InputError(f"`{version['candidate']}` was rejected: {version['rejection']}")


def stored_trees(analysis: Analysis, layout: Layout) -> Trees:
    """Gives the files of any row of `versions`."""
    return Trees(layout, lambda: analysis.rows("from stored('trees')"))


def trees_by_version(analysis: Analysis, layout: Layout) -> Callable[[str | None], Tree]:
    """A function from a stored version to its files. None gives an empty tree."""
    trees = stored_trees(analysis, layout)

    @cache
    def sources() -> dict[str, str]:
        return {
            row["version"]: row["source"] for row in analysis.rows("select version, source from versions")
        }

    return cache(lambda version: trees.get(version, sources()[version]) if version else Tree())


def parent_version(analysis: Analysis, version: Row) -> str | None:
    """The version that a row of `versions` was made from."""
    rows = analysis.rows("select parent_version from parents where serial = ?", [version["serial"]])
    return rows[0]["parent_version"] if rows else None


def family(candidates: Iterable[Row]) -> list[str]:
    """Their names and their parents'."""
    return [name for row in candidates for name in (row["candidate"], row["parent"]) if name]


def find_trajectory(
    analysis: Analysis, candidate: str, sample: str | None, repeat: int = 0, *, sealed: bool = True
) -> Row:
    """A trial with its `steps`. `sample` may be the start of an id; None takes the worst search trial.

    Without `sealed`, a sample of a sealed split reads as absent.
    """
    trials = analysis.named("trial", candidate=candidate, sample=sample or None, repeat=repeat, sealed=sealed)
    if not trials:
        find_candidate(analysis, candidate)
        raise NotFoundError(
            f"{candidate} has no trial{f' of sample `{sample}`' if sample else ''}"
            f"{f' with repeat {repeat}' if repeat else ''}. `show {candidate}` lists samples that it failed."
            if sealed
            else f"{candidate} has no such trial on the search split. "
            "Sealed splits are not served; `meta-harness trace` shows them."
        )
    if sample and trials[0]["sample_id"] != sample and len(trials) > 1:
        raise InputError(f"Several samples start with `{sample}`. Give more of the id.")
    trial = trials[0]
    key = {
        "candidate": trial["candidate"],
        "sample_id": trial["sample_id"],
        "trial_id": trial.pop("trial_id"),
    }
    return {**trial, "steps": analysis.named("trajectory", **key)}


def with_pass_k(analysis: Analysis, rows: list[Row]) -> list[Row]:
    """Where there are repeats, adds `pass_k` over all of them. A row without a `split` is of the search."""
    if analysis.rows("select repeats() as k")[0]["k"] == 1:
        return rows
    values = {(row["candidate"], row["split"]): row["pass_k"] for row in analysis.named("pass_all")}
    return [row | {"pass_k": values.get((row["candidate"], row.get("split", "search")))} for row in rows]

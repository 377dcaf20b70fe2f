"""The checks that only read a proposal's source."""

from collections.abc import Mapping
from contextlib import suppress

from meta_harness.core.config.search import LimitsConfig
from meta_harness.errors import RequestError
from meta_harness.proposer import syntax
from meta_harness.proposer.checks.imports import import_problems
from meta_harness.proposer.checks.leakage import Leakage
from meta_harness.proposer.diff import edit_size

EDIT_TOLERANCE = 2


def source_problems(
    source: str,
    parent: str | None,
    *,
    shown: Mapping[str, str],
    unshown: Mapping[str, str],
    limits: LimitsConfig,
    leakage: Leakage,
) -> list[str]:
    """`shown` and `unshown` map earlier candidates to their sources; messages name only the former."""
    try:
        tree = syntax.parse(source, python=limits.python)
        canonical, logic = syntax.canonical(source), syntax.logic(source)
    except RequestError as error:
        return [f"harness.py: {error}"]
    return [
        *import_problems(tree, limits),
        *leakage.problems(source, tree, shown[parent] if parent else ""),
        *_repetition(canonical, parent, shown, unshown),
        *_size(logic, parent, shown, limits.max_edit_lines),
    ]


def _repetition(
    canonical: str, parent: str | None, shown: Mapping[str, str], unshown: Mapping[str, str]
) -> list[str]:
    same = []
    for name, source in {**shown, **unshown}.items():
        with suppress(RequestError):
            if syntax.canonical(source, screened=True) == canonical:
                same.append(name)
    if parent in same:
        return [
            f"No change in logic: it differs from its parent {parent} at most in comments, docstrings, "
            "whitespace or names. Change what it does."
        ]
    return [
        f"It is a duplicate of {name if name in shown else 'an earlier candidate'}, apart from comments, "
        "whitespace and names. Try another idea."
        for name in same[:1]
    ]


def _size(logic: list[str], parent: str | None, shown: Mapping[str, str], limit: int) -> list[str]:
    """With no parent the nearest candidate stands in, so that naming none does not lift the limit."""
    sizes = [] if parent else [len(logic)]
    for name in [parent] if parent else shown:
        if sizes and min(sizes) <= EDIT_TOLERANCE * limit:
            break
        with suppress(RequestError):
            sizes.append(edit_size(syntax.logic(shown[name], screened=True), logic))
    if (size := min(sizes, default=len(logic))) <= EDIT_TOLERANCE * limit:
        return []
    return [
        f"The edit is too large: {size} lines of logic against {parent or 'the nearest candidate'}, where "
        f"max_edit_lines is {limit}. Test one smaller change, or name a closer parent."
    ]

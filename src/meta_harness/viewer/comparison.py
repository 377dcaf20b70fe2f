"""Any two candidates side by side, on the search samples that both have finished."""

import math

from meta_harness.analysis.connection import Analysis, Row, named_query
from meta_harness.analysis.formatting import COST_NAMES
from meta_harness.analysis.lookup import trees_by_version
from meta_harness.core.config.search import ObjectiveConfig
from meta_harness.evaluation.costs import compare_costs, judge, load_costs, measure
from meta_harness.evaluation.statistics import ALPHA
from meta_harness.viewer import source
from meta_harness.viewer.paging import Paging, Query
from meta_harness.viewer.reader import Reader
from meta_harness.viewer.rendering import Context

_CHANGES = ("fixed", "broke")
# A bootstrap of fewer samples gives an interval that is far too narrow.
_FEWEST_FOR_COST_INTERVALS = 10


def compare(reader: Reader, query: Query) -> Context:
    """By default `candidate` is the leader, and `other` its parent, or else the best of the rest."""
    standings = {row["candidate"]: row for row in reader.candidates}
    context: Context = {"title": "Compare", "asked": query, "candidates": reader.candidates, "sides": None}
    for given in filter(None, map(query.get, ("candidate", "other"))):
        reader.version(given)
    name = query.get("candidate") or next((each for each in standings if each != query.get("other")), None)
    rivals = [standings[name]["parent"], *standings] if name in standings else []
    other = query.get("other") or next((each for each in rivals if each in standings and each != name), None)
    context["names"] = [name, other]
    if not (name and other and name != other and {name, other} <= standings.keys()):
        return context
    analysis, pair = reader.analysis, [name, other]
    tree_of = trees_by_version(analysis, reader.workspace.for_reading().layout)
    own_tree, other_tree = (tree_of(reader.version(each)["version"]) for each in pair)
    with analysis.snapshot("stored_trials", candidate=pair):
        context |= _paired(analysis, reader.workspace.config.objective, pair)
        context["flips"] = [_flips(analysis, pair, change, Paging(query, change)) for change in _CHANGES]
    return context | {
        "title": f"{name} against {other}",
        "sides": [standings[each] for each in pair],
        "verdict": next(iter(analysis.named("viewer_pair_verdict", names=pair)), None),
        "files": source.Files(own_tree, other_tree, query),
    }


def _paired(analysis: Analysis, objective: ObjectiveConfig, names: list[str]) -> Context:
    """The comparison that `gate` makes."""
    samples = analysis.named("viewer_shared_samples", names=names)
    ids, shared = [row["sample_id"] for row in samples], [row["is_shared"] for row in samples]
    context: Context = {"n": len(samples), "shared": sum(shared)}
    if not any(shared):
        return context
    measured = measure(analysis, objective, names, "search", ids)
    own, other = (measured[name].only(shared) for name in names)
    change, judged_cost = judge(objective, own, other, ALPHA)
    costs = []
    for metric, title in COST_NAMES.items():
        loaded = load_costs(analysis, names, "search", metric, ids)
        mine, theirs = (loaded[name].only(shared) for name in names)
        # Trials of format 1 have no latency, and those of a free model no price.
        if math.isfinite(total := mine.value + theirs.value) and total:
            is_judged = judged_cost and judged_cost.cost_metric == metric
            costs.append((title, judged_cost if is_judged else compare_costs(mine, theirs, ALPHA)))
    return context | {
        "scores": [own.terms.value, other.terms.value],
        "change": change,
        "costs": costs,
        "has_cost_intervals": sum(shared) >= _FEWEST_FOR_COST_INTERVALS,
    }


def _flips(analysis: Analysis, names: list[str], change: str, paging: Paging) -> tuple[Paging, list[Row]]:
    """As the `diff` command counts them."""
    rows = analysis.rows(
        f"with compared as ({named_query('diff_samples')})\n{named_query('viewer_pair_flips')}",
        {
            "candidate": names[0],
            "other": names[1],
            "change": change,
            "size": paging.size,
            "skip": paging.skip,
        },
    )
    return paging.of(rows[0]["total"] if rows else 0), rows

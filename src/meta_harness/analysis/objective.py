"""Refuses an `[objective]` that names a metric which nothing measures."""

from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path

from meta_harness.analysis.connection import Analysis
from meta_harness.core.config.search import ObjectiveConfig
from meta_harness.errors import InputError

_COSTS = ("tokens", "cost_usd", "calls")


def check_objective(objective: ObjectiveConfig, known: Collection[str]) -> None:
    for metric in _named(objective):
        if metric not in known:
            likely = get_close_matches(metric, known, n=5) or sorted(m for m in known if ":" not in m)
            raise InputError(f"[objective] names no known metric: `{metric}`. Try {', '.join(likely)}.")
    if objective.metric in _COSTS:
        raise InputError(f"[objective] metric is maximized; bound `{objective.metric}` in a constraint.")


def check_measured(objective: ObjectiveConfig, catalog: Path) -> None:
    """A scorer's own metrics are known only from its trials, which may all be stored already."""
    if set(_named(objective)) <= {"accuracy", *_COSTS}:
        return
    with Analysis(catalog) as analysis:
        [row] = analysis.rows(
            "select flatten(list(distinct map_keys(metrics))) as metrics from trials "
            "where status = 'ok' and split <> 'train'"
        )
    if row["metrics"] is not None:
        check_objective(objective, {"accuracy", *_COSTS, *row["metrics"]})


def _named(objective: ObjectiveConfig) -> list[str]:
    return [objective.metric, *(constraint.metric for constraint in objective.constraints)]

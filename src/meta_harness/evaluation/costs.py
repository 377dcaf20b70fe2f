"""Paired comparisons of dollars, tokens and latency, and the verdict "cheaper and no worse"."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from meta_harness.analysis.connection import Analysis, named_query
from meta_harness.core.config.search import LATENCY_QUANTILES, ObjectiveConfig
from meta_harness.evaluation.statistics import Array, Comparison, Terms, compare, compare_within, load_terms

WORTH_SAVING = 0.02
"""A smaller share of a rival's cost counts as no saving."""
_DRAWS = 1000
_DRAWS_IN_TAIL = 10
_CELLS_AT_ONCE = 2_000_000


@dataclass(frozen=True)
class Costs:
    """One cost metric of a candidate. `values` has a row a sample and a column a repeat."""

    metric: str
    values: Array
    datasets: NDArray[np.intp]
    """The number of each sample's dataset. Datasets weigh the same."""

    def only(self, kept: Sequence[bool] | slice) -> "Costs":
        rows = kept if isinstance(kept, slice) else np.asarray(kept)
        return Costs(self.metric, self.values[rows], self.datasets[rows])

    @property
    def groups(self) -> list[NDArray[np.intp]]:
        return [np.flatnonzero(self.datasets == number) for number in np.unique(self.datasets)]

    @property
    def value(self) -> float:
        return float(self.over([rows[None] for rows in self.groups])[0])

    def over(self, groups: Sequence[NDArray[np.intp]]) -> Array:
        """The metric for each of several selections. Each dataset has a row of samples a selection."""
        quantile = LATENCY_QUANTILES.get(self.metric)
        drawn = (self.values[rows].reshape(len(rows), -1) for rows in groups)
        parts = [each.mean(1) if quantile is None else np.quantile(each, quantile, axis=1) for each in drawn]
        result: Array = np.mean(parts, axis=0)
        return result


def load_costs(
    analysis: Analysis, candidates: Sequence[str], split: str, metric: str, sample_ids: Sequence[str]
) -> dict[str, Costs]:
    """A row for each id. Samples that a candidate has not run are zero."""
    parameters = {"candidates": list(candidates), "split": split, "metric": metric}
    found = analysis.execute(named_query("costs"), parameters).fetchnumpy()
    position = {sample_id: index for index, sample_id in enumerate(sample_ids)}
    rows = np.array([position[sample_id] for sample_id in found["sample_id"]], dtype=int)
    repeats = np.asarray(found["repeat"], dtype=int)
    datasets = np.zeros(len(sample_ids), dtype=np.intp)
    datasets[rows] = np.unique(np.asarray(found["dataset"], dtype=str), return_inverse=True)[1]
    costs = {}
    for candidate in candidates:
        own = np.asarray(found["candidate"] == candidate)
        values = np.zeros((len(sample_ids), repeats.max(initial=0) + 1))
        values[rows[own], repeats[own]] = found["value"][own]
        costs[candidate] = Costs(metric, values, datasets)
    return costs


@dataclass(frozen=True)
class CostChange:
    """`cost_low` and `cost_high` bound `cost - incumbent_cost`."""

    cost_metric: str
    cost: float
    incumbent_cost: float
    cost_low: float
    cost_high: float

    @property
    def is_cheaper(self) -> bool:
        return self.cost_high < 0 and self.cost < (1 - WORTH_SAVING) * self.incumbent_cost

    @property
    def is_dearer(self) -> bool:
        return self.cost_low > WORTH_SAVING * self.incumbent_cost

    @property
    def may_be_cheaper(self) -> bool:
        return self.cost_low < -WORTH_SAVING * self.incumbent_cost


def compare_costs(challenger: Costs, incumbent: Costs, alpha: float) -> CostChange:
    """A paired bootstrap over the samples. Each end of the interval misses with a chance of about `alpha`."""
    generator, groups = np.random.default_rng(0), incumbent.groups
    step = max(1, _CELLS_AT_ONCE // incumbent.values.size)
    draws, changes = max(_DRAWS, round(_DRAWS_IN_TAIL / alpha)), []
    for start in range(0, draws, step):
        drawn = [generator.choice(rows, (min(step, draws - start), len(rows))) for rows in groups]
        changes.append(challenger.over(drawn) - incumbent.over(drawn))
    low, high = map(float, np.quantile(np.concatenate(changes), [alpha, 1 - alpha]))
    return CostChange(incumbent.metric, challenger.value, incumbent.value, low, high)


@dataclass(frozen=True)
class Measured:
    """All that the objective asks of one candidate on some samples."""

    terms: Terms
    costs: tuple[Costs, ...] = ()
    """With `minimize`: that metric, and after dollars the tokens."""

    def only(self, kept: Sequence[bool]) -> "Measured":
        return Measured(self.terms.only(kept), tuple(each.only(kept) for each in self.costs))


def cost_metrics(objective: ObjectiveConfig) -> tuple[str, ...]:
    """The first decides, unless it is zero for both candidates, as dollars are with a free model."""
    return ("cost_usd", "tokens") if objective.cost_metric == "cost_usd" else (objective.cost_metric,)


def measure(
    analysis: Analysis, objective: ObjectiveConfig, candidates: Sequence[str], split: str, ids: Sequence[str]
) -> dict[str, Measured]:
    terms = load_terms(analysis, candidates, split, objective.metric, ids)
    metrics = cost_metrics(objective) if objective.minimize else ()
    costs = [load_costs(analysis, candidates, split, metric, ids) for metric in metrics]
    return {name: Measured(terms[name], tuple(each[name] for each in costs)) for name in candidates}


def _high_by_chance(challenger: Costs, incumbent: Costs, alpha: float) -> float:
    """The difference of the means, plus what exchanging samples at random exceeds with chance `alpha`."""
    differences, groups = (challenger.values - incumbent.values).mean(1), incumbent.groups
    spread = math.hypot(*(np.linalg.norm(differences[rows]) / len(rows) for rows in groups)) / len(groups)
    return challenger.value - incumbent.value + NormalDist().inv_cdf(1 - alpha) * spread


def judge(
    objective: ObjectiveConfig, challenger: Measured, incumbent: Measured, alpha: float
) -> tuple[Comparison, CostChange | None]:
    """The objective's verdict. `no worse` needs two tests to pass, so each may use the whole `alpha`."""
    if not objective.minimize:
        return compare(challenger.terms, incumbent.terms, alpha), None
    pairs = list(zip(challenger.costs, incumbent.costs, strict=True))
    own, other = next((p for p in pairs if p[0].value or p[1].value), pairs[0])
    change = compare_costs(own, other, alpha)
    # For the mean of skewed costs a bootstrap's far tail is too short, so a saving must pass this test too.
    if own.metric not in LATENCY_QUANTILES and (high := _high_by_chance(own, other, alpha)) >= 0:
        change = replace(change, cost_high=max(change.cost_high, high))
    scores = compare_within(challenger.terms, incumbent.terms, alpha, objective.margin)
    if scores.verdict != "worse" and not change.is_cheaper:
        scores = replace(scores, verdict="not cheaper", samples_needed=None)
    return scores, change

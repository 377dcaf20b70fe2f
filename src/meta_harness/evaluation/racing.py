"""Evaluates a proposal on growing subsets, and drops it once finishing is not worth its cost."""

import math
from bisect import bisect_left
from contextlib import AbstractContextManager, nullcontext
from itertools import filterfalse, pairwise

import numpy as np

from meta_harness.analysis.connection import Row
from meta_harness.analysis.formatting import percent
from meta_harness.core.config.model import BudgetConfig
from meta_harness.core.config.search import LATENCY_QUANTILES
from meta_harness.evaluation.costs import WORTH_SAVING, Costs, compare_costs, cost_metrics, load_costs
from meta_harness.evaluation.forecast import (
    Forecast,
    balanced_order,
    forecast,
    nearly_free,
    should_drop,
    stage_ends,
)
from meta_harness.evaluation.results import Results
from meta_harness.evaluation.statistics import Terms, load_terms
from meta_harness.records import Candidate

HISTORY_FOR_EASE = 10
_MISSED_SAVING = 0.02
_SURE = 0.001
_FIRST_CHECKPOINT = 30
_SAVED = {"cost_usd": "money", "tokens": "tokens", "calls": "calls"}
_COST_COLUMNS = (
    "candidate, dataset, split, sample_id, repeat, "
    "calls, input_tokens, output_tokens, cost_usd, latency_s, duration_s"
)


def race_for(results: Results, candidate: Candidate) -> "FrontierRace | None":
    """None where there is nothing to race against."""
    frontier = results.analysis.rows("select candidate from frontier order by score desc")
    return FrontierRace(results, candidate, frontier) if frontier else None


def cost_ratio(proposal: Row, evaluation: Row, budget: BudgetConfig, origin: str) -> float:
    """The cost of a proposal over that of scoring it in full, in whatever is scarce."""
    if origin == "command" and not proposal["calls"]:
        # It pays for its own model, so its time is all that is known.
        units = ["seconds"]
    elif evaluation["usd"]:
        units = ["usd"]
    elif proposal["usd"]:
        units = ["seconds"]
    else:
        # Calls stand for a free model's time and allowance, and do not vary from run to run.
        units = ["calls"]
    if budget.tokens or budget.iteration_tokens:
        units.append("tokens")
    if budget.time_s or budget.iteration_time_s:
        units.append("seconds")
    ratios = [proposal[unit] / evaluation[unit] for unit in units if evaluation[unit]]
    # A harness that calls no model still takes time, which counts only beside a proposal that used nothing.
    return float(min(ratios, default=math.inf if proposal[units[0]] else 0))


class FrontierRace:
    """Order and verdicts depend only on what is stored, so a resumed race ends as an unbroken one does."""

    def __init__(self, results: Results, candidate: Candidate, frontier: list[Row]) -> None:
        self._results = results
        self._name, self._origin = candidate.name, candidate.origin
        [self._proposal] = results.analysis.named("proposal_cost", candidate=candidate.name)
        self._rivals = [row["candidate"] for row in frontier]
        recent = results.analysis.named("recently_evaluated", count=HISTORY_FOR_EASE)
        history = sorted({self._rivals[0], *(row["candidate"] for row in recent)})
        rows = results.analysis.named("ease", candidates=history, best=self._rivals[0])
        ease, best = (np.array([row[column] for row in rows]) for column in ("ease", "best_score"))
        order = balanced_order(best, ease)
        self._ease = ease[order]
        self._ids = [rows[index]["sample_id"] for index in order]
        self._ends = stage_ends(len(rows))
        samples = {sample.sample_id: sample for sample in results.task.samples("search")}
        self.stages = [[samples[key] for key in self._ids[a:b]] for a, b in pairwise([0, *self._ends])]
        self._bounds = (
            results.analysis.rows("from constraints") if results.task.config.objective.constraints else []
        )

    def checkpoints(self) -> list[int]:
        """The stages to stop after, where each stop costs a wait for a batch: at most two, and the last."""
        n = self._ends[-1]
        sizes = [_FIRST_CHECKPOINT] * (n >= 2 * _FIRST_CHECKPOINT)
        sizes += [round(math.sqrt(_FIRST_CHECKPOINT * n))] * (n > 8 * _FIRST_CHECKPOINT)
        return sorted({*(bisect_left(self._ends, size) for size in sizes), len(self._ends) - 1})

    def verdict(self, stage: int) -> str | None:
        n, terms = self._ends[stage], self._terms(self._results.task.config.objective.metric)
        outlooks = (self._outlooks(terms, rival, stage) for rival in self._rivals)
        # Costs can only keep a candidate in the race, so they are not read for one that stays in any case.
        if not (self._bounds or any(should_drop(*pair, cost_ratio=0) for pair in outlooks)):
            return None
        with self._own_trials():
            ratio = self._cost_ratio(n)
            if nearly_free(1 - n / len(self._ids), ratio):
                return None
            reason = self._beaten(stage, terms, ratio) or self._infeasible(n)
        return reason and f"after {n} of {len(self._ids)} samples, {reason}"

    def _outlooks(self, terms: dict[str, Terms], rival: str, stage: int) -> tuple[Forecast, Forecast | None]:
        """Now, and a stage earlier."""
        before = self._forecast(terms, rival, self._ends[stage - 1]) if stage else None
        return self._forecast(terms, rival, self._ends[stage]), before

    def _own_trials(self) -> AbstractContextManager[None]:
        """Finds the race's trials once for all the queries of their costs."""
        # A constraint may be on a scorer's measure, and which of those exist depends on every candidate.
        if self._bounds:
            return nullcontext()
        source = f"select {_COST_COLUMNS} from catalog.trials"
        return self._results.analysis.snapshot(
            "trials", source=source, candidate=[self._name, *self._rivals], split=["search"]
        )

    def _cost_ratio(self, n: int) -> float:
        config = self._results.task.config
        [sample] = self._results.analysis.named("sample_cost", candidate=self._name, samples=self._ids[:n])
        whole = {unit: cost * len(self._ids) for unit, cost in sample.items()}
        whole["seconds"] /= self._results.task.domain.concurrency
        return cost_ratio(self._proposal, whole, config.budget, self._origin)

    def _beaten(self, stage: int, terms: dict[str, Terms], ratio: float) -> str | None:
        n = self._ends[stage]
        costs = [self._costs(metric) for metric in cost_metrics(self._results.task.config.objective)]
        for rival in filterfalse(self._results.is_dropped, self._rivals):
            deciding = next(
                (each for each in costs if each[rival].value or each[self._name].value), costs[-1]
            )
            if not _may_be_cheaper(deciding[self._name], deciding[rival], n):
                break
        else:
            return None
        outlook, before = self._outlooks(terms, rival, stage)
        if not should_drop(outlook, before, ratio):
            return None
        saved = _SAVED.get(deciding[rival].metric, "time")
        return (
            f"it trailed {rival} by about {-100 * outlook.gap:.0f} points and saved no {saved} "
            f"({percent(float(outlook.chance))} chance of catching up)"
        )

    def _infeasible(self, n: int) -> str | None:
        for bound in self._bounds:
            if quantile := LATENCY_QUANTILES.get(bound["metric"]):
                own, limit = self._costs(bound["metric"])[self._name].only(slice(n)), bound["at_most"]
                if limit is not None and _surely_above(own, quantile, limit):
                    return _misses(bound["metric"], own.value, limit)
                continue
            terms = self._terms(bound["metric"])
            outlook = self._forecast(terms, self._rivals[0], n)
            value = terms[self._rivals[0]].value + float(outlook.gap)
            for limit, sign in ((bound["at_least"], 1), (bound["at_most"], -1)):
                if limit is not None and Forecast(sign * (value - limit), outlook.error, 0).chance < _SURE:
                    return _misses(bound["metric"], value, limit)
        return None

    def _forecast(self, terms: dict[str, Terms], rival: str, n: int) -> Forecast:
        return forecast(terms[self._name].first(n), terms[rival], self._ease)

    def _terms(self, metric: str) -> dict[str, Terms]:
        return load_terms(self._results.analysis, [self._name, *self._rivals], "search", metric, self._ids)

    def _costs(self, metric: str) -> dict[str, Costs]:
        return load_costs(self._results.analysis, [self._name, *self._rivals], "search", metric, self._ids)


def _misses(metric: str, value: float, limit: float) -> str:
    return f"its {metric} of about {value:.4g} could not meet the bound of {limit:.4g}"


def _may_be_cheaper(own: Costs, rival: Costs, n: int) -> bool:
    """Whether it may yet turn out to cost clearly less, given the first n samples."""
    first, theirs = own.only(slice(n)), rival.only(slice(n))
    # A rival such as a cascade may have all its dear samples still to come.
    if not theirs.value:
        return first.value < (1 - WORTH_SAVING) * rival.value
    return compare_costs(first, theirs, _MISSED_SAVING).may_be_cheaper


def _surely_above(own: Costs, quantile: float, limit: float) -> bool:
    """Whether too many samples of each dataset are slower than the limit for chance, by Chernoff's bound."""

    def chance(rows: int, share: float) -> float:
        pairs = ((share, 1 - quantile), (1 - share, quantile))
        return math.exp(-rows * sum(seen * math.log(seen / due) for seen, due in pairs if seen))

    shares = [(len(rows), float((own.values[rows] > limit).mean())) for rows in own.groups]
    return all(share > 1 - quantile and chance(rows, share) < _SURE for rows, share in shares)

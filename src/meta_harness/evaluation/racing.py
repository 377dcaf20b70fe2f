"""Evaluates a proposal on growing subsets, and drops it once it cannot plausibly reach the frontier."""

import math
from itertools import pairwise

import numpy as np

from meta_harness.analysis.connection import Row
from meta_harness.analysis.formatting import percent
from meta_harness.evaluation.results import Results
from meta_harness.evaluation.statistics import (
    Forecast,
    Terms,
    balanced_order,
    forecast,
    load_terms,
    stage_ends,
)
from meta_harness.records import Candidate

_HISTORY_FOR_EASE = 10
# Saving less than this share of a rival's tokens does not make up for a lower score.
_CHEAPER_BY = 0.02
_SURE = 0.001


def race_for(results: Results, candidate: Candidate) -> "FrontierRace | None":
    """None where there is nothing to race against."""
    frontier = results.analysis.rows("select candidate from frontier order by rank")
    return FrontierRace(results, candidate.name, frontier) if frontier else None


class FrontierRace:
    """Order and verdicts depend only on what is stored, so a resumed race ends as an unbroken one does."""

    def __init__(self, results: Results, name: str, frontier: list[Row]) -> None:
        self._results = results
        self._name = name
        self._rivals = [row["candidate"] for row in frontier]
        recent = results.analysis.named("recently_evaluated", count=_HISTORY_FOR_EASE)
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

    def verdict(self, stage: int) -> str | None:
        n = self._ends[stage]
        reason = self._beaten(n) or self._infeasible(n)
        return reason and f"after {n} of {len(self._ids)} samples, {reason}"

    def _beaten(self, n: int) -> str | None:
        tokens = self._terms("tokens")
        rival = next(
            (name for name in self._rivals if not _cheaper(tokens[self._name], tokens[name], n)), None
        )
        if rival is None:
            return None
        outlook, _ = self._forecast(self._results.task.config.objective.metric, rival, n)
        if not outlook.hopeless:
            return None
        return (
            f"it trailed {rival} by about {-100 * outlook.gap:.0f} points and saved no tokens "
            f"({percent(outlook.chance)} chance of catching up)"
        )

    def _infeasible(self, n: int) -> str | None:
        for bound in self._bounds:
            outlook, reference = self._forecast(bound["metric"], self._rivals[0], n)
            value = reference + outlook.gap
            for limit, sign in ((bound["at_least"], 1), (bound["at_most"], -1)):
                if limit is not None and Forecast(sign * (value - limit), outlook.error, 0).chance < _SURE:
                    return (
                        f"its {bound['metric']} of about {value:.4g} could not meet the bound of {limit:.4g}"
                    )
        return None

    def _forecast(self, metric: str, rival: str, n: int) -> tuple[Forecast, float]:
        terms = self._terms(metric)
        return forecast(terms[self._name].first(n), terms[rival], self._ease), terms[rival].value

    def _terms(self, metric: str) -> dict[str, Terms]:
        return load_terms(self._results.analysis, [self._name, *self._rivals], "search", metric, self._ids)


def _cheaper(own: Terms, rival: Terms, n: int) -> bool:
    """Whether it may yet turn out to use clearly fewer tokens, given the first n samples."""
    mine, theirs = (terms.numerators[:n].sum(1) for terms in (own, rival))
    excess = mine - (1 - _CHEAPER_BY) * theirs
    return bool(theirs.any() and excess.mean() < 2 * excess.std(ddof=1) / math.sqrt(n))

"""What part of a split says about the whole of it. This is the rule that racing follows."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from meta_harness.evaluation.statistics.terms import Array, Terms, chance_differences, chance_variance

_FIRST_STAGE = 20
_GROWTH = 1.5
# A candidate is dropped when both hold: its chance of winning is under 15%, and the gain to be
# expected from it is under 0.45 points for a whole split's worth of further calls.
_PLAUSIBLE = 0.15
_WORTHWHILE_GAIN = 0.0045
_DRAWS = 500
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_NORMAL = NormalDist()


@dataclass(frozen=True)
class Forecast:
    """A candidate's value less its rival's, as it would be on the whole split."""

    gap: float
    error: float
    """The standard error of `gap`."""
    remaining: float
    """The share of the split still to run."""

    @property
    def chance(self) -> float:
        """That the gap ends above zero."""
        return _NORMAL.cdf(self.gap / self.error)

    @property
    def hopeless(self) -> bool:
        expected_gain = self.error * _NORMAL.pdf(self.gap / self.error) + self.gap * self.chance
        return self.chance < _PLAUSIBLE and expected_gain < _WORTHWHILE_GAIN * self.remaining


def stage_ends(n: int) -> list[int]:
    """How many samples have been run after each stage."""
    ends: list[int] = []
    size = float(_FIRST_STAGE)
    while size < 0.8 * n:
        ends.append(round(size))
        size *= _GROWTH
    return [*ends, n]


def balanced_order(*keys: Array) -> NDArray[np.intp]:
    """An order in which every beginning spans the range of the keys evenly. The last key counts most."""
    n = len(keys[0])
    ranked = np.lexsort((np.random.default_rng(0).random(n), *keys))
    return ranked[np.argsort(np.argsort((np.arange(n) * _GOLDEN_RATIO + 0.5) % 1))]


def forecast(partial: Terms, rival: Terms, ease: Array) -> Forecast:
    """`partial` covers the first samples of `rival`. `ease` is each sample's mean score so far."""
    n, total = len(partial), len(rival)
    remaining = 1 - n / total
    own, theirs = partial.scores, rival.scores
    if own is None or theirs is None:
        return _forecast_ratios(partial, rival.first(n), remaining)
    # Ease and the rival's scores are known for the unseen samples too, so regressing on them removes
    # the luck of the draw as far as they explain it.
    known = np.column_stack([theirs, ease])
    centred = known[:n] - known[:n].mean(0)
    differences = own - theirs[:n]
    slopes = np.linalg.solve(centred.T @ centred + 0.1 * np.eye(2), centred.T @ differences)
    residuals = differences - differences.mean() - centred @ slopes
    gap = float(differences.mean() - slopes @ (known[:n].mean(0) - known.mean(0)))
    # One imagined disagreement: having seen none does not show that there are none.
    variance = (float(residuals @ residuals) + 1) / (n - 3) / n
    return Forecast(gap, math.sqrt(variance * remaining), remaining)


def _forecast_ratios(own: Terms, rival: Terms, remaining: float) -> Forecast:
    # Labels that have not come up yet count as 0 for both, which would shrink the gap and its error.
    seen = float(own.weights @ (own.denominators.any(0) | rival.denominators.any(0))) or 1.0
    variance = chance_variance(own, rival, chance_differences(own, rival, _DRAWS)) / seen**2
    error = math.sqrt((variance + 1 / len(own) ** 2) * remaining)
    return Forecast((own.value - rival.value) / seen, error, remaining)

"""Whether one candidate is really better than another, by a paired randomization test."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np

from meta_harness.evaluation.statistics.terms import Terms, chance_differences, chance_variance, imbalance

FALSE_ALARM_RATE = 0.05
# Most searches are tested once, and chiefly for their winner, so that is where the rate is spent.
_FIRST_LOOK_SHARE = 0.8
_LEADER_SHARE = 0.8
_POWER = 0.8
_SMALLEST_GAIN_TO_PLAN_FOR = 0.01
_DRAWS = 4000


@dataclass(frozen=True)
class Comparison:
    """The verdict is `better` or `worse` exactly when the interval leaves out zero."""

    gain: float
    low: float
    high: float
    verdict: Literal["better", "worse", "cannot tell"]
    samples_needed: int | None
    """With `cannot tell`: the samples that would show a gap of this size, or of 1 point, 4 times in 5."""


def levels(look: int, finalists: int) -> list[float]:
    """The chance of a false `better` allowed to each finalist in order. Over all looks they add up to 5%."""
    share = _FIRST_LOOK_SHARE if look == 1 else (1 - _FIRST_LOOK_SHARE) / (look * (look - 1))
    others = [(1 - _LEADER_SHARE) / (finalists - 1) for _ in range(finalists - 1)]
    return [FALSE_ALARM_RATE * share * part for part in [1 - sum(others), *others][:finalists]]


def compare(challenger: Terms, incumbent: Terms, alpha: float) -> Comparison:
    """`alpha` is the chance of a false `better`, and again of a false `worse`."""
    n = len(challenger)
    gain = challenger.value - incumbent.value
    luck = np.abs(chance_differences(challenger, incumbent, _DRAWS))
    spread = math.sqrt(chance_variance(challenger, incumbent, luck))
    z = NormalDist().inv_cdf(1 - alpha)
    margin = max(
        # With a continuity correction: scores move a sample at a time.
        z * spread + 1 / n + float(np.max(challenger.weights * imbalance(challenger, incumbent))) / 2,
        # Ratios of few trials are far from normal; the draws themselves say how far.
        float(np.quantile(luck, 1 - 2 * alpha)) + 1e-12,
        # What could hide in n samples that show no disagreement at all.
        -math.log(alpha) / n,
    )
    # Two fractions differ by 1 at most. A scorer's own measure may have any range.
    most = 1.0 if 0 <= challenger.value <= 1 and 0 <= incumbent.value <= 1 else math.inf
    low, high = max(gain - margin, -most), min(gain + margin, most)
    if abs(gain) > margin:
        return Comparison(gain, low, high, "better" if gain > 0 else "worse", None)
    reach = margin + NormalDist().inv_cdf(_POWER) * spread
    ratio = reach / max(abs(gain), _SMALLEST_GAIN_TO_PLAN_FOR)
    needed = max(n * ratio**2 if spread else n * ratio, 1.1 * n)
    unit = 10 ** max(0, int(math.log10(needed)) - 1)
    return Comparison(gain, low, high, "cannot tell", math.ceil(needed / unit) * unit)

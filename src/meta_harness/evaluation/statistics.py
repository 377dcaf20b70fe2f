"""Paired comparisons of candidates: the significance test.

All but `load_terms` is arithmetic on arrays.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from meta_harness.analysis.connection import Analysis, named_query
from meta_harness.analysis.scope import are_sums
from meta_harness.analysis.views import sums_only

Array = NDArray[np.float64]

_CELLS_AT_ONCE = 4_000_000

ALPHA = 0.025
"""For a comparison that stands alone: each end of its 95% interval misses with this chance."""
FALSE_ALARM_RATE = 0.05
NIGHTS = 30
"""This many looks share `FALSE_ALARM_RATE`."""
# Most searches are tested once, and chiefly for their winner, so that test has an error rate of its own.
_ONE_OFF_RATE = 0.04
# An incumbent counts as unlucky once it has trailed this share of at least this many finalists.
_UNLUCKY_SHARE, _UNLUCKY_FROM = 0.75, 10
_UNLUCKY_STRICTNESS = 8
_ONE_OFF_LEADER_SHARE, _LEADER_SHARE = 0.8, 0.9
_POWER = 0.8
_SMALLEST_GAIN_TO_PLAN_FOR = 0.01
_DRAWS = 4000
_NORMAL = NormalDist()


@dataclass(frozen=True)
class Terms:
    """The metric is `weights @ (numerators.sum(0) / denominators.sum(0))`; rows are samples."""

    numerators: Array
    denominators: Array
    weights: Array

    def __len__(self) -> int:
        return len(self.numerators)

    def first(self, n: int) -> "Terms":
        return Terms(self.numerators[:n], self.denominators[:n], self.weights)

    def only(self, kept: Sequence[bool] | NDArray[np.bool_]) -> "Terms":
        rows = np.asarray(kept)
        return Terms(self.numerators[rows], self.denominators[rows], self.weights)

    def padded(self, count: int, *, right: bool) -> "Terms":
        """With `count` more samples of average weight, all right or all wrong."""
        rows = np.tile(self.denominators.mean(0), (count, 1))
        return Terms(
            np.vstack([self.numerators, right * rows]), np.vstack([self.denominators, rows]), self.weights
        )

    @property
    def value(self) -> float:
        return float(self.combine(self.numerators.sum(0), self.denominators.sum(0)))

    @property
    def scores(self) -> Array | None:
        """The numbers that the metric is the plain mean of, if it is one."""
        first = self.denominators[0]
        if len(self.weights) == 1 and first and (self.denominators == first).all():
            return self.numerators[:, 0] / self.denominators[:, 0]
        return None

    def combine(self, numerators: Array, denominators: Array) -> Array:
        ratios = np.divide(numerators, denominators, out=np.zeros_like(numerators), where=denominators > 1e-9)
        return ratios @ self.weights


def imbalance(a: Terms, b: Terms) -> Array:
    """For each part, how much more one trial sways the two ratios than if their denominators were equal."""
    left, right = (np.maximum(terms.denominators.sum(0), 1) for terms in (a, b))
    excess: Array = (left - right) ** 2 / (left * right * (left + right))
    return excess


def chance_variance(a: Terms, b: Terms, differences: Array) -> float:
    """The variance of `a.value - b.value` between equals, given their `chance_differences`.

    Exchanging samples evens out the denominators, which hides how unsure a precision of few predictions is
    beside one of many. That share is added back.
    """
    size = np.maximum(a.denominators.sum(0) + b.denominators.sum(0), 1)
    pooled = (a.numerators.sum(0) + b.numerators.sum(0)) / size
    scatter = sum(((terms.numerators - pooled * terms.denominators) ** 2).sum(0) for terms in (a, b)) / size
    return float(np.mean(differences**2) + a.weights**2 @ (scatter * imbalance(a, b)))


def chance_differences(a: Terms, b: Terms, draws: int) -> Array:
    """`a.value - b.value` after exchanging a random half of the samples: the null distribution."""
    shift, base_shift = a.numerators - b.numerators, a.denominators - b.denominators
    differing = shift.any(1) | base_shift.any(1)
    shift, base_shift = shift[differing], base_shift[differing]
    totals = [array.sum(0) for array in (a.numerators, a.denominators, b.numerators, b.denominators)]
    generator = np.random.default_rng(0)
    step = max(1, _CELLS_AT_ONCE // max(1, *shift.shape))
    results = []
    for start in range(0, draws, step):
        exchanged = generator.integers(0, 2, (min(step, draws - start), len(shift)), dtype=np.bool_).astype(
            float
        )
        moved, base_moved = exchanged @ shift, exchanged @ base_shift
        left = a.combine(totals[0] - moved, totals[1] - base_moved)
        results.append(left - a.combine(totals[2] + moved, totals[3] + base_moved))
    return np.concatenate(results)


def load_terms(
    analysis: Analysis, candidates: Sequence[str], split: str, metric: str, sample_ids: Sequence[str]
) -> dict[str, Terms]:
    """Each candidate's terms over the same parts, a row for each id. Samples that it has not run are zero."""
    parameters = {"candidates": list(candidates), "split": split, "metric": metric}
    query = sums_only(named_query("terms")) if are_sums([metric]) else named_query("terms")
    found = analysis.execute(query, parameters).fetchnumpy()
    position = {sample_id: index for index, sample_id in enumerate(sample_ids)}
    rows = np.array([position[sample_id] for sample_id in found["sample_id"]], dtype=int)
    columns = np.asarray(found["part"], dtype=int)
    weights = np.zeros(columns.max(initial=0) + 1)
    weights[columns] = found["weight"]
    terms = {}
    for candidate in candidates:
        own = np.asarray(found["candidate"] == candidate)
        arrays = np.zeros((2, len(sample_ids), len(weights)))
        arrays[:, rows[own], columns[own]] = found["numerator"][own], found["denominator"][own]
        terms[candidate] = Terms(arrays[0], arrays[1], weights)
    return terms


@dataclass(frozen=True)
class Comparison:
    """A gain, its interval, and what they show."""

    gain: float
    low: float
    high: float
    verdict: Literal["better", "no worse", "not cheaper", "worse", "cannot tell"]
    samples_needed: int | None
    """With `cannot tell`: the samples that would show a gap of this size, or of 1 point, 4 times in 5."""


def levels(finalists: int, *, one_off: bool = False, earlier_gains: Sequence[float] = ()) -> list[float]:
    """The chance of a false win allowed to each finalist of a look, in order.

    Those of any `NIGHTS` looks add up to 5% at most, a bound that holds however the looks depend on each
    other. `one_off` is a first look taken by hand. `earlier_gains` are over this incumbent, oldest first.
    """
    rate = _ONE_OFF_RATE if one_off else FALSE_ALARM_RATE / NIGHTS
    leader = _ONE_OFF_LEADER_SHARE if one_off else _LEADER_SHARE
    recent = earlier_gains[-NIGHTS:]
    # An incumbent's bad luck on the samples is there every night, so sooner or later a lucky equal would
    # replace it. That one's good luck would then hide real gains for as long as the samples are used.
    if len(recent) >= _UNLUCKY_FROM and sum(gain > 0 for gain in recent) >= _UNLUCKY_SHARE * len(recent):
        rate /= _UNLUCKY_STRICTNESS
    others = [(1 - leader) / (finalists - 1) for _ in range(finalists - 1)]
    return [rate * part for part in [1 - sum(others), *others][:finalists]]


def compare(challenger: Terms, incumbent: Terms, alpha: float) -> Comparison:
    """The verdict is `better` or `worse` exactly when the interval leaves out zero.

    `alpha` is the chance of a false `better`, and again of a false `worse`.
    """
    n = len(challenger)
    gain = challenger.value - incumbent.value
    luck = np.abs(chance_differences(challenger, incumbent, _DRAWS))
    spread = math.sqrt(chance_variance(challenger, incumbent, luck))
    z = NormalDist().inv_cdf(1 - alpha)
    margin = max(
        # With a continuity correction: scores move a sample at a time.
        z * spread + 1 / n + float(np.max(challenger.weights * imbalance(challenger, incumbent))) / 2,
        # Ratios of few trials are far from normal, so the quantile is also taken from the draws.
        float(np.quantile(luck, 1 - 2 * alpha)) + 1e-12,
        # The largest difference that n samples could miss entirely, showing no disagreement.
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
    return Comparison(gain, low, high, "cannot tell", _round_up(needed))


def compare_within(challenger: Terms, incumbent: Terms, alpha: float, margin: float) -> Comparison:
    """A test of non-inferiority: `no worse` if the interval lies above `-margin`, and `worse` if below.

    The interval does not depend on the margin, so trying another margin is no second chance.
    """
    plain = compare(challenger, incumbent, alpha)
    variance = chance_variance(challenger, incumbent, chance_differences(challenger, incumbent, _DRAWS))
    # One sample moves the metric this far. A true loss further down would mean more such losses than were
    # seen, and so more variance: the interval is a score interval, as Wilson's is.
    counts = np.minimum(*(np.count_nonzero(terms.denominators, axis=0) for terms in (challenger, incumbent)))
    step = float(challenger.weights**2 @ (1 / np.maximum(counts, 1)))
    z, gain = _NORMAL.inv_cdf(1 - alpha), plain.gain
    width = (z**2 + 1) * step / 2 + z * math.sqrt(variance + (z * step / 2) ** 2)
    low, high = min(plain.low, max(gain - width, -1)), max(plain.high, min(gain + width, 1))
    if low > -margin or high < -margin:
        return Comparison(gain, low, high, "no worse" if low > -margin else "worse", None)
    gap = max(abs(gain + margin), min(margin, _SMALLEST_GAIN_TO_PLAN_FOR))
    reach = z * math.sqrt(variance + gap * step) + _NORMAL.inv_cdf(_POWER) * math.sqrt(variance)
    ratio = max((reach / gap) ** 2 + step / gap, 1.1)
    return Comparison(gain, low, high, "cannot tell", _round_up(len(challenger) * ratio))


def _round_up(count: float) -> int:
    """To two significant digits."""
    unit: int = 10 ** max(0, int(math.log10(count)) - 1)
    return math.ceil(count / unit) * unit

"""A metric taken apart by sample, so that it can be computed on any subset or exchange of samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_CELLS_AT_ONCE = 4_000_000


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
    """`a.value - b.value` after exchanging a random half of the samples: what luck gives between equals."""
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

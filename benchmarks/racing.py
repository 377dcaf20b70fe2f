"""What racing saves and loses, in simulated searches. No model is involved.

Usage: python -m benchmarks.racing [SEARCHES]

A search has 500 samples and 40 candidates of equal cost, each its parent's accuracy plus N(-4, 5) points,
from a seed of 50%. The loss is the true accuracy of full evaluation's winner less that of racing's.
"""

import sys
from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from benchmarks.sealed import mean_of
from meta_harness.evaluation.statistics import Array, balanced_order, forecast, stage_ends

SAMPLES, CANDIDATES = 500, 40
STAGES = stage_ends(SAMPLES)[:-1]

Rule = Callable[[Array, Array, list[Array]], int]
"""The samples spent on a candidate, given its outcomes, the best one's, and those of all fully scored."""


def full(own: Array, best: Array, history: list[Array]) -> int:
    return SAMPLES


def ours(own: Array, best: Array, history: list[Array]) -> int:
    ease = np.mean([best, *(scores for scores in history[-10:] if scores is not best)], 0)
    order = balanced_order(best, ease)
    candidate, rival, ease = mean_of(own[order]), mean_of(best[order]), ease[order]
    return next((n for n in STAGES if forecast(candidate.first(n), rival, ease).hopeless), SAMPLES)


def plain(z: float) -> Rule:
    """Drops a candidate that trails by z standard errors."""

    def rule(own: Array, best: Array, history: list[Array]) -> int:
        gaps = own - best
        return next((n for n in STAGES if gaps[:n].mean() < -z * gaps[:n].std() / n**0.5), SAMPLES)

    return rule


def search(rule: Rule, correlation: float, seed: int, *, own_parents: bool) -> tuple[float, int]:
    """The winner's true accuracy, and the calls. Without `own_parents`, full evaluation picks the parents."""
    generator = np.random.default_rng(seed)
    shared = correlation**0.5 * generator.normal(size=SAMPLES)

    def outcomes(accuracy: float) -> Array:
        hardness = shared + (1 - correlation) ** 0.5 * generator.normal(size=SAMPLES)
        return (hardness < NormalDist().inv_cdf(accuracy)).astype(float)

    best = unraced = (0.5, outcomes(0.5))
    history, calls = [best[1]], 0
    for change in generator.normal(-0.04, 0.05, CANDIDATES):
        accuracy = min(0.99, max(0.01, (best if own_parents else unraced)[0] + change))
        own = outcomes(accuracy)
        if own.sum() > unraced[1].sum():
            unraced = (accuracy, own)
        spent = rule(own, best[1], history)
        calls += spent
        if spent == SAMPLES:
            history.append(own)
            if own.sum() > best[1].sum():
                best = (accuracy, own)
    return best[0], calls


def measure(rule: Rule, correlation: float, seeds: range, *, own_parents: bool) -> tuple[float, float, float]:
    """How many times fewer calls, the points lost, and their standard error."""
    raced, unraced = (
        np.array([search(arm, correlation, seed, own_parents=own_parents) for seed in seeds])
        for arm in (rule, full)
    )
    lost = 100 * (unraced[:, 0] - raced[:, 0])
    return unraced[:, 1].sum() / raced[:, 1].sum(), lost.mean(), lost.std() / len(seeds) ** 0.5


def main(searches: int) -> None:
    rules = {"ours": ours, "plain, z = 1.64": plain(1.645), "plain, z = 1": plain(1)}
    print(f"Simulated, {searches} searches a cell: times fewer calls, points lost ± standard error\n")
    print("| Candidates | Correlation |", " | ".join(rules), "|")
    for own_parents in (False, True):
        for correlation in (0, 0.8, 0.95):
            cells = [
                measure(r, correlation, range(searches), own_parents=own_parents) for r in rules.values()
            ]
            text = " | ".join(f"{saving:.2f}×, {lost:.2f} ± {error:.2f}" for saving, lost, error in cells)
            print(f"| {'own parents' if own_parents else 'the same'} | {correlation} | {text} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200)

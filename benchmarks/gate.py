"""How often `gate` calls an edit worse, in simulation. No model is involved.

The base is right on 75% of samples. `noise` is the share of a sample's outcome that is drawn anew when the
prompt changes: at 0.2 about one answer in six flips with a harmless edit, and at 1 three in eight.

Usage: python -m benchmarks.gate [GATES]
"""

import sys
from statistics import NormalDist

import numpy as np

from benchmarks.sealed import LABELS, Metric, accuracy, macro_f1
from meta_harness.evaluation.statistics import ALPHA, compare

SIZES, DROPS, SKILL = (20, 50, 100, 200, 500), (0, 0.05, 0.1, 0.2), 0.75


def fails(seed: int, metric: Metric, samples: int, drop: float, noise: float) -> bool:
    generator = np.random.default_rng(seed)
    labels = generator.integers(0, LABELS, samples)
    hardness = (1 - noise) ** 0.5 * generator.normal(size=samples)
    hardness = hardness + noise**0.5 * generator.normal(size=(2, samples))
    solved = hardness < np.array([[NormalDist().inv_cdf(skill)] for skill in (SKILL - drop, SKILL)])
    answers = np.where(solved, labels, (labels + generator.integers(1, LABELS, solved.shape)) % LABELS)
    edited, base = (metric(np.eye(LABELS)[labels], np.eye(LABELS)[row]) for row in answers)
    return compare(edited, base, ALPHA).verdict == "worse"


def main() -> None:
    gates = int(sys.argv[1]) if sys.argv[1:] else 1000
    print(f"| Metric | Noise | Drop in accuracy | {' | '.join(map(str, SIZES))} samples |")
    cases = [
        (accuracy, 0.2, DROPS),
        (accuracy, 0, DROPS[1:]),
        (accuracy, 1, DROPS[:1]),
        (macro_f1, 0.2, DROPS[:1]),
    ]
    for metric, noise, drops in cases:
        for drop in drops:
            rates = (np.mean([fails(seed, metric, n, drop, noise) for seed in range(gates)]) for n in SIZES)
            cells = [metric.__name__, str(noise), f"{100 * drop:g}", *(f"{rate:.1%}" for rate in rates)]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

"""Cross-validation on the train split: which rows are held out together, and what their scores show."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean

import numpy as np

from meta_harness.errors import RequestError
from meta_harness.evaluation.corpus import CorpusService
from meta_harness.evaluation.statistics import ALPHA, Terms, compare
from meta_harness.evaluation.task import Task
from meta_harness.evaluation.trial import Runner
from meta_harness.inputs.app_files import is_editable
from meta_harness.proposer.checks.leakage import quoted_samples
from meta_harness.records import Sample, Tree, digest, input_key
from meta_harness.store.layout import Layout

FOLDS = 5


@dataclass(frozen=True)
class Plan:
    folds: list[set[Sample]]
    """The same for every draft, so that their scores pair and their calls are cached."""
    rows: list[Sample]
    """Those that can be scored, a fold at a time, so that a few rows need the draft to learn only once."""
    notes: list[str]


def plan(task: Task, trees: Sequence[Tree]) -> Plan:
    """Leaves out the rows that any of the `trees` quotes. Raises RequestError if none is left."""
    train, app = task.samples("train"), task.config.app
    if not train:
        raise RequestError("This task has no train rows. `try` runs a draft on search samples.")
    keys = {row: input_key(row.input) for row in train}
    place = {row: digest(key, row.dataset) for row, key in keys.items()}
    # Dealt in order of label, so that each fold has its share of each. Equal inputs stay together.
    dealt = sorted(train, key=lambda row: (row.dataset, row.target * task.domain.has_labels, place[row]))
    number = {key: at % (1 if app else FOLDS) for at, key in enumerate(dict.fromkeys(map(keys.get, dealt)))}
    folds: list[set[Sample]] = [set() for _ in range(max(number.values()) + 1)]
    for row in train:
        folds[number[keys[row]]].add(row)

    gradable = [row for row in train if task.domain.can_grade(row)]
    texts = {
        file.sha256: tree.read(path)
        for tree in trees
        for path, file in tree.files.items()
        if not app or is_editable(app, path)
    }
    quoted = quoted_samples(train, texts.values())
    rows = [row for row in gradable if row.sample_id not in quoted]
    left_out = {
        "that it or its parent quotes": len(gradable) - len(rows),
        "that lack what the scorer needs": len(train) - len(gradable),
    }
    notes = [f"Left out {count:,} train rows {why}." for why, count in left_out.items() if count]
    if not rows:
        raise RequestError(" ".join([*notes, "None is left to score. `try` runs on search samples."]))
    rows.sort(key=lambda row: (number[keys[row]], digest(place[row], "order"), row.sample_id))
    return Plan(folds, rows, notes)


@contextmanager
def without(runner: Runner, fold: Collection[Sample]) -> Iterator[Runner]:
    """A runner whose candidates neither learn from the fold nor find it in the corpus."""
    task = runner.task
    datasets = {
        name: replace(
            each, splits={**each.splits, "train": [s for s in each.splits["train"] if s not in fold]}
        )
        for name, each in task.datasets.items()
    }
    other = runner.variant(task=replace(task, datasets=datasets))
    if not task.config.corpus.is_train:
        yield other
        return
    other.corpus = CorpusService.for_reading(other.task, Layout(task.root).corpora)
    with closing(other.corpus):
        yield other


def describe_mean(scores: Sequence[float]) -> str:
    """With Wilson's interval, which is on the safe side for scores between 0 and 1."""
    n, mean, z = len(scores), fmean(scores), NormalDist().inv_cdf(1 - ALPHA)
    centre = (mean + z * z / (2 * n)) / (1 + z * z / n)
    half = z * math.sqrt(max(0.0, mean * (1 - mean)) / n + (z / (2 * n)) ** 2) / (1 + z * z / n)
    return f"mean score {mean:.3f} (95% interval {max(0.0, centre - half):.3f} to {centre + half:.3f})"


def describe_gain(pairs: Sequence[tuple[float, float]]) -> str:
    """Each pair is a row's score under the draft and under its parent."""
    scores = np.array(pairs)
    own, other = (Terms(scores[:, [side]], np.ones((len(pairs), 1)), np.ones(1)) for side in (0, 1))
    found = compare(own, other, ALPHA)
    fixed, broken = sum(a > b for a, b in pairs), sum(a < b for a, b in pairs)
    return (
        f"{found.gain:+.3f} (95% interval {found.low:+.3f} to {found.high:+.3f}), {found.verdict}; "
        f"{fixed} rows gained and {broken} lost"
    )

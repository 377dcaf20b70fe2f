"""Accuracy and CPU time of the toolkit's indexes. Reads no test split.

Usage: python benchmarks/rankers.py FOLDER [DATASET...], where FOLDER holds train.jsonl and search.jsonl in
symptoms/ and lawbench/, and banking77/train.csv.
"""

import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import mean
from time import process_time

from meta_harness.core.config.task import CorpusConfig, ReadingConfig
from meta_harness.harness import Example
from meta_harness.harness.linear import Blend, Centroid, EachLabel, Linear
from meta_harness.harness.retrieval import Bm25, Index, TfIdf
from meta_harness.harness.text import char_grams, phrases_and_grams, words
from meta_harness.inputs.corpus.embedding import Embedder
from meta_harness.inputs.datasets.read import read_rows

Fold = tuple[list[Example], list[Example]]
JSONL = ("train.jsonl", "search.jsonl")
QUESTIONS = {"input": "question", "label": "answer"}
DATASETS = {
    "symptoms": (JSONL, ReadingConfig(**QUESTIONS)),
    "lawbench": (JSONL, ReadingConfig(**QUESTIONS, label_prefix="罪名:", label_separator=";")),
    "banking77": (("train.csv",), ReadingConfig()),
}


def indexes(embedder: Embedder) -> dict[str, Callable[[], Index]]:
    def blend() -> Index:
        return Blend(phrases_and_grams, lambda texts: embedder.embed(texts).tolist())

    return {
        "Blend and names": blend,
        "Bm25": lambda: Bm25(words),
        "TfIdf": lambda: TfIdf(char_grams),
        "Centroid": lambda: Centroid(phrases_and_grams),
        "Linear": lambda: Linear(phrases_and_grams),
        "EachLabel": lambda: EachLabel(words),
    }


def folds(folder: Path, name: str) -> Iterator[Fold]:
    """Five folds of a small dataset, or 500 rows held out of a large one."""
    files, reading = DATASETS[name]
    examples = []
    for file in files:
        rows = read_rows(folder / name / file, reading)
        for text, cell in rows.frame.select("input", "cell").rows():
            examples.append(Example(text, "; ".join(rows.targets[cell]), rows.targets[cell]))
    random.Random(0).shuffle(examples)
    if len(examples) > 1000:
        yield examples[500:], examples[:500]
    else:
        yield from (([e for i, e in enumerate(examples) if i % 5 != k], examples[k::5]) for k in range(5))


def measure(index: Index, train: list[Example], held_out: list[Example]) -> tuple[float, float, float]:
    """The share of first results with exactly the right labels, seconds to learn, and seconds a query."""
    start = process_time()
    for example in train:
        index.add(example)
    if isinstance(index, Blend):
        for label in sorted({label for example in train for label in example.labels}):
            index.add(Example(label.replace("_", " "), label, (label,)))
    index.fit()
    learned = process_time()
    right = sum(set(index.search(e.input, 5)[0].metadata["labels"]) == set(e.labels) for e in held_out)
    return right / len(held_out), learned - start, (process_time() - learned) / len(held_out)


def main(folder: Path, names: list[str]) -> None:
    embedder = Embedder(folder, CorpusConfig().embedding_model)
    for name in names:
        for title, make in indexes(embedder).items():
            results = [measure(make(), *fold) for fold in folds(folder, name)]
            accuracy, learn_s, query_s = map(mean, zip(*results, strict=True))
            print(f"{name}, {title}: {accuracy:.1%}, learning {learn_s:.1f} s, query {query_s * 1000:.0f} ms")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or list(DATASETS))

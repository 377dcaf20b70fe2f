"""Time and memory to decontaminate, index and search a synthetic corpus.

Usage: python benchmarks/corpus.py [DOCUMENTS], 500,000 by default. The documents are written by another
process, which is not measured. The reading of their file is.
"""

import multiprocessing
import resource
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter, process_time

import numpy as np
import orjson

from meta_harness.core.config.task import CorpusConfig
from meta_harness.inputs.corpus.embedding import Embedder
from meta_harness.inputs.corpus.entries import read_entries
from meta_harness.inputs.corpus.library import Library, Search, write_documents
from meta_harness.inputs.corpus.repeats import HeldOut

VOCABULARY = 200_000
PROBLEM_WORDS, SOLUTION_WORDS = 50, 120
HELD_OUT, PLANTED, QUERIES = 2000, 500, 200
CONFIG = CorpusConfig(text="problem", label="solution", metadata=("topic",))


def texts(count: int, median_words: int, seed: int) -> Iterator[str]:
    """Log-normal lengths, and words drawn by Zipf's law."""
    random = np.random.default_rng(seed)
    vocabulary = np.array([np.base_repr(n + 2000, 36).lower() for n in range(VOCABULARY)], object)
    odds = np.cumsum(1 / np.arange(1, VOCABULARY + 1))
    for length in random.lognormal(np.log(median_words), 0.5, count).astype(int) + 5:
        yield " ".join(vocabulary[odds.searchsorted(random.random(length) * odds[-1])])


def write_corpus(path: Path, count: int, planted: list[str]) -> None:
    rows = zip(texts(count, PROBLEM_WORDS, 1), texts(count, SOLUTION_WORDS, 2), strict=True)
    with path.open("wb") as file:
        for number, (problem, solution) in enumerate(rows):
            # A new first word, so that only the Jaccard index can find it.
            text = f"consider {planted[number]}" if number < len(planted) else problem
            file.write(orjson.dumps({"problem": text, "solution": solution, "topic": number % 7}) + b"\n")


def measure(folder: Path, path: Path, held_out: list[str]) -> None:
    def fill(draft: Path) -> None:
        write_documents(draft, read_entries(path, CONFIG), HeldOut(held_out))

    library = Library(folder, fill, Embedder(folder, CONFIG.embedding_model), lambda: None)
    wall, cpu = perf_counter(), process_time()
    print(f"kept {len(library.documents):,}, dropped {library.documents.dropped} ({PLANTED} were planted)")
    print(f"read and decontaminated: {perf_counter() - wall:.0f} s wall, {process_time() - cpu:.0f} s CPU")
    library.search(Search(query="first"))
    print(f"and indexed: {perf_counter() - wall:.0f} s wall, {process_time() - cpu:.0f} s CPU")
    for where in (None, {"topic": 3}):
        times = []
        for query in held_out[-QUERIES:]:
            wall, cpu = perf_counter(), process_time()
            library.search(Search(query=query, where=where))
            times.append((perf_counter() - wall, process_time() - cpu))
        wall, cpu = (1000 * statistics.median(column) for column in zip(*times, strict=True))
        print(f"median query, where={where}: {wall:.1f} ms wall, {cpu:.1f} ms CPU")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")


def main(count: int) -> None:
    held_out = list(texts(HELD_OUT, PROBLEM_WORDS, 0))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "corpus.jsonl")
        writer = multiprocessing.Process(target=write_corpus, args=(path, count, held_out[:PLANTED]))
        writer.start()
        writer.join()
        print(f"{count:,} documents in {path.stat().st_size / 1e6:.0f} MB")
        measure(Path(folder), path, held_out)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 500_000)

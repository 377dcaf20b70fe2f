"""Times adding one candidate to a long history's view. The trials are scripted: no model is called.

Run from the checkout: python -m benchmarks.view [CANDIDATES] [SAMPLES]
"""

import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from meta_harness.proposer.folder.summary import estimate_tokens
from meta_harness.records import Candidate, Grade, Step, Tree, Trial
from meta_harness.search import Search
from meta_harness.store.trials import TrialWriter
from meta_harness.workspace import Workspace

LABELS = [f"intent_{number}" for number in range(77)]
CONFIG = """
[task]
train = "train.csv"
search = "search.csv"
input = "text"
label = "label"
[model]
provider = "openai"
name = "scripted"
base_url = "http://127.0.0.1:9/v1"
"""


def write_workspace(root: Path, samples: int) -> None:
    (root / "meta-harness.toml").write_text(CONFIG)
    for split in ("train", "search"):
        lines = [
            f"{split} message {n} about a card that has not come,{LABELS[n % 77]}" for n in range(samples)
        ]
        (root / f"{split}.csv").write_text("\n".join(["text,label", *lines]))


def add_candidate(run: Search, number: int) -> None:
    draws = random.Random(number)
    parent = f"candidate_{draws.randrange(number)}" if number else None
    hypothesis = "Closer examples should help the model tell the two commonest confusions apart."
    candidate = Candidate(
        f"candidate_{number}", Tree.of(f"K = {number}\n"), parent, hypothesis, "rules", number
    )
    run.results.register([(candidate, None)])
    writer = TrialWriter(run.results.store, candidate, run.results.task.scope.setups)
    for index, sample in enumerate(run.results.task.datasets["main"].splits["search"]):
        answer = sample.target if index % 20 and draws.random() < 0.8 else draws.choice(LABELS)
        prompt = f"Examples {draws.random()}: {sample.input * 12}"
        steps = [
            Step("build_context", sample.input, prompt),
            Step("model", prompt, answer, 0.1, 200 + number, 4),
            Step("parse_output", answer, answer),
        ]
        grade = Grade("ok", float(answer == sample.target), answer, (answer,))
        writer.add(Trial(sample, 0, grade, steps, draws.sample(LABELS, 5), 0, 0))
    writer.flush()


@contextmanager
def long_history(candidates: int, samples: int) -> Iterator[Search]:
    """An open run on a temporary workspace of this size."""
    with tempfile.TemporaryDirectory() as folder:
        write_workspace(Path(folder), samples)
        with Workspace(folder).open() as run:
            for number in range(candidates):
                add_candidate(run, number)
            yield run


def timed(title: str, run: Search) -> float:
    wall, cpu = time.perf_counter(), time.process_time()
    summary = run.analyze().summary
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{title}: {wall:.2f} s, {cpu:.2f} s of CPU; summary of at most {estimate_tokens(summary)} tokens")
    return wall


def main(candidates: int = 100, samples: int = 1000) -> None:
    with long_history(candidates, samples) as run:
        whole = timed(f"{candidates} candidates of {samples} samples, from nothing", run)
        timed("Nothing new", run)
        added = []
        for number in range(candidates, candidates + 3):
            add_candidate(run, number)
            added.append(timed("One more candidate", run))
    print(f"Adding one takes {sorted(added)[1] / whole:.1%} of a whole render.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

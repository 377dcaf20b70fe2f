"""A small workspace of 77 labels, and a history of scripted trials for it. No model is called."""

import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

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

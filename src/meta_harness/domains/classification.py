"""Text in, one label or several out."""

from pathlib import Path
from typing import Any

from meta_harness.core.metrics import RATIOS
from meta_harness.domains.base import Attempt, Domain, failed
from meta_harness.harness.labels import normalize, read_label
from meta_harness.inputs.datasets.load import Dataset
from meta_harness.records import Grade, Sample

_GRADING = 2
"""Raised whenever an answer would be graded differently."""
_LONGEST_ANSWER = 2000


class Classification(Domain):
    """A trial scores 1 when its labels are exactly the sample's, after light normalising."""

    name = "classification"
    has_labels = True
    control = "nearest_neighbour"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._spellings: dict[tuple[str, str], dict[str, str]] = {}

    def seeds(self) -> dict[str, Path]:
        # The control goes first: it is free, and shows at once that data and sandbox work.
        return dict(sorted(super().seeds().items(), key=lambda seed: seed[0] != self.control))

    def identity(self) -> Any:
        return _GRADING

    def metrics(self, datasets: dict[str, Dataset]) -> set[str]:
        labels = {
            label for d in datasets.values() for sample in d.splits["search"] for label in sample.targets
        }
        averages = {f"{average}_{ratio}" for average in ("macro", "micro") for ratio in RATIOS}
        return super().metrics(datasets) | averages | {f"{r}:{label}" for r in RATIOS for label in labels}

    async def run_trial(self, sample: Sample, dataset: Dataset, attempt: Attempt) -> Grade:
        outcome = await attempt.solve(sample.input)
        if outcome.status != "ok":
            return failed(outcome)
        key = (dataset.name, sample.split)
        if key not in self._spellings:
            seen = [label for other in dataset.splits[sample.split] for label in other.targets]
            self._spellings[key] = {normalize(label): label for label in {*dataset.labels}} | {
                normalize(label): label for label in {*seen}
            }
        return grade(outcome.output, sample.targets, self._spellings[key])


def grade(output: Any, targets: tuple[str, ...], spellings: dict[str, str]) -> Grade:
    """`spellings` maps each known label's normal form to the way the data spells it."""
    problem = _problem(output)
    if problem:
        return Grade("invalid_output", error=problem)
    given = [output["label"]] if isinstance(output["label"], str) else output["label"]
    labels = tuple(sorted({_spell(label, spellings) for label in given}))
    return Grade("ok", float(set(labels) == set(targets)), "; ".join(labels), labels)


def _spell(label: str, spellings: dict[str, str]) -> str:
    return spellings.get(read_label(label, spellings), label.strip()[:_LONGEST_ANSWER])


def _problem(output: Any) -> str | None:
    if not isinstance(output, dict):
        return f"solve must return a dict with the key `label`, not {_type(output)}"
    if "label" not in output:
        return f"the result has no key `label`; its keys are {sorted(output)[:10]}"[:300]
    label = output["label"]
    wrong = [item for item in label if not isinstance(item, str)] if isinstance(label, list) else [label]
    if wrong and not isinstance(label, str):
        return f"`label` must be a string or a list of strings, but holds {_type(wrong[0])}"
    return None


def _type(value: Any) -> str:
    return "None" if value is None else type(value).__name__

"""The `math` domain."""

import asyncio
import json
import re
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from importlib.metadata import version
from pathlib import Path
from typing import Any

from meta_harness.core.config.task import DatasetConfig
from meta_harness.domains.base import Attempt, Domain, failed
from meta_harness.domains.math.data import as_text, first_solution, given_answer, load_problems, read_cell
from meta_harness.domains.math.grader import MAX_ANSWER_CHARS, Grader
from meta_harness.errors import InputError
from meta_harness.inputs.corpus.entries import Entry
from meta_harness.inputs.corpus.repeats import HeldOut, held_out
from meta_harness.inputs.datasets.load import Dataset, split_files
from meta_harness.records import Grade, Sample, Step, digest
from meta_harness.store.files import read_index, write_text, writing
from meta_harness.store.layout import Layout, for_reading

_GRADING = 3
"""Raised whenever an answer would be graded differently, or a document shaped differently."""
_PACKAGES = ("math-verify", "sympy")
_SEEDS = ("no_retrieval", "bm25", "router")


class Math(Domain):
    """A trial scores 1 when its answer is equivalent to the reference."""

    name = "math"
    decontaminates_train = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._grader = Grader()
        self._metadata: dict[str, dict[str, str]] = {}

    def seeds(self) -> dict[str, Path]:
        bundled = super().seeds()
        return {name: bundled[name] for name in _SEEDS}

    def installed_packages(self) -> dict[str, str]:
        return {name: version(name) for name in _PACKAGES}

    def identity(self) -> Any:
        return [_GRADING, *map(self.packages.get, _PACKAGES)]

    def load(self, name: str, table: DatasetConfig) -> Dataset:
        dataset, metadata = load_problems(self.root, name, table)
        self._metadata |= metadata
        splits, notes = dict(dataset.splits), list(dataset.notes)
        for split, file in split_files(table).items():
            if split != "train":
                splits[split] = self._gradable(file, splits[split], notes.append)
        if splits["train"]:
            others = [
                load_problems(self.root, other, each.model_copy(update={"train": None}))[0]
                for other, each in self.config.all_datasets().items()
                if other != name
            ]
            splits["train"] = HeldOut(held_out([dataset, *others])).without_repeats(splits["train"])
        if dropped := len(dataset.splits["train"]) - len(splits["train"]):
            notes.append(f"{table.train}: left out {dropped:,} that repeat a search, test or ood problem.")
        return replace(dataset, splits=splits, notes=tuple(notes))

    def labelled(self, sample: Sample, replaced: Sample | None = None) -> Sample:
        solved = read_cell(sample.target)
        if not solved.answer:
            raise InputError("The label has no final answer. Give it bare, or end with \\boxed{}.")
        target = as_text(solved) if sample.split == "train" else solved.answer
        return replace(sample, target=target, targets=(solved.answer,))

    def can_grade(self, sample: Sample) -> bool:
        return any(sample.targets)

    def shape_document(self, entry: Entry) -> Entry:
        """The label is the final answer, and the worked solution is in the metadata."""
        fields = {**entry.metadata, **self._metadata.get(entry.id, {})}
        answer, solution = read_cell(entry.label or "")
        fields["solution"] = first_solution(fields.get("solution", "")) or solution
        return entry._replace(label=answer or None, metadata=fields)

    async def close(self) -> None:
        await asyncio.to_thread(self._grader.close)

    async def run_trial(self, sample: Sample, dataset: Dataset, attempt: Attempt) -> Grade:
        outcome = await attempt.solve(sample.input)
        if outcome.status != "ok":
            return failed(outcome)
        if problem := _problem(outcome.output):
            return Grade("invalid_output", error=problem)
        answer = given_answer(_written(outcome.output["answer"]))
        reference = sample.targets[0]
        verdict = await self._grader.compare(reference, answer) if answer and reference else "no"
        attempt.record(_verdict_step(attempt.steps, answer, verdict == "yes"))
        feedback = "The answer is too long or too costly to evaluate." if verdict == "too_costly" else None
        return Grade("ok", float(verdict == "yes"), answer[:MAX_ANSWER_CHARS], feedback=feedback)

    def _gradable(self, file: str, samples: list[Sample], note: Callable[[str], None]) -> list[Sample]:
        """Without the samples that no harness could be graded on."""
        unreadable = self._unreadable(sorted({sample.target for sample in samples}))
        left_out = [sample for sample in samples if sample.target in unreadable]
        if not left_out:
            return samples
        first = f"such as {left_out[0].target[:60]!r} for {left_out[0].input[:60]!r}"
        if len(left_out) == len(samples):
            raise InputError(
                f"{self.root / file} has no final answer that can be read, {first}. Set `label` to a column "
                "of bare answers, or of solutions that end in \\boxed{} or `#### 18`."
            )
        note(f"{file}: left out {len(left_out):,} whose final answer cannot be read, {first}.")
        return [sample for sample in samples if sample.target not in unreadable]

    def _unreadable(self, references: list[str]) -> set[str]:
        """Remembered in the store, since parsing a few hundred answers takes seconds."""
        layout = for_reading(Layout(self.root))
        layout.ensure()
        path = layout.store / "references" / f"{digest(self.identity(), references)}.json"
        places = read_index(path).get("unreadable")
        if places is None:
            places = [at for at, each in enumerate(references) if not self._grader.is_readable(each)]
            with writing(path):
                path.parent.mkdir(exist_ok=True)
            write_text(path, json.dumps({"unreadable": places}))
        return {references[at] for at in places}


def _problem(output: Any) -> str | None:
    if not isinstance(output, dict) or "answer" not in output:
        return "solve must return a dict with the key `answer`"
    if isinstance(output["answer"], bool | list | dict):
        return f"`answer` must be a string, a number or None, not {type(output['answer']).__name__}"
    return None


def _written(answer: str | float | None) -> str:
    # In LaTeX the `e` of `1e-07` is Euler's number.
    if isinstance(answer, float):
        return f"{Decimal(repr(answer)):f}"
    return "" if answer is None else str(answer).strip()


def _verdict_step(steps: list[Step], answer: str, right: bool) -> Step:
    """What the `math_outcomes` view reads: the outcome, the route, and whether anything was retrieved."""
    cut_off = any(
        json.loads(step.detail or "{}").get("stop_reason") == "length"
        for step in steps
        if step.kind == "model"
    )
    outcome = "right" if right else "cut_off" if cut_off else "wrong_answer" if answer else "no_answer"
    routes = [step.output or "" for step in steps if (step.kind, step.input) == ("state", "route")]
    route = re.sub(r"[^\w -]", "", routes[-1])[:30] if routes else None
    retrieved = any(step.kind == "retrieve" and step.output not in (None, "[]") for step in steps)
    return Step("verdict", None, outcome, detail=json.dumps({"route": route, "retrieved": retrieved}))

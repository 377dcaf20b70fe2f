"""Makes samples of traces: a file for `init`, or labels for a workspace.

A label is the target that a trace states. A model's own answer becomes one only where the user says so.
"""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import orjson

from meta_harness.errors import InputError
from meta_harness.evaluation.joined import split_by_content
from meta_harness.evaluation.labels import waiting_labels
from meta_harness.evaluation.project import Project
from meta_harness.inputs.atif.credentials import Credentials
from meta_harness.inputs.atif.read import Imported, Row
from meta_harness.inputs.traces.conversation import ATTACHMENT, parsed
from meta_harness.proposer.folder.imported import SealedSamples
from meta_harness.records import MAIN_DATASET, OPEN_SPLITS, Sample, input_key
from meta_harness.release import require_servable
from meta_harness.serving.inputs import InputFormat
from meta_harness.serving.labels import Label, add_labels
from meta_harness.store.files import require_new, write_text
from meta_harness.traces.imports import erased_imports

Trust = Literal["passed", "all"] | None
"""Whose answers are right: those of the traces that passed, or of all that did not fail."""


@dataclass
class SampleCounts:
    """What became of the traces."""

    samples: int = 0
    unlabelled: int = 0
    from_answers: int = 0
    """Samples whose label is a model's answer."""
    left_out: Counter[str] = field(default_factory=Counter)
    """By reason."""


def write_samples(found: Iterable[Imported], out: Path, trust: Trust = None) -> SampleCounts:
    """Writes a new JSON Lines file. A label that is not known is empty, for the user to fill in."""
    require_new(out)
    if out.suffix.lower() != ".jsonl":
        raise InputError(f"Samples are written as JSON Lines, so end the name {out} in .jsonl.")
    counts = SampleCounts()
    rows = [row for row, _ in _samples(found, trust, counts)]
    if rows:
        write_text(out, "".join(orjson.dumps(row).decode() + "\n" for row in rows))
    counts.samples, counts.unlabelled = len(rows), sum(not row["label"] for row in rows)
    counts.from_answers = sum(row["label_from"] == "answer" for row in rows)
    return counts


def add_samples(workspace: Project, found: Iterable[Imported], trust: Trust = None) -> SampleCounts:
    """Adds the labelled ones, all or none, to train or search: a proposer may have read their traces."""
    require_servable(workspace)
    counts = SampleCounts()
    with workspace.analysis(register_edits=False) as analysis:
        stored = analysis.rows("select sample_id, dataset, split, input from samples")
        waiting = waiting_labels(workspace, analysis)
        input_format, erased = InputFormat.stored(workspace, analysis), erased_imports(analysis)
    task = workspace.config.task
    present = [Sample(**row, target="", targets=()) for row in stored]
    # A label that was sent in may yet join the test split.
    present += [
        Sample("", MAIN_DATASET, split, row["input"], "", ())
        for row in waiting
        if row["targets"]
        for split in [row["wanted_split"] or split_by_content(row["input_key"], task)]
    ]
    known = {input_key(sample.input) for sample in present}
    has_columns = isinstance(task.input, tuple) and len(task.input) > 1
    samples = _samples((each for each in found if each.row["import_id"] not in erased), trust, counts)
    sealed = SealedSamples(present).touched(
        [(each.row | {"input": row["input"]}, each.steps) for row, each in samples]
    )
    labels = []
    for (row, each), is_sealed in zip(samples, sealed, strict=True):
        if is_sealed:
            counts.left_out["quoting a sealed sample"] += 1
        elif not row["label"]:
            counts.unlabelled += 1
        else:
            given = parsed(row["input"]) if has_columns else row["input"]
            if (key := input_key(input_format.text(given))) in known:
                counts.left_out["in the data already"] += 1
                continue
            split = "search" if split_by_content(key, task) == "search" else "train"
            labels.append(Label(row["label"], given, split=split, person=each.person))
            counts.from_answers += row["label_from"] == "answer"
    counts.samples = add_labels(workspace, labels, "import")
    return counts


def _samples(found: Iterable[Imported], trust: Trust, counts: SampleCounts) -> list[tuple[Row, Imported]]:
    """One for each input. A stated target beats an answer, and labels that disagree leave none."""
    mask = Credentials(os.environ).mask
    by_input: dict[str, list[tuple[Row, Imported]]] = {}
    for each in found:
        row = each.row
        if row.get("split") not in (None, *OPEN_SPLITS):
            counts.left_out["of a split other than train or search"] += 1
        elif not (each.has_one_input and row["input"].strip()):
            counts.left_out["with no input, or several messages from the user"] += 1
        elif ATTACHMENT.search(row["input"]):
            counts.left_out["with an image or another file, which is not kept"] += 1
        else:
            answer, outcomes = (
                row.get("prediction") or "",
                ("passed", "unknown") if trust == "all" else (trust,),
            )
            is_trusted = answer and row["outcome"] in outcomes and not row.get("error")
            source = "target" if row.get("target") else "answer" if is_trusted else ""
            label = row.get("target") or (answer if is_trusted else "")
            sample = {
                "input": row["input"],
                "label": label,
                "label_from": source,
                "unreviewed_answer": answer,
            }
            sample = mask(sample) | {"trace": row["import_id"]}
            by_input.setdefault(input_key(sample["input"]), []).append((sample, each))
    chosen = []
    for same in by_input.values():
        sample, each = max(same, key=lambda pair: ("", "answer", "target").index(pair[0]["label_from"]))
        if len({input_key(row["label"]) for row, _ in same if row["label_from"] == sample["label_from"]}) > 1:
            sample |= {"label": "", "label_from": ""}
        chosen.append((sample, each))
        if same[1:]:
            counts.left_out["repeating an input"] += len(same) - 1
    return chosen

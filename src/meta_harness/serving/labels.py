"""Takes labels in at any time. They join the data when a search begins."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from meta_harness.analysis.connection import Analysis, Row
from meta_harness.errors import InputError
from meta_harness.evaluation.project import Project
from meta_harness.harness.labels import clean, normalize
from meta_harness.inputs.datasets.table import MAX_CELL_CHARS
from meta_harness.records import MAIN_DATASET, OPEN_SPLITS, Sample, input_key
from meta_harness.release import require_servable
from meta_harness.serving.inputs import Input, InputFormat
from meta_harness.serving.request_log import rows_in, served_inputs
from meta_harness.store.people import person_of
from meta_harness.store.tables import Store, microseconds

MAX_LABELS = 100
"""For one input."""


@dataclass(frozen=True)
class Label:
    """The right answer to an input, or to the input of a served request."""

    label: str | Sequence[str] | None
    """None withdraws the label that was sent for this input."""
    input: Input | bytes | None = None
    request_id: str | None = None
    split: str | None = None
    """`train` or `search`, for an input that a proposer may have seen. Ignored if it has a split already."""
    person: str | int | None = None
    """Whose input it is, for `erase`. A served request's is known already."""


def add_labels(workspace: Project, labels: Sequence[Label], source: str = "python") -> int:
    """Stores all or none, and returns how many were new or changed. Never waits for a running search.

    A later label of the same input replaces the earlier. Raises InputError for the first that is wrong.
    """
    require_servable(workspace)
    with workspace.analysis(register_edits=False) as analysis:
        return LabelWriter().add(workspace, analysis, labels, source)


class LabelWriter:
    """Remembers the stored labels, so that a server reads each of their many small files once."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._read: set[str] = set()
        self._current: dict[str, Row] = {}
        self._placed: set[str] = set()
        """The inputs for which a split was asked."""

    def add(self, workspace: Project, analysis: Analysis, labels: Sequence[Label], source: str) -> int:
        """As `add_labels`. One caller at a time."""
        require_servable(workspace)
        store, at = Store(workspace.layout.store), microseconds(time.time())
        inputs = served_inputs(analysis, [each.request_id for each in labels if each.request_id])
        vocabulary = _Vocabulary(workspace, analysis)
        input_format = InputFormat.stored(workspace, analysis)
        latest: dict[str, Row] = {}
        people = []
        for each in labels:
            text = _input(each, inputs, input_format)
            key, targets = input_key(text), () if each.label is None else vocabulary.targets(each.label)
            if targets:
                workspace.domain.labelled(
                    Sample("", MAIN_DATASET, "search", text, "; ".join(targets), targets)
                )
            if person := person_of(each.person):
                people.append({"at": at, "person": person, "request_id": each.request_id, "input_key": key})
            row = latest.setdefault(key, {"at": at, "input_key": key, "source": source, "wanted_split": None})
            row.update(input=text, targets=list(targets), request_id=each.request_id)
            row["wanted_split"] = each.split or row["wanted_split"]
        self._read_new_files(analysis)
        # First, so that no kill leaves a label that cannot be told to be the person's.
        if people:
            store.append("people", people)
        if new := list(filter(self._is_new, latest.values())):
            store.append("labels", new)
        return len(new)

    def _read_new_files(self, analysis: Analysis) -> None:
        folder = analysis.generation / "labels"
        if folder != self._folder:
            # An erasure may have taken rows out.
            self._folder, self._read, self._current, self._placed = folder, set(), {}, set()
        names = set(os.listdir(folder))
        query = 'select input_key, epoch_us("at") as "at", targets, wanted_split from {}'
        for row in rows_in(analysis, folder, list(names - self._read), query):
            if row["at"] >= self._current.get(row["input_key"], row)["at"]:
                self._current[row["input_key"]] = row
            if row["wanted_split"]:
                self._placed.add(row["input_key"])
        self._read = names

    def _is_new(self, row: Row) -> bool:
        key = row["input_key"]
        changed = row["targets"] != self._current.get(key, {}).get("targets", [])
        return changed or bool(row["targets"] and row["wanted_split"] and key not in self._placed)


def _input(label: Label, served: dict[str, str], input_format: InputFormat) -> str:
    if (label.input is None) == (label.request_id is None):
        raise InputError("Give a label with either `request_id` or `input`.")
    if label.split not in (None, *OPEN_SPLITS):
        raise InputError("A label's `split` can only be train or search.")
    if label.request_id is not None and label.request_id not in served:
        raise InputError(f"No served request has the id {label.request_id[:40]!r}. Send its `input` instead.")
    text = (
        input_format.text(served[label.request_id])
        if label.request_id
        else input_format.receive(label.input or "")
    )
    if len(text) > MAX_CELL_CHARS:
        raise InputError(f"A labelled input has {MAX_CELL_CHARS:,} characters at most.")
    return text


class _Vocabulary:
    """What a label may be. A misspelt one would otherwise become a class of its own."""

    def __init__(self, workspace: Project, analysis: Analysis) -> None:
        task, self._categorical = workspace.config.task, workspace.domain.has_labels
        self._separator = task.label_separator
        query = "select distinct targets from samples where dataset = ? and ? order by targets"
        found = [row["targets"] for row in analysis.rows(query, [MAIN_DATASET, self._categorical])]
        self._several = self._separator is not None or any(len(targets) > 1 for targets in found)
        self._known = {
            normalize(label): label.strip() for targets in (task.labels, *found) for label in targets
        }

    def targets(self, label: str | Sequence[str]) -> tuple[str, ...]:
        if isinstance(label, str):
            label = label.split(self._separator) if self._separator and self._categorical else [label]
        given = [text for each in label if (text := clean(each))]
        if not 0 < len(given) <= MAX_LABELS or sum(map(len, given)) > MAX_CELL_CHARS:
            raise InputError(f"Give 1 to {MAX_LABELS} labels, of {MAX_CELL_CHARS:,} characters at most.")
        if len(given) > 1 and not self._several:
            raise InputError("An input of this task has one label, not several.")
        if not self._categorical:
            return tuple(given)
        if unknown := [text for text in given if normalize(text) not in self._known]:
            raise InputError(
                f"{unknown[0][:60]!r} is not a label of this task. Mend it, or add it to `[task] labels`."
            )
        return tuple(sorted({self._known[normalize(text)] for text in given}))

"""Merges the labels that were sent in with the rows of the files."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from meta_harness.core.config.task import DatasetConfig
from meta_harness.errors import InputError
from meta_harness.harness.labels import normalize
from meta_harness.inputs.datasets.load import Dataset
from meta_harness.records import MAIN_DATASET, OPEN_SPLITS, Sample, digest, input_key
from meta_harness.store.layout import Layout

if TYPE_CHECKING:
    from meta_harness.domains.base import Domain

Joined = dict[str, dict[str, Any]]
"""By `input_key`, in the order of joining: each row's `input`, `split` and `targets`.

A withdrawn label leaves its row with no `targets`, so that the input never comes back in another split.
"""


def split_by_content(key: str, table: DatasetConfig) -> str:
    from meta_harness.inputs.datasets.split import SHARES

    place = int(key, 16) / 16 ** len(key)
    if place < SHARES["search"]:
        return "search"
    return "test" if table.test and place < SHARES["search"] + SHARES["test"] else "train"


def read_joined(layout: Layout) -> Joined:
    try:
        return dict(json.loads(layout.joined.read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        raise InputError(f"{layout.joined} is damaged. Restore it from a copy of the workspace.") from None


def with_joined(domain: "Domain", datasets: dict[str, Dataset], joined: Joined) -> dict[str, Dataset]:
    """A label replaces that of the same input in the files, and any other joins its own split."""
    if not joined:
        return datasets
    main = datasets[MAIN_DATASET]
    spellings = {normalize(label): label for label in main.labels}

    def labelled(split: str, text: str, given: list[str], old: Sample | None) -> Sample:
        targets = tuple(spellings.get(normalize(label), label) for label in given)
        if old and set(old.targets) == set(targets):
            return old
        identity = digest(MAIN_DATASET, split, text, sorted(targets), old and old.sample_id, length=12)
        return domain.labelled(Sample(identity, MAIN_DATASET, split, text, "; ".join(targets), targets), old)

    splits: dict[str, list[Sample]] = {split: [] for split in main.splits}
    others = (
        rows for dataset in datasets.values() if dataset is not main for rows in dataset.splits.values()
    )
    placed = {input_key(sample.input) for rows in others for sample in rows}
    for split, samples in main.splits.items():
        for sample in samples:
            key = input_key(sample.input)
            row = joined.get(key)
            # An input that a search has seen stays unsealed, even if a sealed file has it now.
            if row and row["split"] in OPEN_SPLITS and split not in OPEN_SPLITS:
                continue
            placed.add(key)
            given = row and row["targets"]
            splits[split].append(labelled(split, sample.input, given, sample) if given else sample)
    new = [
        row for key, row in joined.items() if key not in placed and row["split"] in splits and row["targets"]
    ]
    notes = main.notes
    if new and (missing := domain.missing_columns()):
        train = [row for row in new if row["split"] == "train"]
        left_out = f", and {len(new) - len(train):,} of search or test are left out" * (train != new)
        notes += (
            f"Labels for new inputs are not scored, as they lack the columns {', '.join(missing)}: "
            f"{len(train):,} are in train{left_out}. To have one scored, add its row to the search file.",
        )
        new = train
    for row in new:
        splits[row["split"]].append(labelled(row["split"], row["input"], row["targets"], None))
    return _cleaned(domain, datasets | {MAIN_DATASET: replace(main, splits=splits, notes=notes)})


def _cleaned(domain: "Domain", datasets: dict[str, Dataset]) -> dict[str, Dataset]:
    """With the train split and the label set as the domain would have made them from files."""
    main = datasets[MAIN_DATASET]
    train = main.splits["train"]
    if domain.decontaminates_train:
        from meta_harness.inputs.corpus.repeats import HeldOut, held_out

        train = HeldOut(held_out(datasets.values())).without_repeats(train)
    labels = {label for sample in train for label in sample.targets} if domain.has_labels else set()
    main = replace(main, splits=main.splits | {"train": train}, labels=tuple(sorted({*main.labels, *labels})))
    return datasets | {MAIN_DATASET: main}

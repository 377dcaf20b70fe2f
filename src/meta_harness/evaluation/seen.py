"""The inputs that a search has seen. None of them is ever sealed, whichever file has it later."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby
from typing import TYPE_CHECKING

import orjson

from meta_harness.core.text import counted
from meta_harness.errors import InputError
from meta_harness.inputs.datasets.load import Dataset
from meta_harness.records import OPEN_SPLITS, input_key
from meta_harness.store.damage import is_readable
from meta_harness.store.files import read_index, write_text
from meta_harness.store.generations import Generations
from meta_harness.store.layout import Layout

if TYPE_CHECKING:
    from meta_harness.evaluation.task import Task


def seen_keys(layout: Layout) -> set[str]:
    """By `input_key`. Where trials ran and there is no record, every input that was ever open counts."""
    if keys := read_index(layout.seen).get("keys"):
        return set(keys)
    generations = Generations(layout.store)
    if not generations.has_rows("trials"):
        return set()
    import pyarrow.parquet as pq

    return {
        input_key(text)
        for path in generations.current.glob("samples/*.parquet")
        if is_readable(str(path), thorough=True)
        for batch in pq.ParquetFile(path).iter_batches(columns=["split", "input"])
        for split, text in zip(batch["split"].to_pylist(), batch["input"].to_pylist(), strict=True)
        if split in OPEN_SPLITS and text is not None
    }


def remember_open_splits(layout: Layout, task: "Task") -> None:
    """Call it before the train and search rows are shown or tuned on. Needs the writer's lock."""
    marker = layout.seen.with_name("seen-data.json")
    if not layout.seen.exists() or read_index(marker).get("samples") != task.scope.samples:
        remember(layout, _open_inputs(task.datasets))
        write_text(marker, orjson.dumps({"samples": task.scope.samples}).decode())


def remember(layout: Layout, inputs: Iterable[str]) -> None:
    """Needs the writer's lock."""
    keys = sorted(chain(seen_keys(layout), map(input_key, inputs)))
    write_text(layout.seen, orjson.dumps({"keys": [key for key, _ in groupby(keys)]}).decode())


def without_seen(datasets: dict[str, Dataset], seen: set[str]) -> dict[str, Dataset]:
    """Leaves out of the sealed splits each input that was seen and is in no open split now.

    One that still is open is for its loader to judge: conversations may share an opening.
    """
    found = {
        sample.sample_id: key
        for dataset in datasets.values()
        for split, samples in dataset.splits.items()
        for sample in samples
        if seen and split not in OPEN_SPLITS and (key := input_key(sample.input)) in seen
    }
    if not found:
        return datasets
    still_open = set(map(input_key, _open_inputs(datasets)))
    moved = {sample_id for sample_id, key in found.items() if key not in still_open}
    cleaned = {}
    for name, dataset in datasets.items():
        splits, notes = dict(dataset.splits), list(dataset.notes)
        for split, samples in dataset.splits.items():
            splits[split] = [sample for sample in samples if sample.sample_id not in moved]
            if count := len(samples) - len(splits[split]):
                if not splits[split]:
                    raise InputError(
                        f"An earlier search saw every row of the {split} split of `{name}`, so none can be "
                        "sealed. Give it new rows, or start a new workspace."
                    )
                notes.append(
                    f"The {split} split leaves out {counted(count, 'row')} that an earlier search saw."
                )
        cleaned[name] = replace(dataset, splits=splits, notes=tuple(notes))
    return cleaned


def _open_inputs(datasets: dict[str, Dataset]) -> Iterator[str]:
    return (
        s.input for each in datasets.values() for split in OPEN_SPLITS for s in each.splits.get(split, ())
    )

"""The rows of the data, stored for SQL."""

from collections.abc import Iterable, Iterator
from typing import Any

from meta_harness.records import Sample
from meta_harness.store.tables import Store

_GROUP_CHARACTERS = 8_000_000


def store_samples(store: Store, name: str, samples: Iterable[Sample]) -> None:
    """Writes them as the file `name`, unless that exists."""
    if not store.path("samples", name).exists():
        store.append_groups("samples", _groups(samples), name=name)


def _groups(samples: Iterable[Sample]) -> Iterator[list[tuple[Any, ...]]]:
    rows: list[tuple[Any, ...]] = []
    characters = 0
    for sample in samples:
        if characters >= _GROUP_CHARACTERS:
            yield rows
            rows, characters = [], 0
        text = sample.input
        rows.append((sample.dataset, sample.split, sample.sample_id, text, sample.target, sample.targets))
        characters += len(text) + len(sample.target)
    yield rows

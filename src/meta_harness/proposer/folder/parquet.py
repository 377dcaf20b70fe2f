"""Writes the proposer's Parquet files a few megabytes at a time, however long the inputs are."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from meta_harness.records import Sample
from meta_harness.store.files import staging

T = TypeVar("T")

GROUP_BYTES = 4_000_000
_GROUP_ROWS = 16_384


def batches(items: Iterable[T], size: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Consecutive groups. Each ends with the item that brings its total size to `limit`."""
    batch, total = [], 0
    for item in items:
        batch.append(item)
        if (total := total + size(item)) >= limit:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def in_groups(rows: pa.Table) -> Iterator[pa.Table]:
    size = int(min(_GROUP_ROWS, 1 + len(rows) * GROUP_BYTES // (rows.nbytes or 1)))
    return (rows.slice(at, size) for at in range(0, len(rows) or 1, size))


def with_inputs(samples: Mapping[str, Sample], rows: pa.Table) -> Iterator[pa.Table]:
    """In groups of a few megabytes."""
    column = rows.schema.get_field_index("input")
    for group in in_groups(rows):
        inputs, at = (samples[each].input for each in group["sample_id"].to_pylist()), 0
        for texts in batches(inputs, len, GROUP_BYTES) if len(group) else [[]]:
            yield group.slice(at, len(texts)).set_column(column, "input", pa.array(texts, pa.string()))
            at += len(texts)


def write_parquet(groups: Iterator[pa.Table], path: Path) -> None:
    first = next(groups)
    short = [name for name in first.schema.names if name not in ("input", "output", "detail", "thinking")]
    # Staged outside the table's folder, where a query would read it. The store removes what a crash leaves.
    with staging(path.parents[2]) as temporary:
        with (
            temporary.open("wb") as file,
            pq.ParquetWriter(
                file,
                first.schema,
                compression="zstd",
                store_schema=False,
                write_statistics=short,
                use_dictionary=short,
            ) as writer,
        ):
            for group in filter(len, chain([first], groups)):
                writer.write_table(group)
        temporary.replace(path)

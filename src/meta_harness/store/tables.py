"""Typed, immutable Parquet files, one folder a table."""

import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from meta_harness.records import Sample
from meta_harness.store.files import TEMPORARY_GLOB, staging, sync, writing
from meta_harness.store.generations import Generations
from meta_harness.store.schema import SCHEMAS

EMPTY = "0"
"""The name of each table's file with no rows."""
_ABANDONED_AFTER_S = 3600
_GROUP_CHARACTERS = 4_000_000
_SMALL_ROWS = 2000
_SMALL_BYTES = 1_000_000
_KEYS = {"candidate", "split", "sample_id", "trial_id", "iteration", "import_id", "request_id"}
# No query skips a file by the least and greatest of these, which would be stored whole, several times.
_FREE_TEXT = {
    "input",
    "output",
    "detail",
    "error",
    "feedback",
    "source",
    "message",
    "reasoning",
    "observation",
}


def microseconds(epoch_s: float) -> int:
    """A time as timestamp columns take it."""
    return int(epoch_s * 1e6)


def parquet_writer(file: BinaryIO, schema: pa.Schema, *, small: bool = False) -> pq.ParquetWriter:
    """Much of a `small` file is its footer, and it is quick to compress hard. It needs no dictionary."""
    return pq.ParquetWriter(
        file,
        schema,
        compression="zstd",
        compression_level=9 if small else 1,
        use_dictionary=not small,
        write_statistics=[
            name for name in schema.names if (name in _KEYS if small else name not in _FREE_TEXT)
        ],
        store_schema=False,
        write_page_checksum=True,
    )


class Store:
    """Appends to the tables, from any process. A file never changes, so readers need no lock.

    A table takes each `name` once: rows that come under it again are dropped, also after compaction.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.generations = Generations(folder)

    def create(self) -> None:
        """Gives each table an empty file, so that its columns are known before its first row."""
        with writing(self.folder):
            self.generations.folder.mkdir(exist_ok=True)
        for table in SCHEMAS:
            if not self.path(table, EMPTY).exists():
                self.append(table, [], name=EMPTY)

    def path(self, table: str, name: str) -> Path:
        """Where a file is until compaction merges it. Those of `samples` are never merged."""
        return self.generations.current / table / f"{name}.parquet"

    def append(self, table: str, rows: Sequence[Mapping[str, Any]], *, name: str | None = None) -> None:
        """Writes rows as one file. Absent columns are null; times are datetimes or `microseconds`."""
        self._write(table, pa.Table.from_pylist(list(rows), SCHEMAS[table]), name)

    def append_tuples(
        self, table: str, rows: Sequence[tuple[Any, ...]], *, name: str | None = None, prefix: str = ""
    ) -> None:
        """The same for rows in the schema's column order, which is several times quicker.

        Compaction puts files without a `name` together by their `prefix`.
        """
        self._write(table, _from_tuples(table, rows), name, prefix)

    def append_groups(self, table: str, groups: Iterable[Sequence[tuple[Any, ...]]], *, name: str) -> None:
        """One file of such rows, with only one group of them in memory at a time."""
        tables = (_from_tuples(table, rows) for rows in groups)
        self._write(table, next(tables), name, more=tables)

    def sweep(self) -> None:
        """Finishes or removes what a killed process left half-written."""
        with writing(self.folder), self.generations.locked():
            folders = (self.folder.parent, self.folder, *self.folder.glob("*/"))
        for path in (path for folder in folders for path in folder.glob(TEMPORARY_GLOB)):
            # A younger one may be a reader's, which can also rename it at any moment.
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_S:
                    path.unlink()

    def _write(
        self, table: str, rows: pa.Table, name: str | None, prefix: str = "", more: Iterable[pa.Table] = ()
    ) -> None:
        small = rows.num_rows < _SMALL_ROWS and rows.nbytes < _SMALL_BYTES
        stem = name or f"{prefix}{time.time_ns():x}-{secrets.token_hex(4)}"
        with staging(self.generations.folder) as temporary, writing(self.path(table, stem)):
            with temporary.open("wb") as file, parquet_writer(file, rows.schema, small=small) as writer:
                for group in chain([rows], more):
                    writer.write_table(group)
            sync(temporary)
            self.generations.add(temporary, table, f"{stem}.parquet", unique=not name)


def _from_tuples(table: str, rows: Sequence[tuple[Any, ...]]) -> pa.Table:
    schema = SCHEMAS[table]
    columns = list(zip(*rows, strict=True)) or [()] * len(schema)
    arrays = [pa.array(column, field.type) for column, field in zip(columns, schema, strict=True)]
    return pa.Table.from_arrays(arrays, schema=schema)


def store_samples(store: Store, name: str, samples: Iterable[Sample]) -> None:
    """Writes the data's rows, for SQL, as the file `name`, unless that exists."""
    if not store.path("samples", name).exists():
        store.append_groups("samples", _sample_groups(samples), name=name)


def _sample_groups(samples: Iterable[Sample]) -> Iterator[list[tuple[Any, ...]]]:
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

"""Merges small Parquet files into the next generation of the tables."""

import glob
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import duckdb
import pyarrow as pa

from meta_harness.core.resources import connect_duckdb
from meta_harness.errors import MetaHarnessError
from meta_harness.store.files import atomic, writing
from meta_harness.store.generations import MERGED, Generations, link
from meta_harness.store.schema import SCHEMAS
from meta_harness.store.tables import EMPTY, parquet_writer

_SMALL_BYTES = 8_000_000
_BATCH_BYTES = 32_000_000
_BATCH_FILES = 2000
_GROUP_ROWS = 16_384
_GROUP_BYTES = 16_000_000
# The views read a file of these tables by its name.
_READ_BY_NAME = ("samples",)
# With these in order, the statistics of a row group tell whether it holds a candidate or a trial.
_SORTED_BY = ("candidate", "sample_id", "trial_id", "import_id", "iteration", "at", "step")


@dataclass(frozen=True)
class Compacted:
    """The Parquet files that queries read, before and after."""

    files_before: int
    files_after: int


def compact_tables(generations: Generations) -> Compacted:
    """Needs the writer's lock. Until the last rename, it touches nothing that a reader or appender uses."""
    with writing(generations.folder):
        generations.retire()
        current = generations.current
        before = _count_files(current)
        batches = [
            batch for table in SCHEMAS if table not in _READ_BY_NAME for batch in _batches(current / table)
        ]
        if batches:
            try:
                _build(generations, batches)
            finally:
                generations.retire()
        after = _count_files(generations.current)
    return Compacted(before, after)


def _build(generations: Generations, batches: list[list[Path]]) -> None:
    current, draft = generations.current, generations.draft
    draft.mkdir()
    merged: dict[Path, list[str]] = {}
    for batch in batches:
        folder = draft / batch[0].parent.name
        folder.mkdir(exist_ok=True)
        _merge(batch, folder / f"+merged-{secrets.token_hex(8)}.parquet")
        merged.setdefault(batch[0].parent, []).extend(file.name for file in batch)
    done = {table.name: {MERGED, *names} for table, names in merged.items()}
    for table, names in merged.items():
        earlier = (table / MERGED).read_bytes() if (table / MERGED).exists() else b"\n"
        with atomic(draft / table.name / MERGED) as temporary:
            temporary.write_bytes(earlier + os.fsencode("\n".join(names) + "\n"))

    def link_the_rest() -> None:
        for table in current.iterdir():
            seen = done.setdefault(table.name, set())
            for name in set(os.listdir(table) if table.is_dir() else ()) - seen:
                link(table / name, draft / table.name / name)
                seen.add(name)

    link_the_rest()
    with generations.locked():
        # Appenders wait only while what they added meanwhile is linked.
        link_the_rest()
        generations.switch()


def _count_files(generation: Path) -> int:
    return len(list(generation.glob("*/*.parquet")))


def _batches(table: Path) -> list[list[Path]]:
    """Small files in order of name, which keeps a candidate's together."""
    batches: list[list[Path]] = [[]]
    total = 0
    for file in sorted(table.glob("*.parquet")):
        if file.stem != EMPTY and (size := file.stat().st_size) < _SMALL_BYTES:
            if total + size > _BATCH_BYTES or len(batches[-1]) == _BATCH_FILES:
                batches.append([])
                total = 0
            batches[-1].append(file)
            total += size
    return [batch for batch in batches if len(batch) > 1]


def _merge(files: list[Path], target: Path) -> None:
    schema = SCHEMAS[target.parent.name]
    keys = ", ".join(f'"{key}"' for key in _SORTED_BY if key in schema.names)
    query = "from read_parquet(?, hive_partitioning = false)" + (f" order by {keys}" if keys else "")
    try:
        with (
            tempfile.TemporaryDirectory() as spill,
            connect_duckdb(temp_directory=spill, memory_limit="1GB") as connection,
            atomic(target) as temporary,
            temporary.open("wb") as file,
            parquet_writer(file, schema) as writer,
        ):
            rows = connection.sql(query, params=[[glob.escape(str(path)) for path in files]])
            for group in _row_groups(rows.to_arrow_reader(512)):
                writer.write_table(group.cast(schema))
    except (duckdb.Error, pa.ArrowException) as error:
        raise MetaHarnessError(
            f"Could not compact {files[0].parent}, so it stays as it is: {error}"
        ) from error


def _row_groups(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    group: list[pa.RecordBatch] = []
    rows = size = 0
    for batch in batches:
        group.append(batch)
        rows, size = rows + batch.num_rows, size + batch.nbytes
        if rows >= _GROUP_ROWS or size >= _GROUP_BYTES:
            yield pa.Table.from_batches(group)
            group, rows, size = [], 0, 0
    if group:
        yield pa.Table.from_batches(group)

"""Merges the tables by row, since compaction and rewriting move rows between files on every machine.

Each synced file has a list of its rows' digests, which outlives it. So a row that either side has removed
can be told from one that the other has added.
"""

import glob
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from meta_harness.core.text import literal
from meta_harness.errors import MetaHarnessError
from meta_harness.store.compaction import bounded_duckdb, row_groups
from meta_harness.store.files import atomic
from meta_harness.store.generations import rewritten_name
from meta_harness.store.layout import Layout
from meta_harness.store.remote import paths
from meta_harness.store.remote.manifest import Content
from meta_harness.store.remote.transfer import Source
from meta_harness.store.schema import SCHEMAS
from meta_harness.store.tables import parquet_writer

Digests = NDArray[np.uint64]
BY_NAME = "samples"
"""Its files are named after their content, and are merged as files."""
_NONE: Digests = np.empty(0, "<u8")


@contextmanager
def connect() -> Iterator[duckdb.DuckDBPyConnection]:
    try:
        with bounded_duckdb() as connection:
            yield connection
    except (duckdb.Error, pa.ArrowException) as error:
        raise MetaHarnessError(
            f"Could not read a table: {error}. `meta-harness doctor` finds and repairs damaged files."
        ) from error


def reading(files: Iterable[Path]) -> str:
    """SQL for the rows of these files, each with the column `file`."""
    names = ", ".join(literal(glob.escape(str(file))) for file in files)
    return f"read_parquet([{names}], hive_partitioning = false, filename = 'file')"


def digest_sql(table: str) -> str:
    """Of a whole row, and the same on every machine."""
    columns = (
        f'epoch_us("{f.name}")' if pa.types.is_timestamp(f.type) else f'"{f.name}"' for f in SCHEMAS[table]
    )
    return f"(md5_number(json_array({', '.join(columns)})::varchar) >> 65)::ubigint"


def digests_path(content: Content) -> str:
    return paths.ROWS + content.sha256


def store_digests(layout: Layout, files: Mapping[str, Source]) -> None:
    """For those of these files of tables that have none yet."""
    lacking: dict[str, dict[str, Path]] = defaultdict(dict)
    for path, source in files.items():
        if has_digests(path) and not (target := paths.place(layout, digests_path(source.content))).exists():
            lacking[paths.table_of(path)][str(source.file)] = target
    if not lacking:
        return
    with connect() as connection:
        for table, targets in lacking.items():
            rows = reading(map(Path, targets))
            query = f"select file, list({digest_sql(table)}) as digests from {rows} group by file"
            found = connection.sql(query).to_arrow_table()
            lists = dict(zip(found["file"].to_pylist(), found["digests"], strict=True))
            for file, target in targets.items():
                digests = np.unique(lists[file].values.to_numpy()) if file in lists else _NONE
                with atomic(target) as temporary:
                    temporary.write_bytes(digests.astype("<u8").tobytes())


def by_table(files: Mapping[str, Source]) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = defaultdict(list)
    for path, source in files.items():
        if path.startswith(paths.TABLES):
            found[paths.table_of(path)].append(source.file)
    return found


def has_digests(path: str) -> bool:
    return path.startswith(paths.TABLES) and paths.table_of(path) != BY_NAME


@dataclass
class TableMerge:
    """What becomes of one table's files, by name. Those on both sides stay as they are."""

    mine: dict[str, Path] = field(default_factory=dict)
    """Made here since the last sync."""
    theirs: dict[str, Path] = field(default_factory=dict)
    """On the remote, and new to this workspace or lost by it."""
    leaving: set[str] = field(default_factory=set)
    """Local files whose place others take."""
    added: list[Path] = field(default_factory=list)
    old: Digests = field(default_factory=_NONE.copy)
    """The rows of `mine` and `theirs` that are not new."""
    has_new_rows: bool = False
    """Whether the remote has added rows."""

    def replace(self, side: dict[str, Path], name: str, file: Path | None) -> None:
        del side[name]
        if side is self.mine:
            self.leaving.add(name)
        if file:
            side[file.name] = file


def merge_table(
    connection: duckdb.DuckDBPyConnection,
    layout: Layout,
    table: str,
    base: Mapping[str, Content],
    local: Mapping[str, Source],
    remote: Mapping[str, Source],
    lost: Collection[str],
    folder: Path,
) -> TableMerge:
    """Leaves each row in one file, and none that either side has removed. New files go into `folder`.

    The three sides hold this table's files by name. The digests of all that differ must be stored.
    """
    was = set(base.items())
    here = {(name, source.content) for name, source in local.items()}
    there = {(name, source.content) for name, source in remote.items()}
    missing = {each for each in was if each[0] in lost}
    replaced_here, replaced_there = was - here - missing, was - there
    mine, theirs = here - was - there, there - here - replaced_here
    merge = TableMerge(
        {name: local[name].file for name, _ in mine},
        {name: remote[name].file for name, _ in theirs},
        {name for name, _ in replaced_there & here},
    )
    if table == BY_NAME:
        for name in merge.mine.keys() & merge.theirs.keys():
            merge.replace(merge.mine, name, None)
        return merge
    if not (theirs or replaced_there):
        return merge

    def digests(files: Iterable[tuple[str, Content]]) -> Digests:
        found = (np.fromfile(paths.place(layout, digests_path(each)), "<u8") for _, each in files)
        return np.concatenate([_NONE, *found])

    def take_out(rows: Digests, files: Iterable[tuple[str, Content]], side: dict[str, Path]) -> None:
        rows.sort()
        for name, content in files:
            own = digests([(name, content)])
            if len(unwanted := own[_among(own, rows)]) == len(own):
                merge.replace(side, name, None)
            elif len(unwanted):
                connection.register("unwanted", pa.table({"digest": unwanted}))
                query = f"from {reading([side[name]])} where {digest_sql(table)} not in (from unwanted)"
                # The join mixes row groups, and a trial's steps must stay together.
                query += " order by file_row_number"
                merge.replace(side, name, write_rows(connection, table, query, folder))

    merge.old = np.sort(digests(replaced_here | replaced_there))
    merge.has_new_rows = not all(_among(digests([each]), merge.old).all() for each in theirs)
    if replaced_here:
        take_out(np.setdiff1d(digests(replaced_here), digests(here - was)), theirs, merge.theirs)
    if mine:
        take_out(digests(replaced_there | (there - was) | missing), mine, merge.mine)
    return merge


def _among(rows: Digests, ordered: Digests) -> NDArray[np.bool_]:
    return np.searchsorted(ordered, rows, "right") > np.searchsorted(ordered, rows, "left")


def write_rows(connection: duckdb.DuckDBPyConnection, table: str, query: str, folder: Path) -> Path | None:
    """A new file in `folder`, unless the query has no rows."""
    schema, count = SCHEMAS[table], 0
    target = folder / rewritten_name()
    with atomic(target) as temporary, temporary.open("wb") as file, parquet_writer(file, schema) as writer:
        for group in row_groups(connection.sql(query).to_arrow_reader(512)):
            writer.write_table(group.select(schema.names).cast(schema))
            count += group.num_rows
    if not count:
        target.unlink()
    return target if count else None

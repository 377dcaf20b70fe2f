"""Makes the next generation of the tables: with small files merged, or with rows left out or changed."""

import glob
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from meta_harness.core.resources import connect_duckdb
from meta_harness.errors import MetaHarnessError
from meta_harness.store.files import atomic, writing
from meta_harness.store.generations import BECAME, MERGED, READ_BY_NAME, Generations, link, rewritten_name
from meta_harness.store.layout import Layout
from meta_harness.store.ledger import unwritten_batches
from meta_harness.store.schema import SCHEMAS
from meta_harness.store.tables import EMPTY, parquet_writer

_SMALL_BYTES = 8_000_000
_BATCH_BYTES = 32_000_000
_BATCH_FILES = 2000
_GROUP_ROWS = 16_384
_GROUP_BYTES = 16_000_000
_SERVED = ("requests", "request_steps", "people", "labels", "charges")
_GENERATED_NAME = re.compile(r"(.*[0-9a-f]{15}-[0-9a-f]{8}|\+merged-\w+|g\d+-[0-9a-f]{32})\.parquet")
# With these in order, the statistics of a row group tell whether it holds a candidate or a trial.
_SORTED_BY = ("candidate", "sample_id", "trial_id", "import_id", "request_id", "iteration", "at", "step")


@dataclass(frozen=True)
class Compacted:
    """The Parquet files that queries read, before and after."""

    files_before: int
    files_after: int


@dataclass(frozen=True)
class Edit:
    """Which rows of a table to leave out or change. Its functions get one row group at a time."""

    chosen: Callable[[pa.Table], Any]
    """Gives a boolean array. Null counts as false."""
    columns: Sequence[str] | None = None
    """All that `chosen` reads. The other columns of a file with no chosen row are never read."""
    change: Callable[[pa.Table], pa.Table] | None = None
    """Gives the rows to store for the chosen ones. Without it they are left out."""
    files: Callable[[str], bool] = lambda _name: True
    """Which files to look at, by name."""


EVERY_ROW = Edit(lambda rows: pa.repeat(True, rows.num_rows))


def is_in(column: str, values: Collection[str]) -> Callable[[pa.Table], Any]:
    """Chooses the rows that have one of these values. Give a set where they are many."""

    def chosen(rows: pa.Table) -> Any:
        # Arrow hashes all the values for each call, and a table may have thousands of small files.
        if len(values) > rows.num_rows:
            return pa.array([each in values for each in rows[column].to_pylist()], pa.bool_())
        return pc.is_in(rows[column], pa.array(list(values), pa.string()))

    return chosen


def compact_tables(generations: Generations) -> Compacted:
    """Safe beside readers, appenders and a search: until the last rename it touches nothing that they use."""
    with _drafting(generations) as draft:
        before = _count_files(draft.base)
        for table in SCHEMAS:
            for batch in _batches(draft.base / table) if table not in READ_BY_NAME else ():
                target = draft.new_path(batch[0])
                _merge(batch, target)
                draft.replace(batch, target)
        draft.finish()
    return Compacted(before, _count_files(generations.current))


def rewrite_tables(
    generations: Generations, edits: Mapping[str, Edit], *, forget: bool = False
) -> Counter[str]:
    """Starts a generation with the edits made in all tables at once. Returns the chosen rows of each.

    Rows that are appended meanwhile are edited too. Older generations keep the rows until they retire;
    `forget` removes them now, which fails the queries of whoever has one open, so it needs the writer's lock.
    """
    counts: Counter[str] = Counter()
    with _drafting(generations) as draft:

        def edit_file(file: Path) -> None:
            edit = edits.get(file.parent.name)
            if edit and (count := _count_chosen(file, edit)):
                counts[file.parent.name] += count
                target = draft.new_path(file)
                draft.replace([file], target if _write_edited(file, edit, target) else None)

        draft.finish(edit_file)
        if forget:
            generations.retire(everything=True)
    return counts


def chosen_rows(generations: Generations, table: str, edit: Edit) -> Iterator[pa.Table]:
    """What an edit would touch, with its `columns`."""
    for file in sorted((generations.current / table).glob("*.parquet")):
        yield from chosen_in(file, edit)


def bytes_saved(generations: Generations, table: str, edit: Edit) -> int:
    """By how much the edit would shrink the table. Writes nothing."""
    saved = 0
    for file in (generations.current / table).glob("*.parquet"):
        if _count_chosen(file, edit):
            counter = pa.MockOutputStream()
            saved += file.stat().st_size - (counter.size() if _edit_into(counter, file, edit) else 0)
    return saved


class _Draft:
    """The next generation: new files in the place of some, and links to the rest."""

    def __init__(self, generations: Generations) -> None:
        self._generations = generations
        self.base = generations.current
        self._done: set[Path] = set()
        self._records: dict[str, list[str]] = {}

    def new_path(self, file: Path) -> Path:
        folder = self._generations.draft / file.parent.name
        folder.mkdir(parents=True, exist_ok=True)
        name = file.name if folder.name in READ_BY_NAME else rewritten_name()
        return folder / name

    def replace(self, files: list[Path], target: Path | None) -> None:
        self._done.update(files)
        lines = self._records.setdefault(files[0].parent.name, [])
        lines += [*(file.name for file in files), f"{BECAME}{target.name if target else ''}"]

    def finish(self, visit: Callable[[Path], None] = lambda _file: None) -> None:
        """Shows `visit` each file that is not replaced yet. Makes no generation if none is in the end."""
        waiting = self._visit(visit)
        if self._records:
            self._link(waiting)
            waiting = []
        with self._generations.locked():
            # Appenders wait only for what they added meanwhile.
            waiting += self._visit(visit)
            if self._records:
                self._link(waiting)
                for table in self.base.glob("*/"):
                    self._record(table)
                self._generations.switch()

    def _visit(self, visit: Callable[[Path], None]) -> list[Path]:
        """Returns the new files that stay as they are."""
        kept = []
        for table in self.base.glob("*/"):
            for file in [table / name for name in os.listdir(table) if name.endswith(".parquet")]:
                if file not in self._done:
                    visit(file)
                    kept += [file] * (file not in self._done)
                    self._done.add(file)
        return kept

    def _link(self, files: list[Path]) -> None:
        for file in files:
            link(file, self._generations.draft / file.parent.name / file.name)

    def _record(self, table: Path) -> None:
        earlier, record = table / MERGED, self._generations.draft / table.name / MERGED
        if lines := self._records.get(table.name):
            with atomic(record) as temporary:
                start = earlier.read_bytes() if earlier.exists() else b"\n"
                if table.name in _SERVED:
                    start = _still_needed(Layout(self._generations.folder.parents[1]), table.name, start)
                temporary.write_bytes(start + os.fsencode("\n".join(lines) + "\n"))
        elif earlier.exists():
            link(earlier, record)


def _still_needed(layout: Layout, table: str, record: bytes) -> bytes:
    """Shortens a record that would grow every second. Only the remote or a retry needs a generated name."""
    from meta_harness.store.remote.state import synced_names

    needed = synced_names(layout, table) | {f"{name}.parquet" for name in unwritten_batches(layout.ledger)}
    lines = [""]
    for line in filter(None, os.fsdecode(record).split("\n")):
        if line.startswith(BECAME):
            lines += [line] * bool(lines[-1] and not lines[-1].startswith(BECAME))
        elif line in needed or not _GENERATED_NAME.fullmatch(line):
            lines.append(line)
    return os.fsencode("\n".join([*lines, ""]))


@contextmanager
def _drafting(generations: Generations) -> Iterator[_Draft]:
    with writing(generations.folder), generations.rewriting():
        generations.retire()
        try:
            yield _Draft(generations)
        finally:
            generations.retire()


def _groups(file: Path, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
    try:
        with file.open("rb") as opened:
            parquet = pq.ParquetFile(opened)
            for number in range(parquet.num_row_groups):
                yield parquet.read_row_group(number, columns, use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise MetaHarnessError(
            f"Could not read {file}: {error}. `meta-harness doctor` finds and repairs damaged files."
        ) from error


def chosen_in(file: Path, edit: Edit) -> Iterator[pa.Table]:
    for group in _groups(file, edit.columns) if file.stem != EMPTY and edit.files(file.name) else ():
        if group.num_rows and (rows := group.filter(edit.chosen(group))).num_rows:
            yield rows


def _count_chosen(file: Path, edit: Edit) -> int:
    return sum(rows.num_rows for rows in chosen_in(file, edit))


def _write_edited(file: Path, edit: Edit, target: Path) -> bool:
    """Whether any row is left. If none is, there is no file."""
    with atomic(target) as temporary, temporary.open("wb") as out:
        has_rows = _edit_into(out, file, edit)
    if not has_rows:
        target.unlink()
    return has_rows


def _edit_into(out: BinaryIO, file: Path, edit: Edit) -> bool:
    schema, written = SCHEMAS[file.parent.name], 0
    with parquet_writer(out, schema) as writer:
        for group in _groups(file):
            chosen = pc.fill_null(edit.chosen(group), False)
            parts = [group.filter(pc.invert(chosen))]
            if edit.change and pc.any(chosen).as_py():
                parts.append(edit.change(group.filter(chosen)))
            if (rows := pa.concat_tables(part.cast(schema) for part in parts)).num_rows:
                is_reordered = len(parts) > 1 and file.parent.name == "steps"
                writer.write_table(_steps_in_order(rows, group) if is_reordered else rows)
                written += rows.num_rows
    return bool(written)


def _steps_in_order(steps: pa.Table, before: pa.Table) -> pa.Table:
    """Puts changed steps back in their trials. The proposer's traces are written in the store's order."""
    trial = pc.index_in(steps["trial_id"], before["trial_id"])
    keys = pa.table({"trial": trial, "step": steps["step"]})
    return steps.take(pc.sort_indices(keys, [("trial", "ascending"), ("step", "ascending")]))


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
            bounded_duckdb() as connection,
            atomic(target) as temporary,
            temporary.open("wb") as file,
            parquet_writer(file, schema) as writer,
        ):
            rows = connection.sql(query, params=[[glob.escape(str(path)) for path in files]])
            for group in row_groups(rows.to_arrow_reader(512)):
                writer.write_table(group.cast(schema))
    except (duckdb.Error, pa.ArrowException) as error:
        raise MetaHarnessError(
            f"Could not compact {files[0].parent}, so it stays as it is: {error}"
        ) from error


@contextmanager
def bounded_duckdb() -> Iterator[duckdb.DuckDBPyConnection]:
    """For work on whole tables. What does not fit its memory goes to a temporary folder."""
    with (
        tempfile.TemporaryDirectory() as spill,
        connect_duckdb(temp_directory=spill, memory_limit="1GB") as connection,
    ):
        yield connection


def row_groups(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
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

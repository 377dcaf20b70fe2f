"""The process that answers a query of the SQL page, over the same views as the `sql` command.

What the viewer does not serve is taken out by Arrow, so DuckDB never has it, whatever the query.
"""

import os
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.dataset as ds
from pyarrow.fs import LocalFileSystem

from meta_harness.analysis.confined_worker import confine, connect, serve
from meta_harness.analysis.views import mentioned, tables_behind
from meta_harness.core.text import literal
from meta_harness.errors import RequestError
from meta_harness.records import OPEN_SPLITS, OWNER_ONLY_KINDS
from meta_harness.store.schema import SCHEMAS

MAX_COLUMNS = 100
MAX_CELL_CHARS = 2_000
_NICENESS = 10
_LISTS_TABLES = re.compile(r"duckdb_|information_schema|pragma|pg_|\b(show|describe)\b", re.IGNORECASE)

_BY_SPLIT = ("samples", "trials", "steps", "unscored_steps")
_WHOLE = (
    *("candidates", "trees", "merges", "eliminations", "standings", "iterations", "proposer_steps"),
    *(
        "verdicts",
        "verdict_costs",
        "transfers",
        "releases",
        "release_checks",
        "charges",
        "drops",
        "run_events",
    ),
)
# Requests, labels and imported traces may hold a sealed row's text. So may a table that is added later.
# They keep their numbers and times, and of their text only these columns.
_NAMES = {
    *("candidate", "candidates", "version", "status", "kind", "source", "split", "wanted_split", "model"),
    *(
        "run_id",
        "request_id",
        "release_id",
        "look_id",
        "import_id",
        "input_key",
        "outcome",
        "format",
        "agent",
    ),
}


class _Dataset(ds.FileSystemDataset):  # type: ignore[misc]
    """Unpacks a row group only when DuckDB asks for it. Arrow's own scan runs far ahead, and fills memory."""

    def scanner(self, columns: list[str] | None = None, filter: Any = None) -> Any:
        wanted = self.shown if filter is None else self.shown & filter
        groups = (each for file in self.fragments for each in file.split_by_row_group(wanted, self.schema))
        tables = (each.to_table(self.schema, columns, wanted, use_threads=False) for each in groups)
        schema = pa.schema(map(self.schema.field, self.schema.names if columns is None else columns))
        reader = pa.RecordBatchReader.from_batches(
            schema, (b for table in tables for b in table.to_batches())
        )
        return SimpleNamespace(to_reader=lambda: reader)

    @classmethod
    def of(cls, fragments: list[Any], schema: pa.Schema, shown: Any) -> Any:
        """Only the rows for which `shown` holds, also in a scan that does not come through `scanner`."""
        dataset = cls(fragments, schema, ds.ParquetFileFormat()).filter(shown)
        dataset.fragments, dataset.shown = fragments, shown
        return dataset


def _parts(table: str, schema: pa.Schema) -> Iterator[tuple[Any, list[str]]]:
    """Filters that share out the rows that may be shown, each with the columns that its rows lose."""
    if table in _WHOLE:
        yield ds.scalar(True), []
    elif table not in _BY_SPLIT:
        texts = [each.name for each in schema if not pa.types.is_primitive(each.type)]
        yield ds.scalar(True), [name for name in texts if name not in _NAMES]
    elif "kind" not in schema.names:
        yield ds.field("split").isin(OPEN_SPLITS), []
    else:
        is_open, kind = ds.field("split").isin(OPEN_SPLITS), ds.field("kind")
        yield is_open & ~kind.isin([*OWNER_ONLY_KINDS, "judge"]), []
        yield is_open & kind.isin(OWNER_ONLY_KINDS), ["output"]
        # The detail has the judge's thinking, which may quote its rubric.
        yield is_open & (kind == "judge"), ["detail"]


def _register(connection: duckdb.DuckDBPyConnection, table: str, paths: list[str]) -> None:
    """As the view `~TABLE`. The tilde puts these names last in `show tables`."""
    schema, parquet = SCHEMAS[table], ds.ParquetFileFormat()
    fragments = [parquet.make_fragment(path, LocalFileSystem()) for path in paths]
    parts = [f'from (from "~{table} columns" limit 0)']
    connection.register(f"~{table} columns", schema.empty_table())
    for number, (rows, lost) in enumerate(_parts(table, schema)):
        kept = pa.schema([each for each in schema if each.name not in lost])
        if not kept.names:
            continue
        connection.register(f"~{table} part {number}", _Dataset.of(fragments, kept, rows))
        parts.append(f'from "~{table} part {number}"')
    connection.execute(f'create temp view "~{table}" as ' + " union all by name ".join(parts))


def open_views(catalog: str, memory_mb: int, query: str = "") -> duckdb.DuckDBPyConnection:
    """A copy of the catalog's views, which read Arrow's datasets instead of files.

    With a `query`, only the tables that it may read are opened.
    """
    names = mentioned(query) if query and not _LISTS_TABLES.search(query) else None
    # One thread leaves a core to `/predict`, and gives unordered rows in the same order for each page.
    connection = connect(memory_mb, threads=1)
    connection.execute(
        f"attach {literal(catalog)} as catalog (read_only); copy from database catalog to memory;"
        "detach catalog; set timezone = 'UTC'"
    )
    for table in SCHEMAS if names is None else SCHEMAS.keys() & {"samples", *tables_behind(names)}:
        files = "samples_file()" if table == "samples" else f"store_files({literal(table)})"
        _register(
            connection, table, [path for (path,) in connection.execute(f"from glob({files})").fetchall()]
        )
    connection.execute(
        f"create table skipped as from (select unnest(skipped_rows(), recursive := true)) "
        f"where split in {OPEN_SPLITS};"
        "create or replace macro skipped_rows() as (select list(skipped) from skipped);"
        "create or replace macro store_files(name) as name;"
        "create or replace macro samples_file() as 'samples';"
        "create or replace macro parquet_rows(files) as table from query_table('\"~' || files || '\"')"
    )
    return connection


def page_of(relation: duckdb.DuckDBPyRelation, size: int, skip: int) -> dict[str, Any]:
    """The columns, and the rows as text. There is one row more than `size` if the result goes on."""
    if len(relation.columns) > MAX_COLUMNS:
        raise RequestError(f"The result has over {MAX_COLUMNS} columns. Select fewer.")
    places = range(1, len(relation.columns) + 1)
    cells = ", ".join(f"left(#{place}::varchar, {MAX_CELL_CHARS + 1})" for place in places)
    rows = relation.limit(size + 1, skip).select(cells).fetchall()
    return {
        "columns": [
            {"name": name[:MAX_CELL_CHARS], "type": kind.id}
            for name, kind in zip(relation.columns, relation.types, strict=True)
        ],
        "rows": [[_cut(cell) for cell in row] for row in rows],
    }


def _cut(cell: str | None) -> str | None:
    return f"{cell[:MAX_CELL_CHARS]}… [cut]" if cell and len(cell) > MAX_CELL_CHARS else cell


def _answer(
    catalog: str, query: str, parameters: dict[str, Any], size: int, skip: int, memory_mb: int
) -> dict[str, Any]:
    try:
        return page_of(confine(open_views(catalog, memory_mb, query), query, parameters), size, skip)
    except duckdb.OutOfMemoryException:
        # DuckDB's own message advises settings that are locked here.
        raise RequestError("The query needs too much memory. Select fewer rows or columns.") from None
    except duckdb.PermissionException:
        raise RequestError("A query here reads the views, and can neither read nor write a file.") from None


if __name__ == "__main__":
    os.nice(_NICENESS)
    serve(_answer)

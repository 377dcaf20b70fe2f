"""The process that answers a proposer's query. Arrow reads the tables from descriptors opened here."""

import json
from itertools import accumulate
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.dataset as ds

from meta_harness.analysis.confined_worker import confine, connect, serve
from meta_harness.errors import RequestError
from meta_harness.proposer.tools import files
from meta_harness.proposer.tools.sql import MAX_ROWS, PARQUET, tables, tables_named

MAX_CELL_CHARS = 4_000
MAX_RESULT_BYTES = 39_000
_CELL_CHARS = (MAX_CELL_CHARS, 2_000, 1_000, 500, 250, 120, 60, 30)
_THREADS = 2


def _dataset(folder: Path, table: str) -> Any | None:
    parquet, fragments = ds.ParquetFileFormat(), []
    for name in files.list_folder(folder, PARQUET / table):
        if name.endswith(".parquet"):
            path = PARQUET / table / name
            try:
                with files.open_file(folder, path) as descriptor:
                    fragments.append(parquet.make_fragment(pa.OSFile(f"/dev/fd/{descriptor}")))
                fragments[-1].ensure_complete_metadata()
            except (OSError, pa.ArrowException) as error:
                raise RequestError(f"{path} is a link, or is not readable Parquet: {error}") from None
    if not fragments:
        return None
    schema = pa.unify_schemas([part.physical_schema for part in fragments], promote_options="permissive")
    return ds.FileSystemDataset(fragments, schema, parquet)


def _cell(value: object, chars: int) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    whole = str(value)
    cut = json.dumps(f"{whole[:chars]}… [{len(whole) - chars:,} more characters]", ensure_ascii=False)
    return min(text, cut, key=len)


def answer(folder: Path, query: str, memory_mb: int) -> str:
    connection = connect(memory_mb, _THREADS)
    # A query that names no table may be asking which there are.
    for table in tables_named(folder, query) or tables(folder):
        if (dataset := _dataset(folder, table)) is not None:
            connection.register(table, dataset)
    result = confine(connection, query).limit(MAX_ROWS + 1).to_arrow_table()
    rows = [[each[row].as_py() for each in result.columns] for row in range(min(result.num_rows, MAX_ROWS))]
    header = json.dumps(result.column_names, ensure_ascii=False)[:MAX_CELL_CHARS]
    # Long cells give way before rows do.
    for chars in _CELL_CHARS:
        lines = [f"[{', '.join(_cell(value, chars) for value in row)}]" for row in rows]
        sizes = accumulate(len(line.encode(errors="replace")) + 1 for line in [header, *lines])
        if (shown := sum(size <= MAX_RESULT_BYTES for size in sizes) - 1) == len(rows):
            break
    more = "; there are more, so filter, aggregate or use OFFSET" if shown < result.num_rows else ""
    if shown < len(rows):
        more = f"; no more fit in {MAX_RESULT_BYTES:,} bytes, so select fewer columns"
    return "\n".join([header, *lines[:shown], f"({shown} rows{more})"])


def _query(folder: str, query: str, memory_mb: int) -> str:
    try:
        return answer(Path(folder), query, memory_mb)
    except duckdb.CatalogException as error:
        error.add_note(f"Tables: {', '.join(tables(Path(folder)))}")
        raise


if __name__ == "__main__":
    serve(_query)

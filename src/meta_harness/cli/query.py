"""The `sql` command."""

from __future__ import annotations

import codecs
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from meta_harness.errors import InputError

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation

_TABLE_ROWS = 200
_FILE_FORMATS = ("json", "csv", "parquet")


@click.command()
@click.argument("query", required=False)
@click.option("-p", "pairs", metavar="KEY=VALUE", multiple=True, help="A parameter: `$KEY` in the query.")
@click.option("--list", "listing", is_flag=True, help="List the named queries and their parameters.")
@click.option(
    "--format",
    type=click.Choice(["table", *_FILE_FORMATS]),
    help="Default: the suffix of --output, or else a table of the first 200 rows.",
)
@click.option("--json", "as_json", is_flag=True, help="Short for --format json: a list of row objects.")
@click.option("-o", "--output", type=click.Path(path_type=Path), metavar="FILE", help="Write this new file.")
@click.pass_obj
def sql(
    root: Path,
    query: str | None,
    pairs: tuple[str, ...],
    listing: bool,
    format: str | None,
    as_json: bool,
    output: Path | None,
) -> None:
    """Query the history. QUERY is DuckDB's SQL, or a name from --list. `show tables` lists the views."""
    from meta_harness.analysis.library import answer
    from meta_harness.workspace import Workspace

    if as_json and format not in (None, "json"):
        raise click.UsageError("Give either --json or --format.")
    format = _format("json" if as_json else format, output)
    if listing == (query is not None):
        raise click.UsageError("Give either a query or --list.")
    if query is None:
        _list(format, output)
        return
    parameters = _parameters(pairs)
    with Workspace(root).analysis() as analysis, answer(analysis, query, parameters) as relation:
        _emit(relation, format, output)


def _format(chosen: str | None, output: Path | None) -> str:
    if output is None:
        if chosen == "parquet" and sys.stdout.isatty():
            raise InputError("Parquet is not text. Give --output FILE.")
        return chosen or "table"
    if os.path.lexists(output):
        raise InputError(f"{output} exists already, and is never overwritten. Choose another name.")
    chosen = chosen or output.suffix[1:].lower()
    if chosen not in _FILE_FORMATS:
        raise InputError(f"For {output}, give --format json, csv or parquet, or such a suffix.")
    return chosen


def _parameters(pairs: tuple[str, ...]) -> dict[str, str]:
    if wrong := [pair for pair in pairs if "=" not in pair]:
        raise InputError(f"`-p {wrong[0]}` has no value. Write `-p {wrong[0]}=VALUE`.")
    return dict(pair.split("=", 1) for pair in pairs)


def _list(format: str, output: Path | None) -> None:
    import duckdb

    from meta_harness.analysis.library import library

    rows = [
        {"name": each.name, "parameters": each.usage, "description": each.description}
        for each in library().values()
    ]
    with duckdb.connect() as connection:
        _emit(connection.sql("select unnest(?, recursive := true)", params=[rows]), format, output)


def _emit(relation: DuckDBPyRelation | None, format: str, output: Path | None) -> None:
    from meta_harness.analysis.export import WRITERS
    from meta_harness.store.files import atomic

    if output:
        with atomic(output) as temporary, temporary.open("wb") as file:
            # Without this mark Excel reads a CSV file in the system's code page.
            file.write(codecs.BOM_UTF8 if format == "csv" else b"")
            WRITERS[format](relation, file)
    elif format != "table":
        WRITERS[format](relation, sys.stdout.buffer)
        sys.stdout.buffer.flush()
    elif relation is not None:
        from meta_harness.cli.console import print_table, say

        rows = relation.limit(_TABLE_ROWS + 1).fetchall()
        print_table(relation.columns, rows[:_TABLE_ROWS])
        if rows[_TABLE_ROWS:]:
            say(f"These are the first {_TABLE_ROWS} rows; --json prints them all.", stderr=True)

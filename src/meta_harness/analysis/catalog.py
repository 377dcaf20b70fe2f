"""Builds a DuckDB file of the views over the store, for one scope."""

import glob
import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import duckdb
from platformdirs import user_cache_path

from meta_harness.analysis.scope import Scope, are_sums, named_metrics
from meta_harness.analysis.views import OBJECTIVE_FILTER, column_comments, load_views, sums_only
from meta_harness.core.resources import connect_duckdb, resource, sql_digest
from meta_harness.core.text import literal
from meta_harness.errors import MetaHarnessError
from meta_harness.records import digest
from meta_harness.store.files import atomic
from meta_harness.store.generations import Generations

_STORED = """
create macro is_unmoved() as true;
create macro parquet_rows(files) as table
    from read_parquet(files, hive_partitioning = false) where is_unmoved();
create macro stored(name) as table from parquet_rows(store_files(name));
"""
_SKIPPED = "struct(dataset varchar, split varchar, task varchar, reason varchar)[]"
_CONSTRAINTS = "struct(metric varchar, min double, max double, max_drop double)[]"


def build_catalog(path: Path, store: Path, scope: Scope, public: Path | None = None) -> None:
    """Writes the file by atomic rename. If two builds race, the first stays, since it may be in use.

    `public` gets the same views for plain clients. They answer only from the folder that holds `store`.
    """
    try:
        # Its files are drafts, of which `_save` syncs a copy.
        with connect_duckdb(fsync_mode="none") as connection:
            # Built in memory and copied, since each statement on a file would wait for the disk.
            _define(connection, _macros(store, scope), are_sums(named_metrics(scope.objective)))
            if public:
                mark = f"workspace_{digest(str(store))}"
                connection.execute(f"create schema {mark}")
                _set(connection, {"is_unmoved()": _guard(store.parent, mark)})
                _save(connection, public)
                connection.execute(f"drop schema {mark}")
                _set(connection, {"is_unmoved()": "true"})
            _save(connection, path)
    except (duckdb.IOException, duckdb.TransactionException, duckdb.FatalException) as error:
        raise MetaHarnessError(f"Could not build the catalog of {store}: {error}") from error


def _define(connection: duckdb.DuckDBPyConnection, macros: dict[str, str], has_sums: bool) -> None:
    """Binding every view takes far longer than copying them, so they are kept in the user's cache."""
    from meta_harness.store.schema import SCHEMAS  # PyArrow is slow to import.

    key = digest(sql_digest(), duckdb.__version__, str(SCHEMAS), _STORED, list(macros), has_sums)
    template = user_cache_path("meta-harness") / "views" / f"{key}.duckdb"
    try:
        connection.execute(f"attach {literal(str(template))} as template (read_only)")
    except duckdb.Error:
        _set(connection, macros)
        connection.execute(resource("sql", "macros.sql").read_text("utf-8") + _STORED)
        _create_views(connection, has_sums)
        # The template is shared between workspaces, so it must hold none of this one's paths or labels.
        _set(connection, dict.fromkeys(macros, "null"))
        with suppress(OSError, MetaHarnessError):
            template.parent.mkdir(parents=True, exist_ok=True)
            _save(connection, template)
    else:
        connection.execute("copy from database template to memory; detach template")
    _set(connection, macros)


def _set(connection: duckdb.DuckDBPyConnection, macros: dict[str, str]) -> None:
    connection.execute(";".join(f"create or replace macro {name} as {body}" for name, body in macros.items()))


def _save(connection: duckdb.DuckDBPyConnection, path: Path) -> None:
    # Made elsewhere, since DuckDB cannot write a database whose path holds a question mark.
    with atomic(path, replace=False) as temporary, tempfile.TemporaryDirectory() as scratch:
        made = str(Path(scratch, "catalog.duckdb"))
        # Clients of DuckDB 1.x read no newer format.
        connection.execute(f"attach {literal(made)} as catalog (block_size 16384, storage_version 'v1.0.0')")
        connection.execute("copy from database memory to catalog; detach catalog")
        shutil.copyfile(made, temporary)


def _guard(root: Path, mark: str) -> str:
    """Views hold absolute paths, so the catalog of a copied workspace would read the original's rows.

    A macro cannot tell which database it is in, so it checks that every attached database with the schema
    `mark` lies in `root`.
    """
    advice = (
        f"This catalog belongs in {root}. If the workspace was moved or copied, "
        "run `meta-harness status` in it and connect again."
    )
    is_unmoved = f"bool_and(parse_dirpath(path, 'forward_slash') = {literal(str(root))})"
    marked = f"select database_name from duckdb_schemas() where schema_name = {literal(mark)}"
    copies = f"duckdb_databases() where database_name in ({marked})"
    return f"(select case when {is_unmoved} then true else error({literal(advice)}) end from {copies})"


def _macros(store: Path, scope: Scope) -> dict[str, str]:
    folder = glob.escape(str(Generations(store).current))
    constraints = [constraint.model_dump() for constraint in scope.objective.constraints]
    return {
        "store_files(name)": f"{literal(folder)} || '/' || name || '/*.parquet'",
        "samples_file()": literal(f"{folder}/samples/{scope.samples}.parquet"),
        "current_scope()": literal(scope.id),
        "sealed_scope()": literal(scope.sealed_id),
        "current_setups()": _value(list(scope.setups.values()), "varchar[]"),
        "dataset_labels()": _value(scope.labels, "map(varchar, varchar[])"),
        "has_labels()": str(bool(scope.labels)),
        "is_app()": str(scope.is_app),
        "free_feedback()": literal(scope.free_feedback),
        "skipped_rows()": _value(scope.skipped, _SKIPPED),
        "repeats()": str(scope.repeats),
        "objective_metric()": literal(scope.objective.metric),
        "minimizes()": str(bool(scope.objective.minimize)),
        "cost_metric()": literal(scope.objective.cost_metric),
        "objective_margin()": f"{scope.objective.margin}::double",
        "objective_constraints()": _value(constraints, _CONSTRAINTS),
    }


def _value(value: Any, sql_type: str) -> str:
    return f"{literal(json.dumps(value))}::json::{sql_type}"


def _create_views(connection: duckdb.DuckDBPyConnection, has_sums: bool) -> None:
    """`has_sums` says that the objective names only metrics for which `are_sums` holds."""
    views = load_views()
    for view in views:
        sql = sums_only(view.sql) if has_sums and OBJECTIVE_FILTER in view.sql else view.sql
        connection.execute(f'create view "{view.name}" as\n{sql}')
    columns = connection.execute(
        "select table_name, column_name from duckdb_columns() where not internal"
    ).fetchall()
    comments = column_comments(views)
    statements = [f'comment on view "{view.name}" is {literal(view.description)}' for view in views]
    statements += [
        f'comment on column "{view}"."{column}" is {literal(comments[view][column])}'
        for view, column in columns
        if column in comments[view]
    ]
    connection.execute(";".join(statements))

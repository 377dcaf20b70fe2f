"""Reads `sql/views`, and builds a DuckDB file of those views over the store, for one scope."""

import glob
import json
import re
import shutil
import tempfile
from collections import ChainMap
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import duckdb
from platformdirs import user_cache_path

from meta_harness.analysis.connection import literal
from meta_harness.analysis.scope import Scope
from meta_harness.core.resources import connect_duckdb, resource, sql_digest
from meta_harness.errors import MetaHarnessError
from meta_harness.records import digest
from meta_harness.store.files import atomic
from meta_harness.store.generations import Generations

_BASIC = ("samples", "trials", "stored_steps", "versions", "metrics", "scores", "charges")
_SOURCE = re.compile(r"\b(?:from|join) (\w+)")
# A step that `rebased` wrote, which takes the place of the view of its name.
_STEP = re.compile(r'(?:with |")(\w+)"? as \(')
# Stands for the query of `metrics` over another view than `trials`, so that each metric is defined once.
_METRICS_OVER = re.compile(r"metrics_over\((\w+)\)")
# The same for `constraints` over another table than `metrics`, which is slow to plan a second time.
_CONSTRAINTS_OVER = re.compile(r"constraints_over\((\w+)\)")
# A described column of a select list: comment lines above it, or one after it.
_COLUMN = re.compile(
    r"(?P<above>(?:^    --.*\n)+)(?s:.*?)\b(?P<name>\w+)(?:,\n(?=    [\w\"(-])|\n(?=from))"
    r"|^    \w*.*?\b(?P<short>\w+)\"?,?  -- (?P<after>.*)",
    re.MULTILINE,
)


@dataclass(frozen=True)
class SqlView:
    """One file of `sql/views`."""

    name: str
    sql: str
    reads: list[str]
    """The views that it selects from."""

    @property
    def description(self) -> str:
        return opening_comment(self.sql)

    @property
    def column_comments(self) -> dict[str, str]:
        return {
            match["name"] or match["short"]: match["after"] or _uncomment(match["above"])
            for match in _COLUMN.finditer(self.sql)
        }


def opening_comment(sql: str) -> str:
    """What a file says one of its rows is."""
    match = re.match(r"(?:--.*\n)+", sql)
    return _uncomment(match[0]) if match else ""


def load_views() -> list[SqlView]:
    """Every view, after those that it reads."""
    texts = {path.stem: path.read_text("utf-8") for path in sorted(resource("sql", "views").glob("*.sql"))}
    views = _ordered(texts)

    def metrics_over(call: re.Match[str]) -> str:
        return _subquery(rebased(views, "metrics", "trials", call[1]))

    def constraints_over(call: re.Match[str]) -> str:
        return _subquery(texts["constraints"].replace("from metrics", f"from {call[1]}"))

    expanded = {name: _METRICS_OVER.sub(metrics_over, sql) for name, sql in texts.items()}
    return _ordered({name: _CONSTRAINTS_OVER.sub(constraints_over, sql) for name, sql in expanded.items()})


def _subquery(sql: str) -> str:
    return "(" + re.sub("--.*", "", sql) + ")"


def rebased(
    views: list[SqlView], view: str, base: str, source: str, kept: Collection[str] = (), **others: str
) -> str:
    """A query for the rows that `view` would have if the view `base` held only `source`.

    The views in `kept` are read as they are. `others` are further such sources, which each use reads anew.
    """
    by_name, bases = {each.name: each for each in views}, {base, *others}
    changed, wanted = set(bases), {view}
    for each in views:
        if changed.intersection(each.reads) and each.name not in kept:
            changed.add(each.name)
    for each in reversed(views):
        if each.name in wanted and each.name not in bases:
            wanted.update(each.reads)
    steps = [f"{base} as (from {source})"]
    steps += [f'"{name}" as not materialized (from {rows})' for name, rows in others.items()]
    steps += [
        f'"{name}" as (\n{by_name[name].sql}\n)' for name in by_name if name in (changed & wanted) - bases
    ]
    return f"with {', '.join(steps)} from {view}"


def _ordered(texts: dict[str, str]) -> list[SqlView]:
    reads = {}
    for name, sql in texts.items():
        code = re.sub("--.*", "", sql)
        reads[name] = sorted((set(_SOURCE.findall(code)) - set(_STEP.findall(code))) & texts.keys())
    return [SqlView(name, texts[name], reads[name]) for name in TopologicalSorter(reads).static_order()]


def column_comments(views: list[SqlView]) -> dict[str, Mapping[str, str]]:
    """By view. A column with no comment of its own means what it does in a view read, or in a basic one."""
    own = {view.name: view.column_comments for view in views}
    shared = [own[name] for name in (*_BASIC, *own)]
    return {
        view.name: ChainMap(own[view.name], *(own[name] for name in view.reads), *shared) for view in views
    }


def _uncomment(lines: str) -> str:
    return " ".join(line.strip().removeprefix("--").strip() for line in lines.splitlines())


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
            _define(connection, _macros(store, scope))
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


def _define(connection: duckdb.DuckDBPyConnection, macros: dict[str, str]) -> None:
    """Binding every view takes far longer than copying them, so they are kept in the user's cache."""
    from meta_harness.store.schema import SCHEMAS  # PyArrow is slow to import.

    key = digest(sql_digest(), duckdb.__version__, str(SCHEMAS), _STORED, list(macros))
    template = user_cache_path("meta-harness") / "views" / f"{key}.duckdb"
    try:
        connection.execute(f"attach {literal(str(template))} as template (read_only)")
    except duckdb.Error:
        _set(connection, macros)
        connection.execute(resource("sql", "macros.sql").read_text("utf-8") + _STORED)
        _create_views(connection)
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


def _create_views(connection: duckdb.DuckDBPyConnection) -> None:
    views = load_views()
    for view in views:
        connection.execute(f'create view "{view.name}" as\n{view.sql}')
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

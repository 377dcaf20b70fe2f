"""A read-only connection to the views, and its caches.

Both caches rely on one rule of DuckDB: a temporary table or macro takes the place of the catalog's of the
same name, also inside the views that read it.
"""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import duckdb

from meta_harness.core.resources import OFFLINE, resource
from meta_harness.errors import MetaHarnessError

Parameters = Mapping[str, Any] | Sequence[Any] | None
Row = dict[str, Any]

STANDINGS = ("versions", "parents", "tallies", "leaderboard")
"""The small views that cost most of any ranking, each after those that it reads."""


def literal(text: str) -> str:
    """Text as a SQL constant, for the statements that take no parameters."""
    return "'" + text.replace("'", "''") + "'"


def named_query(name: str) -> str:
    """The text of `sql/queries/NAME.sql`."""
    return resource("sql", "queries", f"{name}.sql").read_text("utf-8")


class Analysis:
    """Runs queries. Each sees all that has been stored until then, and takes no lock on the store."""

    def __init__(self, catalog: Path) -> None:
        self._held: QueryCache | None = None
        self._kept: set[str] = set()
        self._connection = duckdb.connect(config={**OFFLINE, "temp_directory": ""})
        self.rows(
            f"attach {literal(str(catalog))} as catalog (read_only); use catalog;"
            "set timezone = 'UTC'; set enable_progress_bar = false; set parquet_metadata_cache = true"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._connection.close()
        _raise_as_ours(error)

    def close(self) -> None:
        self._connection.close()

    @property
    def connection(self) -> duckdb.DuckDBPyConnection:
        """Ask for it anew for each query."""
        if self._held:
            self._held.refresh()
        return self._connection

    def hold(self, generation: Path) -> None:
        """Trades memory for speed from now on, for a caller with many queries. Answers stay the same."""

        self._held = self._held or QueryCache(self._connection, generation)

    def keep(self, *views: str) -> None:
        """Works these views out once, for a short-lived caller. They see nothing that is stored later.

        A view is worked out anew wherever another names it. A temporary table takes its place there too.
        """
        for view in views:
            if view not in self._kept:
                self.rows(f"create temp table {view} as from catalog.{view}")
                self._kept.add(view)

    @contextmanager
    def narrowed(self, view: str, query: str = "", /, **allowed: Sequence[str]) -> Iterator[None]:
        """Within the block, the view has only the rows with these values in its columns, read once.

        `query` gives the rows to choose from, if not the view's own. Ask nothing that depends on the others.
        """
        wanted = " and ".join(f"{column} in ${column}::varchar[]" for column in allowed)
        source = query or f"from catalog.{view}"
        self.rows(f"create temp table {view} as from ({source}) where {wanted}", allowed)
        try:
            yield
        finally:
            self.rows(f"drop table temp.{view}")

    def rows(self, query: str, parameters: Parameters = None) -> list[Row]:
        try:
            connection = self.connection
            if self._held:
                self._held.prepare(query)
            cursor = connection.execute(query, parameters)
            names = [column[0] for column in cursor.description or ()]
            return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]
        except Exception as error:
            _raise_as_ours(error)
            raise

    def named(self, query: str, /, **parameters: Any) -> list[Row]:
        """The rows of one of `sql/queries`."""
        return self.rows(named_query(query), parameters)


def _raise_as_ours(error: BaseException | None) -> None:
    # DuckDB takes Ctrl-C itself, and leaves nothing but these words to tell it by.
    if isinstance(error, RuntimeError) and str(error) == "Query interrupted":
        raise KeyboardInterrupt from None
    # Bytes that are no valid Parquet inside a file raise the base class.
    if isinstance(error, duckdb.IOException | duckdb.InvalidInputException) or type(error) is duckdb.Error:
        raise MetaHarnessError(
            f"Could not read the store: {error}\n`meta-harness doctor` finds and repairs damaged files."
        ) from error


# Traces are left out: they unpack to hundreds of times their size. Of `unscored_steps`, only tiny files
# are held, such as those that say which samples are set aside.
_TABLES = ("candidates", "trials", "eliminations", "iterations", "charges", "unscored_steps")
# In a larger file the rows cost more than opening it does.
_SMALL_FILE_BYTES = 128_000
_ONE_STEP_BYTES = 8_000
_TABLE_BYTES = 32_000_000
_SCORE_TABLES = {"candidates", "trials", "unscored_steps"}
# Each view worth keeping, after those that it reads: the words that call for it, and the tables behind it.
_VIEWS = {
    "versions": ("", {"candidates"}),
    "parents": ("", {"candidates"}),
    "tallies": (r"\b(coverage|statuses|candidates|leaderboard|frontier)\b", _SCORE_TABLES),
    "leaderboard": (r"\b(leaderboard|frontier)\b", _SCORE_TABLES),
}


@dataclass
class _Files:
    seen: set[str] = field(default_factory=set)
    on_disk: list[str] = field(default_factory=list)
    held_bytes: int = 0


class QueryCache:
    """Follows the generation in `folder`. Its files never change or leave, so names tell what is new."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, folder: Path) -> None:
        from meta_harness.store.schema import SCHEMAS  # PyArrow is slow to import.

        self._connection, self._folder = connection, folder
        self._files: dict[str, _Files] = {}
        self._views: set[str] = set()
        for table in SCHEMAS:
            connection.execute(f"create or replace temp view all_{table} as {_whole(table)}")
        connection.execute(
            "create or replace temp macro stored(name) as table from query_table('all_' || name)"
        )

    def refresh(self) -> None:
        """Call it before each query."""
        for table in _TABLES:
            # Taken out meanwhile, so that after an interrupt the table starts over and no row counts twice.
            files = self._files.pop(table, None) or self._start(table)
            names = {name for name in os.listdir(self._folder / table) if name.endswith(".parquet")}
            if new := names - files.seen:
                for view in [view for view, (_, tables) in _VIEWS.items() if table in tables]:
                    self._views.discard(view)
                    self._connection.execute(f"drop table if exists temp.main.{view}")
                self._add(table, files, sorted(new))
            self._files[table] = files

    def prepare(self, query: str) -> None:
        """Works out the views that the query names, to be kept until their rows change."""
        for view, (words, _) in _VIEWS.items():
            if view not in self._views and re.search(words, query):
                self._connection.execute(f"create or replace temp table {view} as from catalog.{view}")
                self._views.add(view)

    def _start(self, table: str) -> _Files:
        self._connection.execute(f"create or replace temp table held_{table} as {_whole(table)} limit 0")
        return _Files()

    def _add(self, table: str, files: _Files, names: list[str]) -> None:
        small: list[str] = []
        most = _ONE_STEP_BYTES if table == "unscored_steps" else _SMALL_FILE_BYTES
        for name in names:
            path = self._folder / table / name
            size = path.stat().st_size
            fits = size <= most and files.held_bytes + size <= _TABLE_BYTES
            files.held_bytes += size * fits
            (small if fits else files.on_disk).append(literal(glob.escape(str(path))))
        statements = [f"insert into held_{table} {_rows(small)}"] if small else []
        rest = f" union all {_rows(files.on_disk)}" if files.on_disk else ""
        statements.append(f"create or replace temp view all_{table} as from held_{table}{rest}")
        self._connection.execute(";".join(statements))
        files.seen.update(names)


def _whole(table: str) -> str:
    return f"from parquet_rows(store_files('{table}'))"


def _rows(files: list[str]) -> str:
    return f"from parquet_rows([{', '.join(files)}])"

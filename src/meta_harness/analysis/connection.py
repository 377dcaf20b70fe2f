"""A read-only connection to the views, and its caches.

Both caches rely on one rule of DuckDB: a temporary table or macro takes the place of the catalog's of the
same name, also inside the views that read it.
"""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import duckdb

from meta_harness.core.resources import connect_duckdb, resource
from meta_harness.errors import MetaHarnessError
from meta_harness.store.generations import in_use

Parameters = Mapping[str, Any] | Sequence[Any] | None
Row = dict[str, Any]

RANKING_VIEWS = ("scored_ids", "versions", "parents", "trial_totals", "scores")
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
        self._cache: QueryCache | None = None
        self._snapshots: set[str] = set()
        self._connection = connect_duckdb(temp_directory="")
        self.rows(
            f"attach {literal(str(catalog))} as catalog (read_only); use catalog;"
            "set timezone = 'UTC'; set parquet_metadata_cache = true"
        )
        self._open = ExitStack()
        self._open.callback(self._connection.close)
        [files] = self.rows("select store_files('any') as pattern")
        # Undoes `glob.escape`.
        self.generation = Path(re.sub(r"\[(.)]", r"\1", files["pattern"])).parents[1]
        """The folder that the views read. It stays while this is open."""
        self._open.enter_context(in_use(self.generation))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._open.close()
        _translate(error)

    def close(self) -> None:
        self._open.close()

    @property
    def connection(self) -> duckdb.DuckDBPyConnection:
        """Get it anew for each query: that brings the cache up to date."""
        if self._cache:
            self._cache.refresh()
        return self._connection

    def enable_cache(self) -> None:
        """Trades memory for speed from now on, for a caller with many queries. Answers stay the same."""
        self._cache = self._cache or QueryCache(self._connection, self.generation)
        self._snapshots.update(_VIEWS)

    @contextmanager
    def snapshot(self, *views: str, source: str = "", **only: Sequence[str]) -> Iterator[None]:
        """Within the block each view is computed once, not for each use, and does not see new rows.

        `only` keeps the rows with these values in these columns, so query nothing that needs the others.
        `source` is a query to take the rows from, if not the view's own.
        """
        wanted = " and ".join(f"{column} in ${column}::varchar[]" for column in only) or "true"
        with ExitStack() as stack:
            for view in views:
                if only or view not in self._snapshots:
                    rows = source or f"from catalog.{view}"
                    self.rows(f"create temp table {view} as from ({rows}) where {wanted}", only)
                    stack.callback(self.rows, f"drop table temp.{view}")
                    self._snapshots.add(view)
                    stack.callback(self._snapshots.discard, view)
            yield

    def rows(self, query: str, parameters: Parameters = None) -> list[Row]:
        try:
            connection = self.connection
            if self._cache:
                self._cache.prepare(query)
            cursor = connection.execute(query, parameters)
            names = [column[0] for column in cursor.description or ()]
            return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]
        except Exception as error:
            _translate(error)
            raise

    def named(self, query: str, /, **parameters: Any) -> list[Row]:
        """The rows of one of `sql/queries`."""
        return self.rows(named_query(query), parameters)


def _translate(error: BaseException | None) -> None:
    # DuckDB catches Ctrl-C during a query, and raises a RuntimeError with this message instead.
    if isinstance(error, RuntimeError) and str(error) == "Query interrupted":
        raise KeyboardInterrupt from None
    # Bytes that are no valid Parquet inside a file raise the base class.
    if isinstance(error, duckdb.IOException | duckdb.InvalidInputException) or type(error) is duckdb.Error:
        raise MetaHarnessError(
            f"Could not read the store: {error}\n`meta-harness doctor` finds and repairs damaged files."
        ) from error


# Traces are left out: they unpack to hundreds of times their size. Of `unscored_steps`, only tiny files
# are cached, such as those that say which samples are set aside.
_TABLES = (
    "candidates",
    "trials",
    "eliminations",
    "drops",
    "standings",
    "iterations",
    "charges",
    "unscored_steps",
    "releases",
)
# Caching saves the cost of opening a file, which matters only for small ones.
_SMALL_FILE_BYTES = 128_000
_ONE_STEP_BYTES = 8_000
_TABLE_BYTES = 32_000_000
_SCORE_TABLES = {"candidates", "trials", "unscored_steps"}
# For `RANKING_VIEWS` and two more: the views whose readers need it, and the tables that it is made from.
_VIEWS = {
    "scored_ids": (r"\w+", {"unscored_steps"}),
    "versions": (r"\w+", {"candidates"}),
    "parents": (r"\w+", {"candidates"}),
    "trial_totals": ("coverage|statuses|candidates|scores|leaderboard|frontier", _SCORE_TABLES),
    "scores": ("scores|leaderboard|frontier", {*_SCORE_TABLES, "releases", "drops"}),
    "statuses": ("statuses|candidates", {*_SCORE_TABLES, "releases", "drops", "eliminations"}),
    "rescoring": ("rescoring|candidates", {"candidates", "standings", "releases"}),
}


@dataclass
class _Files:
    seen: set[str] = field(default_factory=set)
    on_disk: list[str] = field(default_factory=list)
    cached_bytes: int = 0


class QueryCache:
    """Keeps small Parquet files and `RANKING_VIEWS` in memory, and adds new files as they appear.

    Files in `folder` are never changed or removed, so a name that was not seen before means new rows.
    """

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
            # Put back only at the end, so that after an interrupt it starts over and no row counts twice.
            files = self._files.pop(table, None) or self._start(table)
            names = {name for name in os.listdir(self._folder / table) if name.endswith(".parquet")}
            if new := names - files.seen:
                for view in [view for view, (_, tables) in _VIEWS.items() if table in tables]:
                    self._views.discard(view)
                    self._connection.execute(f"drop table if exists temp.main.{view}")
                self._add(table, files, sorted(new))
            self._files[table] = files

    def prepare(self, query: str) -> None:
        """Computes the views that the query needs, and keeps them until their rows change."""
        for view, (pattern, _) in _VIEWS.items():
            if view not in self._views and re.search(rf"\b(from|join) ({pattern})\b", query):
                self._connection.execute(f"create or replace temp table {view} as from catalog.{view}")
                self._views.add(view)

    def _start(self, table: str) -> _Files:
        self._connection.execute(f"create or replace temp table cached_{table} as {_whole(table)} limit 0")
        return _Files()

    def _add(self, table: str, files: _Files, names: list[str]) -> None:
        small: list[str] = []
        most = _ONE_STEP_BYTES if table == "unscored_steps" else _SMALL_FILE_BYTES
        for name in names:
            path = self._folder / table / name
            size = path.stat().st_size
            fits = size <= most and files.cached_bytes + size <= _TABLE_BYTES
            files.cached_bytes += size * fits
            (small if fits else files.on_disk).append(literal(glob.escape(str(path))))
        statements = [f"insert into cached_{table} {_rows(small)}"] if small else []
        rest = f" union all {_rows(files.on_disk)}" if files.on_disk else ""
        statements.append(f"create or replace temp view all_{table} as from cached_{table}{rest}")
        self._connection.execute(";".join(statements))
        files.seen.update(names)


def _whole(table: str) -> str:
    return f"from parquet_rows(store_files('{table}'))"


def _rows(files: list[str]) -> str:
    return f"from parquet_rows([{', '.join(files)}])"

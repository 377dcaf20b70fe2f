"""A read-only connection to the views."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import duckdb

from meta_harness.analysis.engine import borrowed_engine
from meta_harness.analysis.query_cache import QueryCache
from meta_harness.analysis.views import OBJECTIVE_FILTER, sums_only
from meta_harness.core.resources import resource
from meta_harness.core.text import literal
from meta_harness.errors import MetaHarnessError
from meta_harness.store.generations import in_use

Parameters = Mapping[str, Any] | Sequence[Any] | None
Row = dict[str, Any]

RANKING_VIEWS = ("scored_ids", "versions", "parents", "trial_totals", "scores")
"""A snapshot of these gives several queries one ranking, whatever is stored meanwhile."""


@cache
def named_query(name: str) -> str:
    """The text of `sql/queries/NAME.sql`."""
    return resource("sql", "queries", f"{name}.sql").read_text("utf-8")


class Analysis:
    """Runs queries. Each sees all that has been stored until then, and takes no lock on the store."""

    def __init__(self, catalog: Path) -> None:
        self.catalog = catalog
        self._open = ExitStack()
        self._engine = self._open.enter_context(borrowed_engine())
        self._connection = self._open.enter_context(self._engine.database.cursor())
        with _translated():
            [(pattern,)] = self._connection.execute(
                f"attach {literal(str(catalog))} as catalog (read_only); use catalog;"
                "set timezone = 'UTC'; set parquet_metadata_cache = true; select store_files('any')"
            ).fetchall()
        # Undoes `glob.escape`.
        self.generation = Path(re.sub(r"\[(.)]", r"\1", pattern)).parents[1]
        """The folder that the views read. It stays while this is open."""
        self._open.enter_context(in_use(self.generation))
        self._cache = QueryCache(self._connection, self.generation)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._open.close()
        _translate(error)

    def close(self) -> None:
        self._open.close()

    @property
    def connection(self) -> duckdb.DuckDBPyConnection:
        """For a query that is to run as it is written. Get it anew for each: that drops what is outdated."""
        self._engine.is_reusable = False  # The caller may change its settings.
        self._cache.refresh()
        return self._connection

    def user_connection(self) -> duckdb.DuckDBPyConnection:
        """The same for a user's statement, which could list the cache's tables or take their names."""
        self._cache.clear()
        return self.connection

    def enable_cache(self) -> None:
        """Trades memory for speed from now on, for a caller with many queries. Answers stay the same."""
        self._cache.keep_files()

    @contextmanager
    def snapshot(self, *views: str, source: str = "", **only: Sequence[str]) -> Iterator[None]:
        """Within the block each view is computed once, not for each use, and does not see new rows.

        `only` keeps the rows with these values in these columns, so query nothing that needs the others.
        `source` is a query to take the rows from, if not the view's own.
        """
        with ExitStack() as stack:
            with _translated():
                for view in views:
                    stack.enter_context(self._cache.pinned(view, source, only))
            yield

    def execute(self, query: str, parameters: Parameters = None) -> duckdb.DuckDBPyConnection:
        """A cursor to fetch the result from, before the next query."""
        with _translated():
            self._cache.prepare(query)
            return self._connection.execute(query, parameters)

    def rows(self, query: str, parameters: Parameters = None) -> list[Row]:
        cursor = self.execute(query, parameters)
        names = [column[0] for column in cursor.description or ()]
        with _translated():
            return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]

    def named(self, query: str, /, **parameters: Any) -> list[Row]:
        """The rows of one of `sql/queries`."""
        sql = named_query(query)
        return self.rows(sums_only(sql) if OBJECTIVE_FILTER in sql and self._has_sums else sql, parameters)

    @cached_property
    def _has_sums(self) -> bool:
        return not self.rows("select objective_may_use('label') as may")[0]["may"]


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _translate(error)
        raise


def _translate(error: BaseException | None) -> None:
    # DuckDB catches Ctrl-C during a query, and raises a RuntimeError with this message instead.
    if isinstance(error, RuntimeError) and str(error) == "Query interrupted":
        raise KeyboardInterrupt from None
    # Bytes that are no valid Parquet inside a file raise the base class.
    if isinstance(error, duckdb.IOException | duckdb.InvalidInputException) or type(error) is duckdb.Error:
        raise MetaHarnessError(
            f"Could not read the store: {error}\n`meta-harness doctor` finds and repairs damaged files."
        ) from error

"""A read-only connection to the views."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import duckdb

from meta_harness.core.resources import OFFLINE, resource
from meta_harness.errors import MetaHarnessError

if TYPE_CHECKING:
    from meta_harness.analysis.query_cache import QueryCache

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
        from meta_harness.analysis.query_cache import QueryCache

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

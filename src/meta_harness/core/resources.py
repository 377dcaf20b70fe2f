"""The files that ship in the package, and the DuckDB connections that run its SQL."""

from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meta_harness.records import digest

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_OFFLINE: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}


def connect_duckdb(**config: Any) -> "DuckDBPyConnection":
    """A new database in memory, with no progress bar and no downloads of extensions."""
    import duckdb

    # In an interactive session `connect` turns the progress bar on, and in a notebook without ipywidgets
    # turning it off is an error. A cursor is a second connection, which starts with the bar off.
    return duckdb.connect(config=_OFFLINE | config).cursor()


def resource(*parts: str) -> Path:
    """A path under the package, such as `resource("sql", "views")`."""
    return Path(str(files("meta_harness").joinpath(*parts)))


@cache
def sql_digest() -> str:
    """Changes with any shipped SQL, so that what another release derived is derived again."""
    return digest([path.read_text("utf-8") for path in sorted(resource("sql").rglob("*.sql"))])

"""The files that ship in the package."""

from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from meta_harness.records import digest

OFFLINE: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
"""Settings with which DuckDB uses only the extensions that ship in it."""


def resource(*parts: str) -> Path:
    """A path under the package, such as `resource("sql", "views")`."""
    return Path(str(files("meta_harness").joinpath(*parts)))


@cache
def sql_digest() -> str:
    """Changes with any shipped SQL, so that what another release derived is derived again."""
    return digest([path.read_text("utf-8") for path in sorted(resource("sql").rglob("*.sql"))])

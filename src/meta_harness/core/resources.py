"""What installed packages provide: our own files, DuckDB connections for our SQL, and plug-ins."""

import threading
from abc import ABCMeta
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from inspect import isabstract
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meta_harness.errors import InputError
from meta_harness.records import digest

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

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
    return Path(__file__).parents[1].joinpath(*parts)


@cache
def sql_digest() -> str:
    """Changes with any shipped SQL, so that what another release derived is derived again."""
    return digest([path.read_text("utf-8") for path in sorted(resource("sql").rglob("*.sql"))])


def preload(*modules: str) -> threading.Thread:
    """Imports modules on another thread, while this one waits for DuckDB, the disk or a sandbox.

    Whoever needs one imports it as usual, and so gets any error.
    """

    def load() -> None:
        for name in modules:
            with suppress(Exception):
                import_module(name)

    thread = threading.Thread(target=load, name="preload")
    thread.start()
    return thread


@contextmanager
def preloading(*modules: str) -> Iterator[None]:
    """The same, but done when the block ends: two threads that import one package can see half of it."""
    thread = preload(*modules)
    try:
        yield
    finally:
        thread.join()


def load_plugin(entry: "EntryPoint", base: ABCMeta) -> Any:
    """The class that an entry point names. Raises InputError unless it is a concrete subclass of `base`."""
    try:
        found = entry.load()
    except Exception as error:
        raise InputError(
            f"The {base.__name__.lower()} `{entry.name}` cannot be loaded from {entry.value}: {error!r}. "
            "Mend or reinstall its package."
        ) from None
    if not (isinstance(found, type) and issubclass(found, base)) or isabstract(found):
        required = ", ".join(f"`{name}`" for name in sorted(base.__abstractmethods__))
        raise InputError(f"{entry.value} must be a subclass of {base.__name__} that defines {required}.")
    return found

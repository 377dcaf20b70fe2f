"""The inside of a process that answers one untrusted query.

DuckDB may open no file at all, since any path that it can read it can also overwrite. Its tables are Arrow
datasets, of which Arrow reads only the columns and row groups that the query needs.
"""

import os
import resource
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NoReturn

import duckdb
import pyarrow as pa

from meta_harness.core.resources import connect_duckdb
from meta_harness.core.worker import Channel
from meta_harness.errors import RequestError

_ERROR_CHARS = 4_000


def connect(memory_mb: int, threads: int) -> duckdb.DuckDBPyConnection:
    """An empty database. Register its tables, then give it to `confine`."""
    pa.set_cpu_count(threads)
    return connect_duckdb(temp_directory="", memory_limit=f"{memory_mb // 2}MiB", threads=threads)


def confine(
    connection: duckdb.DuckDBPyConnection, query: str, parameters: Mapping[str, Any] | None = None
) -> duckdb.DuckDBPyRelation:
    """Shuts the connection off from all files for good, and gives the query's rows.

    No file may be attached, since DuckDB keeps those open to queries.
    """
    connection.execute(
        "SET python_enable_replacements = false; SET enable_external_access = false;"
        "SET lock_configuration = true"
    )
    # This check only makes the message clearer: the connection's settings are what stops a write.
    kinds = [statement.type for statement in connection.extract_statements(query)]
    # A PIVOT counts as several statements, since it first makes a type of its values.
    if kinds not in ([duckdb.StatementType.SELECT], [duckdb.StatementType.MULTI]) or (
        (rows := connection.sql(query, params=parameters or None)) is None
    ):
        raise RequestError("Send one query that only reads: SELECT, DESCRIBE, SUMMARIZE or SHOW.")
    return rows


def serve(answer: Callable[..., Any]) -> NoReturn:
    """The whole life of the process. `answer` takes the arguments of `run_confined`."""

    def query(**arguments: Any) -> dict[str, Any]:
        try:
            return {"result": answer(**arguments)}
        except Exception as error:
            return {"error": "\n".join([str(error)[:_ERROR_CHARS], *getattr(error, "__notes__", ())])}

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most if most > 0 else 10_240, most))
    Channel().serve(query=query)
    # An orderly exit would wait for Arrow's threads to finish a scan that LIMIT abandoned.
    os._exit(0)

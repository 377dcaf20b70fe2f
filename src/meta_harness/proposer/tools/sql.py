"""A proposer's SQL over `parquet/` in its folder, each query in a process of its own."""

import re
from pathlib import Path, PurePosixPath

from meta_harness.core.worker import Worker
from meta_harness.errors import RequestError
from meta_harness.proposer.tools import files

PARQUET = PurePosixPath("parquet")
MAX_ROWS = 200
MAX_QUERY_CHARS = 100_000
TIMEOUT_S = 30.0
MEMORY_MB = 2048
_ENV = {"PYTHONUTF8": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}


def tables(folder: Path) -> list[str]:
    """The tables on offer: one for each real folder in `parquet/`."""
    try:
        names = files.list_folder(folder, PARQUET)
    except OSError:
        return []
    return [name[:-1] for name in names if re.fullmatch(r"\w+/", name, re.ASCII)]


def tables_named(folder: Path, query: str) -> list[str]:
    words = set(re.findall(r"\w+", query.lower()))
    return [table for table in tables(folder) if table.lower() in words]


async def query_folder(
    folder: Path, query: str, timeout_s: float = TIMEOUT_S, memory_mb: int = MEMORY_MB
) -> str:
    """The result as text: a JSON array of column names, then one a row.

    Raises RequestError if the query is wrong, reaches for a file, or passes a limit.
    """
    if len(query) > MAX_QUERY_CHARS:
        raise RequestError(f"The query is over {MAX_QUERY_CHARS:,} characters. Shorten it.")
    # DuckDB's own memory limit covers only its buffers, not long strings, lists or Arrow's reading.
    worker = Worker("meta_harness.proposer.tools.sql_worker", env=_ENV, memory_mb=memory_mb)
    try:
        reply = await worker.acall("query", timeout_s, folder=str(folder), query=query, memory_mb=memory_mb)
    except TimeoutError:
        raise RequestError(
            f"The query was stopped after {timeout_s:g} s. Filter or aggregate more."
        ) from None
    except MemoryError:
        raise RequestError(
            f"The query needs over {memory_mb} MB of memory. Select fewer rows or columns."
        ) from None
    except ChildProcessError as error:
        raise RequestError(str(error) or "The query crashed. Simplify it.") from None
    finally:
        worker.kill()
    if "error" in reply:
        raise RequestError(reply["error"])
    return str(reply["result"])

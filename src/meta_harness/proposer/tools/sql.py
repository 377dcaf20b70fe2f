"""A proposer's SQL over `parquet/` in its folder, each query in a process of its own."""

import re
from pathlib import Path, PurePosixPath

from meta_harness.analysis.confined import run_confined
from meta_harness.proposer.tools import files

PARQUET = PurePosixPath("parquet")
MAX_ROWS = 200
TIMEOUT_S = 30.0
MEMORY_MB = 2048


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
    worker = "meta_harness.proposer.tools.sql_worker"
    return str(await run_confined(worker, query, timeout_s, memory_mb, folder=str(folder)))

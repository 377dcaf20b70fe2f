"""A proposer's SQL over the `parquet/` folder of its view, each query in a process of its own."""

import asyncio
import json
import re
import sys
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

from meta_harness.errors import RequestError
from meta_harness.proposer.tools import files

PARQUET = PurePosixPath("parquet")
MAX_ROWS = 200
MAX_QUERY_CHARS = 100_000
TIMEOUT_S = 30.0
MEMORY_MB = 2048
_WATCH_S = 0.02


def tables(view: Path) -> list[str]:
    """The tables on offer: one for each real folder in `parquet/`."""
    try:
        names = files.list_folder(view, PARQUET)
    except OSError:
        return []
    return [name[:-1] for name in names if re.fullmatch(r"\w+/", name, re.ASCII)]


def tables_named(view: Path, query: str) -> list[str]:
    words = set(re.findall(r"\w+", query.lower()))
    return [table for table in tables(view) if table.lower() in words]


async def query_view(view: Path, query: str, timeout_s: float = TIMEOUT_S, memory_mb: int = MEMORY_MB) -> str:
    """The result as text: a JSON array of column names, then one a row.

    Raises RequestError if the query is wrong, reaches for a file, or passes a limit.
    """
    if len(query) > MAX_QUERY_CHARS:
        raise RequestError(f"The query is over {MAX_QUERY_CHARS:,} characters. Shorten it.")
    job = {"view": str(view), "query": query, "timeout_s": timeout_s, "memory_mb": memory_mb}
    worker = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-X", "utf8", "-m", "meta_harness.proposer.tools.sql_worker"),
        # No variable of the host's reaches the query's process.
        env={"PYTHONPATH": ":".join(filter(None, sys.path)), "ARROW_DEFAULT_MEMORY_POOL": "system"},
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    answer = asyncio.create_task(worker.communicate(json.dumps(job).encode()))
    try:
        async with asyncio.timeout(timeout_s):
            await _watch_memory(worker.pid, answer, memory_mb)
    except TimeoutError:
        raise RequestError(
            f"The query was stopped after {timeout_s:g} s. Filter or aggregate more."
        ) from None
    finally:
        with suppress(ProcessLookupError):
            worker.kill()
        output, complaint = await answer
    if worker.returncode:
        raise RequestError(complaint.decode(errors="replace").strip() or "The query crashed. Simplify it.")
    return output.decode()


async def _watch_memory(pid: int, answer: asyncio.Task[tuple[bytes, bytes]], memory_mb: int) -> None:
    """DuckDB's own limit covers only its buffers, not long strings, lists or Arrow's reading."""
    while not answer.done():
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).memory_info().rss > memory_mb * 2**20:
                raise RequestError(
                    f"The query needs over {memory_mb} MB of memory. Select fewer rows or columns."
                )
        await asyncio.wait([answer], timeout=_WATCH_S)

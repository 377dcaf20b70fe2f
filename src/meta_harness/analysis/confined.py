"""Runs an untrusted query in a process of its own, which is killed at a limit of time or memory."""

from typing import Any

from meta_harness.core.worker import Worker
from meta_harness.errors import RequestError

MAX_QUERY_CHARS = 100_000
_ENV = {"PYTHONUTF8": "1", "ARROW_DEFAULT_MEMORY_POOL": "system", "OPENBLAS_NUM_THREADS": "1"}


async def run_confined(module: str, query: str, timeout_s: float, memory_mb: int, **arguments: Any) -> Any:
    """What the function returns that `module` gives to `confined_worker.serve`. Cancelling ends the process.

    Raises RequestError if the query is wrong, reaches for a file, or passes a limit.
    """
    if len(query) > MAX_QUERY_CHARS:
        raise RequestError(f"The query is over {MAX_QUERY_CHARS:,} characters. Shorten it.")
    # DuckDB's own memory limit covers only its buffers, not long strings, lists or Arrow's reading.
    worker = Worker(module, env=_ENV, memory_mb=memory_mb)
    try:
        reply = await worker.acall("query", timeout_s, query=query, memory_mb=memory_mb, **arguments)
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
    return reply["result"]

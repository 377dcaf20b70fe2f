"""What a server does for its store: compaction, retention, and erasures that were begun elsewhere.

The work is a process of its own, which shares no interpreter with the requests and may be killed at any time.
"""

import asyncio
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from meta_harness.core.observer import Observer
from meta_harness.erasure import finish
from meta_harness.erasure.record import unapplied
from meta_harness.errors import MetaHarnessError
from meta_harness.store.generations import Generations
from meta_harness.store.layout import BusyError, Layout

POLL_S = 60.0
MANY_FILES = 300
"""In one table. With fewer, a query gains little from merging them."""
# Each generation costs a link for every new file, and the oldest make way for new ones.
LEAST_GAP_S = 3600.0
_DAY_S = 86_400


async def keep_tidy(layout: Layout, retention_days: int | None, observer: Observer) -> None:
    """Never returns. A failure is told once, and the work is tried again an hour later."""
    last, problem = 0.0, ""
    while True:
        await asyncio.sleep(POLL_S)
        with suppress(OSError, MetaHarnessError):
            if time.time() - last >= LEAST_GAP_S and await asyncio.to_thread(
                _is_due, layout, retention_days, last
            ):
                last, said = time.time(), await _run(layout, retention_days)
                if said and said != problem:
                    observer.note(f"The store could not be tidied: {said}")
                problem = said


def _is_due(layout: Layout, retention_days: int | None, last: float) -> bool:
    *older, current = Generations(layout.store).all()
    is_new_day = last // _DAY_S != time.time() // _DAY_S
    return bool((is_new_day and (retention_days or older)) or _is_crowded(current) or unapplied(layout))


def _is_crowded(generation: Path) -> bool:
    """Never soon after a compaction, which may have been another server's."""
    tables = (table for table in generation.glob("*/") if table.name != "samples")
    return time.time() - int(generation.name) >= LEAST_GAP_S and any(
        sum(not name.startswith("+") for name in os.listdir(table)) >= MANY_FILES for table in tables
    )


async def _run(layout: Layout, retention_days: int | None) -> str:
    """Returns why it failed, if it did."""
    arguments = "-P", "-m", __name__, str(layout.root), str(retention_days or 0)
    # Ctrl-C must reach the server alone.
    child = await asyncio.create_subprocess_exec(
        sys.executable,
        *arguments,
        stdin=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    try:
        _, said = await child.communicate()
    finally:
        if child.returncode is None:
            child.kill()
            await child.wait()
    last_line = said.decode(errors="replace").strip().rpartition("\n")[2]
    return (last_line or f"It ended with status {child.returncode}.") if child.returncode else ""


def tidy(layout: Layout, retention_days: int) -> None:
    """Safe beside a search and other servers."""
    from meta_harness.evaluation.project import Project
    from meta_harness.store.compaction import compact_tables
    from meta_harness.store.retention import ExpiredRequests

    with suppress(BusyError):
        finish(layout)
    generations = Generations(layout.store)
    with generations.rewriting():
        before = generations.current
        generations.retire()
        if sum(1 for _ in before.glob("*/[!+]*.parquet")) >= MANY_FILES:
            compact_tables(generations)
        if retention_days:
            ExpiredRequests(layout, retention_days).remove()
    # This points `catalog.duckdb` at the new generation. Data that cannot be read is for `status` to name.
    if generations.current != before:
        with suppress(MetaHarnessError):
            Project(layout.root).analysis(register_edits=False).close()


if __name__ == "__main__":
    os.nice(10)
    try:
        tidy(Layout(Path(sys.argv[1])), int(sys.argv[2]))
    except MetaHarnessError as error:
        sys.exit(" ".join(str(error).split()))

"""A DuckDB engine for one connection at a time. Starting one is slow, so a process keeps one."""

import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import duckdb

from meta_harness.core.resources import connect_duckdb

# An engine remembers the footer of each file that it has read, so a server must not keep one for good.
_MAX_AGE_S = 60


@dataclass
class Engine:
    database: duckdb.DuckDBPyConnection = field(default_factory=lambda: connect_duckdb(temp_directory=""))
    started: float = field(default_factory=time.monotonic)
    is_reusable: bool = True


_idle: deque[Engine] = deque(maxlen=1)
# A forked process has none of an engine's threads, so it can neither use nor close it.
_of_parent: list[Engine] = []


@contextmanager
def borrowed_engine() -> Iterator[Engine]:
    """Attach one database to it as `catalog`, and close your cursors before the block ends."""
    try:
        engine = _idle.pop()
    except IndexError:
        engine = Engine()
    try:
        yield engine
    finally:
        with suppress(duckdb.Error):
            if engine.is_reusable and time.monotonic() - engine.started < _MAX_AGE_S:
                engine.database.execute("detach database if exists catalog")
                _idle.append(engine)
            else:
                engine.database.close()


def _forget() -> None:
    _of_parent.extend(_idle)
    _idle.clear()


os.register_at_fork(after_in_child=_forget)

"""The lock of a workspace's only writer. The system releases it when its holder dies."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from filelock import FileLock, Timeout

from meta_harness.errors import MetaHarnessError
from meta_harness.store.files import writing
from meta_harness.store.layout import Layout

LOCK_WAIT_S = 2.0
"""How long a writer waits. A reader holds the lock for a moment when it registers an edited file."""


class BusyError(MetaHarnessError):
    """Another command is writing to the workspace."""


@contextmanager
def writer_lock(layout: Layout, wait_s: float = 0) -> Iterator[None]:
    """Raises BusyError if another still holds it after `wait_s`."""
    layout.ensure()
    holder = layout.lock.with_suffix(".pid")
    with ExitStack() as stack:
        with writing(layout.lock):
            try:
                stack.enter_context(FileLock(layout.lock, timeout=wait_s))
            except Timeout:
                process = holder.read_text() if holder.exists() else "unknown"
                raise BusyError(
                    f"Another command (process {process}) is already writing to {layout.root}. "
                    "Wait for it, or stop it. `status`, `sql` and the other readers work meanwhile."
                ) from None
            holder.write_text(str(os.getpid()))
        yield

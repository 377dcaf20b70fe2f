"""A lease on a remote, so that searches take turns. Merges do not depend on it: it only saves work."""

import getpass
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pydantic import BaseModel, ValidationError

from meta_harness.core.observer import Observer
from meta_harness.errors import MetaHarnessError
from meta_harness.store.layout import BusyError
from meta_harness.store.remote.bucket import ABSENT, Bucket

KEY = "lease.json"
TERM_S = 300.0
"""How long a lease outlives its last renewal. Clocks must agree within a minute or two."""
_POLL_S = 5.0


class _Record(BaseModel):
    holder: str = ""
    token: str = ""
    until: float = 0


class Lease:
    """`lost` becomes true if another took it over, as after this machine slept past its term."""

    def __init__(self, bucket: Bucket, holder: str, term_s: float) -> None:
        self._bucket, self._term_s = bucket, term_s
        self.holder, self.lost = holder, False
        self.token = secrets.token_hex(8)

    def take(self) -> str | None:
        """Returns who has it, if another does."""
        while True:
            record, version = self._read()
            if record.token == self.token:
                return None
            if record.until > time.time() and record.holder != self.holder:
                return record.holder
            if self._write(self._term_s, version):
                return None

    def renew(self, term_s: float) -> None:
        record, version = self._read()
        if record.token == self.token:
            self._write(term_s, version)
        else:
            self.lost = True

    def _read(self) -> tuple[_Record, str]:
        if (stored := self._bucket.get(KEY)) is None:
            return _Record(), ABSENT
        try:
            return _Record.model_validate_json(stored.data), stored.version
        except ValidationError:
            return _Record(), stored.version

    def _write(self, term_s: float, version: str) -> bool:
        record = _Record(holder=self.holder, token=self.token, until=term_s and time.time() + term_s)
        return self._bucket.put(KEY, record.model_dump_json().encode(), over=version)


@contextmanager
def hold_lease(
    bucket: Bucket, holder: str | None, wait_s: float, observer: Observer, term_s: float = TERM_S
) -> Iterator[Lease]:
    """Raises BusyError if another still has it after `wait_s`. The same `holder` takes it over at once."""
    lease = Lease(bucket, holder or _this_process(), term_s)
    deadline, told = time.monotonic() + wait_s, None
    while (other := lease.take()) is not None:
        if time.monotonic() >= deadline:
            raise BusyError(
                f"{other} has the lease on {bucket.url}. Wait for it: if that has died, the lease ends "
                f"within {term_s / 60:g} minutes."
            )
        if told != other:
            observer.note(f"Waiting for {other}, which has the lease on {bucket.url}.")
        told = other
        time.sleep(max(0, min(_POLL_S, deadline - time.monotonic())))
    ended = threading.Event()

    def keep() -> None:
        while not (ended.wait(term_s / 5) or lease.lost):
            with suppress(MetaHarnessError):
                lease.renew(term_s)

    thread = threading.Thread(target=keep, name="lease", daemon=True)
    thread.start()
    try:
        yield lease
    finally:
        ended.set()
        thread.join()
        # If this fails, the lease runs out by itself.
        with suppress(MetaHarnessError):
            lease.renew(0)


def end_lease(bucket: Bucket, token: str) -> None:
    """For a holder that is known to be dead. Does nothing if another has taken the lease since."""
    lease = Lease(bucket, "", 0)
    lease.token = token
    lease.renew(0)


def _this_process() -> str:
    user = "someone"
    with suppress(KeyError, OSError):
        user = getpass.getuser()
    return f"{user}@{socket.gethostname()} (process {os.getpid()}, {secrets.token_hex(2)})"

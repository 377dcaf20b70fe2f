"""Keeps a `command` proposer, which has the network, away from a server that has no token.

It could otherwise read sealed verdicts, send labels and spend money. So while one runs, such a server answers
only the connections that it can trace to some other process.
"""

import asyncio
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

import psutil
from filelock import FileLock

from meta_harness.release.standby import is_held, servers_folder
from meta_harness.store.files import read_index, write_text
from meta_harness.store.layout import Layout

# A busy server may read a request only after the proposer that sent it has ended.
_WARY_FOR_S = 10.0

Address = tuple[str, int]


@contextmanager
def proposer_running(layout: Layout) -> Iterator[None]:
    """Tells the workspace's servers to answer no process that descends from this one."""
    servers_folder(layout)
    notice = _notice(layout)
    with FileLock(notice.with_suffix(".held")):
        write_text(notice, json.dumps({"pid": os.getpid()}))
        try:
            yield
        finally:
            notice.unlink(missing_ok=True)


class Callers:
    """Costs a request one `stat` while no proposer runs."""

    def __init__(self, layout: Layout) -> None:
        self._notice = _notice(layout)
        self._wary_until = 0.0
        self._cleared: WeakSet[asyncio.BaseTransport] = WeakSet()
        self._listing = asyncio.Lock()
        self._listed_at = 0.0
        self._owners: dict[tuple[Address, Address], int] = {}

    async def may_be_proposer(self, connection: asyncio.BaseTransport | None) -> bool:
        if connection in self._cleared:
            return False
        now, search = time.monotonic(), self._search()
        if search:
            self._wary_until = now + _WARY_FOR_S
        if now >= self._wary_until:
            return False
        if connection is None:
            return True
        ends = (
            _address(connection.get_extra_info("peername")),
            _address(connection.get_extra_info("sockname")),
        )
        async with self._listing:
            # One list serves all who came before it was made. An older one may name a port's last owner.
            if self._listed_at <= now:
                self._listed_at, self._owners = time.monotonic(), await asyncio.to_thread(_owners)
        if ends not in self._owners or not _is_apart(self._owners[ends], search):
            return True
        self._cleared.add(connection)
        return False

    def _search(self) -> int | None:
        """The process whose proposer is running."""
        if self._notice.exists() and is_held(self._notice.with_suffix(".held")):
            return read_index(self._notice).get("pid")
        return None


def _notice(layout: Layout) -> Path:
    return layout.servers / "proposer.json"


def _owners() -> dict[tuple[Address, Address], int]:
    """The process at the first end of each connection, unless that end is closed or another user's."""
    found = psutil.net_connections("tcp")
    return {(_address(c.laddr), _address(c.raddr)): c.pid for c in found if c.pid and c.raddr}


def _is_apart(pid: int, search: int | None) -> bool:
    """The sandbox's supervisor adopts orphans, so nothing that a proposer starts leaves the search's line."""
    with suppress(psutil.Error):
        line = [process := psutil.Process(pid), *process.parents()]
        # A line that stops short of the first process lost a member while it was read.
        return line[-1].ppid() == 0 and all(ancestor.pid != search for ancestor in line[1:])
    return False


def _address(end: Any) -> Address:
    return (end[0].removeprefix("::ffff:"), end[1]) if end else ("", 0)

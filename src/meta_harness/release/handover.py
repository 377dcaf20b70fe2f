"""How `promote` has each running server train a release before the switch, through files in the store."""

import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock

from meta_harness.core.observer import Observer
from meta_harness.errors import MetaHarnessError
from meta_harness.store.files import is_locked, read_index, write_text, writing
from meta_harness.store.layout import Layout
from meta_harness.store.releases import Release

FLUSH_AFTER_S = 1.0
"""How long a server holds an answered request before it stores it."""
_POLL_S = 0.02
_NOTE_AFTER_S = 2.0


@contextmanager
def servers_ready(layout: Layout, release: Release, observer: Observer, limit_s: float) -> Iterator[None]:
    """Enters once every server has the release ready. Raises if one cannot run it, or not in `limit_s`."""
    promotion_id = secrets.token_hex(8)
    path = _servers_folder(layout) / "next.json"
    with FileLock(path.with_suffix(".held")):
        write_text(path, json.dumps({"call": promotion_id, "release": asdict(release)}))
        try:
            note_at, deadline = time.monotonic() + _NOTE_AFTER_S, time.monotonic() + limit_s
            while not all(_is_ready(report, promotion_id) for report in _reports(layout)):
                if time.monotonic() > deadline:
                    raise MetaHarnessError(
                        f"Nothing was promoted, because `serve` did not learn {release.candidate} within "
                        f"{limit_s:g} seconds. Restart it if it is stuck, or raise `[serve] ready_s`."
                    )
                time.sleep(_POLL_S)
                if time.monotonic() > note_at:
                    observer.note(f"Waiting for `serve` to learn {release.candidate}; it goes on answering.")
                    note_at = float("inf")
            yield
        finally:
            path.unlink(missing_ok=True)


def pending_promotion(layout: Layout) -> tuple[str, Release] | None:
    """The id of a promotion under way, and its release."""
    path = layout.servers / "next.json"
    fields = read_index(path)
    if not fields or not is_locked(path.with_suffix(".held")):
        return None
    return fields["call"], Release(**fields["release"])


@contextmanager
def registered_server(layout: Layout) -> Iterator[Path]:
    """Makes promotions wait for this process. Yields the file for `report_ready`."""
    lock = _servers_folder(layout) / f"{os.getpid()}-{secrets.token_hex(4)}.lock"
    with FileLock(lock):
        try:
            yield lock.with_suffix(".json")
        finally:
            lock.with_suffix(".json").unlink(missing_ok=True)
            lock.unlink(missing_ok=True)


def is_served(layout: Layout) -> bool:
    return bool(_reports(layout))


def report_ready(path: Path, promotion_id: str, problem: str | None) -> None:
    write_text(path, json.dumps({"call": promotion_id, "problem": problem}))


def _servers_folder(layout: Layout) -> Path:
    with writing(layout.servers):
        layout.servers.mkdir(exist_ok=True)
    return layout.servers


def _reports(layout: Layout) -> list[Path]:
    return [lock.with_suffix(".json") for lock in layout.servers.glob("*.lock") if is_locked(lock)]


def _is_ready(path: Path, promotion_id: str) -> bool:
    found = read_index(path)
    if found.get("call") == promotion_id and found["problem"]:
        raise MetaHarnessError(f"Nothing was promoted, because `serve` cannot run it: {found['problem']}")
    return found.get("call") == promotion_id

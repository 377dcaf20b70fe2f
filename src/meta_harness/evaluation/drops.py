"""Takes a candidate out of the running, or puts it back. Neither waits for a running search."""

import time
from dataclasses import dataclass

from filelock import FileLock

from meta_harness.analysis.connection import Analysis, Row
from meta_harness.analysis.lookup import find_candidate
from meta_harness.errors import InputError
from meta_harness.evaluation.project import Project
from meta_harness.records import BASELINE
from meta_harness.store.layout import Layout
from meta_harness.store.releases import LiveState
from meta_harness.store.tables import Store, microseconds

MAX_REASON_CHARS = 1000


@dataclass(frozen=True)
class Drop:
    """What dropping a candidate, or undoing that, does."""

    candidate: str
    changed: bool
    """False if it already was as asked."""
    leader: str | None
    """Who leads afterwards."""
    children: tuple[str, ...]
    """The candidates that were made from it, and stay in the running."""
    can_roll_back: bool
    """Whether `rollback` can still make it live."""


def drop(
    project: Project, name: str, reason: str | None = None, *, undo: bool = False, dry_run: bool = False
) -> Drop:
    """Raises InputError for a candidate that the others are measured against."""
    reason = " ".join((reason or "").encode(errors="replace").decode().split()) or None
    if reason and undo:
        raise InputError("A reason goes with dropping a candidate, not with undoing that.")
    if reason and len(reason) > MAX_REASON_CHARS:
        raise InputError(f"The reason has {len(reason):,} characters. Keep it to {MAX_REASON_CHARS:,}.")
    if dry_run:
        with project.mirrored() as mirror:
            return drop(mirror, name, reason, undo=undo)
    with project.analysis() as analysis, FileLock(project.layout.promotion_lock):
        row, releases = find_candidate(analysis, name), LiveState.read(project.layout)
        if not undo:
            _require_droppable(analysis, row, releases)
        changed = _record(analysis, project.layout, row, reason, undo)
        children = analysis.rows(
            "select candidate from candidates where parent_ref = ? and status in ('evaluated', 'pending')",
            [name],
        )
        best = analysis.rows("select candidate from frontier order by rank limit 1")
    return Drop(
        name,
        changed,
        best[0]["candidate"] if best else None,
        tuple(child["candidate"] for child in children),
        any(release.version == row["version"] for release in releases.stack[:-1]),
    )


def _record(analysis: Analysis, layout: Layout, row: Row, reason: str | None, undo: bool) -> bool:
    key = {"candidate": row["candidate"], "version": row["version"]}
    earlier = analysis.rows(
        """select epoch_us("at") as at_us, is_undone, reason from stored('drops') """
        "where candidate = $candidate and version = $version order by at_us desc, is_undone limit 1",
        key,
    )
    last = earlier[0] if earlier else {"at_us": 0, "is_undone": True}
    if last["is_undone"] == undo and reason in (None, last.get("reason")):
        return False
    # Later than the last, even if that came from a machine whose clock is ahead.
    at = max(microseconds(time.time()), last["at_us"] + 1)
    Store(layout.store).append("drops", [{**key, "at": at, "is_undone": undo, "reason": reason}])
    return True


def _require_droppable(analysis: Analysis, row: Row, releases: LiveState) -> None:
    name = row["candidate"]
    if row["rejection"]:
        raise InputError(f"`{name}` was rejected, so it is out of the running already.")
    if releases.live and releases.live.version == row["version"]:
        raise InputError(f"`{name}` is live. Run `rollback`, or promote another candidate, and then drop it.")
    if name == BASELINE and analysis.rows("select 1 where is_app()"):
        raise InputError(f"`{name}` is the app as it is, which every candidate must beat. Edit the app.")
    if row["origin"] != "seed" or releases.live:
        return
    # With nothing live, the sealed test is against the best seed.
    seeds = "select 1 from versions anti join drops using (candidate) where is_current and origin = 'seed'"
    if not analysis.rows(f"{seeds} and candidate <> ?", [name]):
        raise InputError(
            f"`{name}` is the only seed in the running, and a gain is measured from a seed. "
            "Add another to [search] seeds and evaluate it first."
        )
    if analysis.rows("select 1 from looks where candidates[1] = ? and len(candidates) > 1", [name]):
        raise InputError(
            f"The sealed test has measured candidates against `{name}`, and dropping it now would lower "
            "the bar after the result was seen. `test --against NAME` compares with another."
        )

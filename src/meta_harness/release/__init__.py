"""Puts a candidate live and takes it back. Neither waits for a running search."""

from __future__ import annotations

from typing import TYPE_CHECKING

from filelock import FileLock

from meta_harness.core.observer import Observer
from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.release.handover import servers_ready
from meta_harness.store.releases import Release, live_release, promote_to, step_back

if TYPE_CHECKING:
    from meta_harness.analysis.connection import Analysis, Row
    from meta_harness.evaluation.project import Project


class NotBetterError(MetaHarnessError):
    """No current sealed verdict says that the candidate beats the live release."""


def live(workspace: Project) -> Release | None:
    """The live release, or None if nothing has been promoted."""
    return live_release(workspace.layout)


def promote(
    workspace: Project, name: str, *, force: bool = False, observer: Observer | None = None
) -> Release:
    """Freezes the candidate and makes it live, once each running server has it ready.

    Raises NotBetterError without a sealed verdict of `better`, or with `minimize` of `no worse`, unless it is
    the first release or forced. Promoting what is live already changes nothing.
    """
    # Imported here, so that `rollback` loads no database.
    from meta_harness.analysis.connection import Analysis
    from meta_harness.evaluation.frozen import is_released_with
    from meta_harness.release.freeze import freeze

    require_servable(workspace)
    layout = workspace.layout
    # Opening the views registers an edited file, which then no longer has its old score.
    workspace.analysis().close()
    with FileLock(layout.promotion_lock):
        (task, catalog), replaced = workspace.load(), live(workspace)
        with Analysis(catalog) as analysis:
            row = _evaluated(analysis, name)
            unchanged = bool(replaced and is_released_with(task, replaced, layout))
            verdict = _verdict(analysis, name, replaced, unchanged) if replaced else None
            same = replaced and (replaced.candidate, replaced.version) == (name, row["version"])
            if replaced and same and unchanged and not force:
                return replaced
            wanted = task.config.objective.winning_verdict
            if replaced and verdict != wanted and not force:
                raise NotBetterError(_refusal(name, replaced, verdict, wanted, bool(same)))
            release = freeze(workspace, task, analysis, row)
        if release != replaced:
            with servers_ready(layout, release, observer or Observer(), workspace.config.serve.ready_s):
                promote_to(layout, release, replaced, forced=force, verdict=verdict)
        return release


def rollback(workspace: Project) -> Release:
    """Makes the release before the live one live again, and returns it. Reads no data."""
    return step_back(workspace.layout)


def require_servable(workspace: Project) -> None:
    if not workspace.domain.servable:
        raise InputError(
            f"The {workspace.domain.name} domain cannot be served, labelled or exported: its harnesses act "
            "in a task's container, not on one input. `export harbor NAME OUT` makes one an agent for Harbor."
        )


def _evaluated(analysis: Analysis, name: str) -> Row:
    from meta_harness.analysis.lookup import find_candidate, require_accepted

    require_accepted(row := find_candidate(analysis, name))
    status = analysis.rows("select status from statuses where candidate = ?", [name])[0]["status"]
    if status == "dropped":
        raise InputError(f"`{name}` was dropped. `drop {name} --undo` puts it back in the running.")
    if status == "stale":
        raise InputError(
            f"`{name}` is built on an earlier state of the app. `status` lists the present ones."
        )
    if status != "evaluated":
        raise MetaHarnessError(
            f"`{name}` has no full score under the present source, data and model. Run `eval {name}` first."
        )
    result = analysis.named("result", candidate=name)[0]
    if not result["works"]:
        raise MetaHarnessError(
            f"`{name}` does not run, so it cannot be promoted: {result['fault']}. `trace {name}` shows more."
        )
    return row


def _verdict(analysis: Analysis, name: str, replaced: Release, unchanged: bool) -> str | None:
    served = None if unchanged else replaced.served_split
    rows = analysis.named("release_verdict", candidate=name, version=replaced.version, served=served)
    return rows[0]["verdict"] if rows else None


def _refusal(name: str, replaced: Release, verdict: str | None, wanted: str, same: bool) -> str:
    if same:
        return (
            f"`{name}` is live already, with earlier data or settings. "
            "To release it with the present ones, promote it with --force."
        )
    if verdict is None:
        return (
            f"`{name}` has no current sealed verdict against the live `{replaced.candidate}`. "
            f"Run `test {name}`, or promote it with --force, which is recorded."
        )
    return (
        f"The sealed verdict on `{name}` against the live `{replaced.candidate}` is `{verdict}`, "
        f"not `{wanted}`. Search on, add test rows, or promote it with --force, which is recorded."
    )

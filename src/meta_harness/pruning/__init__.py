"""Frees the space of what no result, release or lineage needs.

Each kind is first planned, which writes nothing, and then removed. A dry run is the plan alone.
"""

import time
from contextlib import ExitStack
from dataclasses import dataclass

from meta_harness.analysis.connection import Analysis
from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.evaluation.project import Project
from meta_harness.pruning import files, history, machine, results
from meta_harness.pruning.plan import Freed, Removal
from meta_harness.remote import pull
from meta_harness.store.files import writing
from meta_harness.store.generations import Generations, in_use
from meta_harness.store.layout import BusyError, Layout
from meta_harness.store.remote.merge import SETTINGS
from meta_harness.store.remote.state import State
from meta_harness.store.retention import ExpiredRequests

__all__ = ["Freed", "Pruned", "catch_up", "has_keep_days", "prune"]

_DAY_S = 86400


@dataclass(frozen=True)
class Pruned:
    """What was freed, or would be."""

    kinds: tuple[Freed, ...]
    """Those of which there was any, largest first."""
    notes: tuple[str, ...] = ()
    """Why some had to stay."""

    @property
    def bytes(self) -> int:
        return sum(kind.bytes for kind in self.kinds)


def catch_up(layout: Layout) -> str | None:
    """Pulls, or this copy would prune what other copies still use. Returns why it is still stale, if so."""
    if not (base := State.read(layout).base).serial:
        return None
    try:
        conflicts = pull(layout.root, files=SETTINGS in base.files).conflicts
    except BusyError:
        raise
    except MetaHarnessError as error:
        return str(error)
    return f"{conflicts[0]} differs here and on the remote: `pull` says what to do." if conflicts else None


def has_keep_days(project: Project) -> bool:
    """Whether the user has set `[store] keep_days`, without which a schedule deletes no record."""
    return "keep_days" in project.config.store.model_fields_set


def prune(
    project: Project,
    *,
    dry_run: bool = False,
    keep_days: float | None = None,
    shared: bool = False,
    scheduled: bool = False,
    stale: str | None = None,
) -> Pruned:
    """Needs the writer's lock, unless it is a `dry_run`. `shared` adds the user's cache of environments.

    A `scheduled` one leaves old generations of the tables their grace, for other programs that read them.
    Unless `[store] keep_days` is set, it removes only what is built again when needed. So does any
    that is given `stale`, the reason from `catch_up`.
    """
    days = project.config.store.keep_days if keep_days is None else keep_days
    if not days >= 0:
        raise InputError("The days to keep must be 0 or more.")
    layout, generations = project.layout, Generations(project.layout.store)
    since = max(0.0, time.time() - days * _DAY_S)
    is_asked = not scheduled or has_keep_days(project)
    records_since = since if is_asked and not stale else 0.0
    with ExitStack() as stack:
        if not dry_run:
            stack.enter_context(writing(layout.store))
            generations.folder.mkdir(exist_ok=True)
            stack.enter_context(generations.rewriting())
        with in_use(generations.current), project.mirrored() as mirror:
            task, catalog = mirror.load()
            with Analysis(catalog) as analysis:
                expired = results.SupersededTrials(layout, analysis, records_since)
            traces = expired.traces()
            removals: list[Removal] = [
                files.catalogs(project, task.scope),
                files.indexes(layout, task),
                files.frozen_copies(layout, records_since),
                files.proposer_copies(layout, since),
                history.loose_objects(layout),
                machine.task_images(layout, since),
                *([machine.environments(since)] if shared else []),
                traces,
                expired.replies(),
                requests := _old_requests(project),
            ]
        last = [] if scheduled else [results.old_generations(generations)]
        if not dry_run:
            for removal in removals:
                removal.apply()
            if any(removal.freed.count for removal in (traces, requests, *last)):
                # `catalog.duckdb` is pointed at the current generation before the others go.
                project.analysis(register_edits=False).close()
                for removal in (files.catalogs(project, task.scope), *last):
                    removal.apply()
    kinds = [removal.freed for removal in (*removals, *last) if removal.freed.count]
    notes = [f"Traces, replies and releases stay, since other copies may need them. {stale}"] * bool(stale)
    return Pruned(tuple(sorted(kinds, key=lambda kind: -kind.bytes)), tuple(notes))


def _old_requests(project: Project) -> Removal:
    kind = "served requests"
    if (days := project.config.serve.retention_days) and (old := ExpiredRequests(project.layout, days)):
        return Removal(Freed(kind, old.requests, old.size()), old.remove)
    return Removal(Freed(kind, 0, 0), lambda: None)

"""Erases one person's traces from a workspace.

An erasure is first recorded, then applied. Applying it twice does no harm. So one that was killed, or that
came from another copy of the workspace, is finished by whoever writes next.
"""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from meta_harness.erasure.record import Erasure, mark_applied, unapplied
from meta_harness.store.files import read_index, write_text, writing
from meta_harness.store.generations import Generations
from meta_harness.store.layout import LOCK_WAIT_S, Layout, writer_lock

if TYPE_CHECKING:
    from meta_harness.erasure.request import Subject
    from meta_harness.evaluation.project import Project

__all__ = ["Erased", "erase", "finish", "mark_applied"]


@dataclass(frozen=True)
class Erased:
    """What was erased, or would be."""

    counts: dict[str, int]
    """By kind, such as `requests` or `cached replies`."""
    left: tuple[str, ...]
    """Each place that may still hold the person, with what to do about it."""
    notes: tuple[str, ...]
    """What follows for scores and releases."""


def erase(project: "Project", subject: "Subject", *, dry_run: bool = False) -> Erased:
    """Raises BusyError while another command writes, unless it is a `dry_run`. Servers need not stop."""
    from meta_harness.erasure.request import Request
    from meta_harness.release.handover import FLUSH_AFTER_S, is_served
    from meta_harness.store.repair import repair

    layout = project.layout
    # Opening the views registers edited files, and stores the present rows of the data.
    project.analysis().close()
    if dry_run:
        with Generations(layout.store).rewriting():
            request = Request(project, subject)
            return Erased(request.plan.count(), tuple(request.left()), tuple(request.notes()))
    with writer_lock(layout, LOCK_WAIT_S), _other_writers_locked_out(layout):
        if is_served(layout):
            time.sleep(1.5 * FLUSH_AFTER_S)
        repair(layout)
        request = Request(project, subject)
        left, notes, erasure = tuple(request.left()), tuple(request.notes()), request.erasure
        # Kept so that a killed erasure can be finished. The file is deleted once it is applied.
        write_text(
            layout.erasing, json.dumps(read_index(layout.erasing) | {erasure.id: sorted(subject.words)})
        )
        erasure.store(layout)
        counts = request.plan.apply()
        _applied(layout, [erasure, *filter(erasure.covers, request.earlier)])
        finish(layout, locked=True)
    # `catalog.duckdb` reads a generation that is gone.
    project.analysis().close()
    return Erased(counts, left, notes)


def finish(layout: Layout, *, locked: bool = False) -> bool:
    """Applies the erasures that this copy has not, and returns whether there were any.

    It then takes the writer's lock, unless the caller has it `locked`, and so may raise BusyError.
    """
    if not unapplied(layout):
        return False
    from meta_harness.erasure.person import PersonData
    from meta_harness.erasure.plan import Plan

    with ExitStack() as stack:
        if not locked:
            stack.enter_context(writer_lock(layout, LOCK_WAIT_S))
        stack.enter_context(_other_writers_locked_out(layout))
        for erasure in unapplied(layout):
            Plan(PersonData(layout, erasure, read_index(layout.erasing).get(erasure.id)), erasure).apply()
            _applied(layout, [erasure])
    return True


@contextmanager
def _other_writers_locked_out(layout: Layout) -> Iterator[None]:
    """Promotions, imports and compactions, none of which takes the writer's lock."""
    from filelock import FileLock

    with (
        writing(layout.store),
        FileLock(layout.promotion_lock, is_singleton=True),
        FileLock(layout.import_lock, is_singleton=True),
        Generations(layout.store).rewriting(),
    ):
        yield


def _applied(layout: Layout, erasures: list[Erasure]) -> None:
    waiting = {each.id for each in unapplied(layout)} - {each.id for each in erasures}
    if words := {key: each for key, each in read_index(layout.erasing).items() if key in waiting}:
        write_text(layout.erasing, json.dumps(words))
    else:
        layout.erasing.unlink(missing_ok=True)
    mark_applied(layout, erasures)

"""The files of a workspace that are made again when they are needed, or that nothing leads to any more."""

import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from meta_harness.analysis.scope import Scope
from meta_harness.errors import InputError
from meta_harness.evaluation.corpus import PAGES, CorpusService
from meta_harness.evaluation.project import Project
from meta_harness.evaluation.task import Task
from meta_harness.proposer.folder import FILES
from meta_harness.proposer.folder.cache import remove
from meta_harness.proposer.folder.documents import DOCUMENTS
from meta_harness.proposer.folder.imported import IMPORTED
from meta_harness.pruning.plan import Freed, Removal, discard, removal_of, size_of
from meta_harness.store.files import changed_before, read_index
from meta_harness.store.layout import Layout
from meta_harness.store.releases import LiveState

# How long after a promotion or rollback a server may still be answering with the release before.
_HANDOVER_S = 3600
_COPIES = ("candidates", "parquet", IMPORTED, FILES, DOCUMENTS)


def catalogs(project: Project, scope: Scope) -> Removal:
    """The views of earlier settings. The original of `catalog.duckdb` stays, to tell if that was edited."""
    scopes = project.layout.scopes
    names = project.catalog_path(scope).name, read_index(scopes / "current.json").get("catalog", "")
    kept = {name.partition(".")[0] for name in names}
    return removal_of(
        "catalogs", (p for p in scopes.glob("*.duckdb") if p.name.partition(".")[0] not in kept)
    )


def indexes(layout: Layout, task: Task) -> Removal:
    """Of documents and train rows, but for the present ones and the live release's."""
    folders, state = {path for path in layout.corpora.glob("*") if path.name != PAGES}, LiveState.read(layout)
    folders -= CorpusService.for_reading(task, layout.corpora).folders()
    if folders and state.live:
        try:
            served = Project(state.live.workspace_path(layout)).read_task()
            folders -= CorpusService.for_reading(served, layout.corpora).folders()
        except InputError:
            folders = set()
    return removal_of("search indexes", () if _is_switching(layout, state) else folders)


def frozen_copies(layout: Layout, since: float) -> Removal:
    """Of releases that were rolled back, or whose promotion failed."""

    def unneeded() -> list[Path]:
        state = LiveState.read(layout)
        kept = {name for release in state.stack for name in (release.frozen, release.release_id)}
        found = () if _is_switching(layout, state) else layout.frozen.glob("*")
        return [path for path in found if path.stem not in kept and changed_before(path, since)]

    def apply() -> None:
        # A promotion may take up a copy that is there, so it is looked for again under their lock.
        try:
            with FileLock(layout.promotion_lock, timeout=0):
                for path in set(unneeded()).intersection(paths):
                    discard(path)
        except Timeout:
            return

    paths = unneeded()
    return Removal(
        Freed("rolled-back releases", len(paths), size_of(paths)), apply if paths else lambda: None
    )


def proposer_copies(layout: Layout, since: float) -> Removal:
    """What a proposer was shown, if none has worked there since. Its notes and proposals stay."""
    homes = (layout.of_proposer(member) for member in layout.proposers())
    found = [paths for home in homes if (paths := list(_idle_copies(home, since)))]
    paths = [path for each in found for path in each]
    # Each is checked before it is shown again, so a part of one does no harm.
    freed = Freed("proposer's copies", len(found), size_of(paths))

    def apply() -> None:
        for path in paths:
            remove(path)

    return Removal(freed, apply)


def _idle_copies(home: Layout, since: float) -> Iterator[Path]:
    shown = home.shown_files.parent
    is_working = home.journal.exists() or any(home.view.glob("proposals/*"))
    if changed_before(shown / "cache.json", since) and not is_working and not home.view.is_symlink():
        copies = (*(home.view / name for name in _COPIES), home.shown_files, shown / "tables")
        yield from filter(Path.exists, copies)


def _is_switching(layout: Layout, state: LiveState) -> bool:
    is_recent = bool(state.event and time.time() - state.event["at"] / 1e6 < _HANDOVER_S)
    return is_recent and any(layout.servers.glob("*.lock"))

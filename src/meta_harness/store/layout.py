"""A workspace on disk: its paths, its format, its writer's lock, and reading it when it is read-only."""

import atexit
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.store.files import TEMPORARY_GLOB, write_text, writing
from meta_harness.store.generations import Generations

LOCK_WAIT_S = 2.0
"""How long a writer waits. A reader holds the lock for a moment when it registers an edited file."""
FORMAT_VERSION = 2
"""Format 2 adds `blobs/` and the table `trees`. Every file of format 1 is valid in it as it stands."""


@dataclass(frozen=True)
class Layout:
    """The paths of one workspace."""

    root: Path
    mirror: Path | None = None
    """A folder that takes what a reader writes, where the workspace is read-only."""

    @property
    def store(self) -> Path:
        return (self.mirror or self.root) / "store"

    @property
    def view(self) -> Path:
        return self.root / "view"

    @property
    def catalog(self) -> Path:
        return (self.mirror or self.root) / "catalog.duckdb"

    @property
    def scopes(self) -> Path:
        return self.store / "scopes"

    @property
    def corpora(self) -> Path:
        return self.store / "corpora"

    @property
    def environments(self) -> Path:
        return self.store / "environments"

    @property
    def history(self) -> Path:
        return self.store / "history.git"

    @property
    def blobs(self) -> Path:
        return self.store / "blobs"

    @property
    def frozen_files(self) -> Path:
        """In a release's copy of a workspace: the images and PDFs that its paths led to."""
        return self.store / "files.json"

    @property
    def journal(self) -> Path:
        return self.store / "iteration.json"

    @property
    def merge_due(self) -> Path:
        return self.store / "merge.json"

    def of_proposer(self, member: int) -> "Layout":
        """Where one of several proposers has its `view`, `journal` and `shown_files`. They count from 1."""
        return self if member == 1 else Layout(self.store / "proposers" / str(member))

    def proposers(self) -> list[int]:
        """The numbers of those that have ever had a folder."""
        return sorted(
            {1, *(int(path.name) for path in self.store.glob("proposers/*") if path.name.isdecimal())}
        )

    @property
    def shown_files(self) -> Path:
        """One copy of each candidate's file that the proposer's folder shows, by hard links."""
        return self.store / "shown" / "files"

    @property
    def ledger(self) -> Path:
        return self.store / "calls.sqlite"

    @property
    def batches(self) -> Path:
        """A file for each batch of calls that is open at a provider."""
        return self.store / "batches"

    @property
    def sources(self) -> Path:
        return self.store / "sources.json"

    @property
    def images(self) -> Path:
        return self.store / "images.json"

    @property
    def machine(self) -> Path:
        return self.store / "machine.json"

    @property
    def fetched_app(self) -> Path:
        """In a worker's temporary copy: the app, in place of `[app] root`."""
        return self.store / "app"

    @property
    def built_images(self) -> Path:
        """A file for each task's image that this workspace built. Its time is that of the last use."""
        return self.store / "built-images"

    @property
    def refused_tasks(self) -> Path:
        return self.store / "refused-tasks.json"

    @property
    def damaged(self) -> Path:
        return self.store / "damaged"

    @property
    def live(self) -> Path:
        return self.store / "live.json"

    @property
    def live_lock(self) -> Path:
        """Held for a switch of the live release."""
        return self.store / "live.lock"

    @property
    def promotion_lock(self) -> Path:
        return self.store / "promotion.lock"

    @property
    def frozen(self) -> Path:
        return self.store / "frozen"

    @property
    def servers(self) -> Path:
        return self.store / "servers"

    @property
    def import_lock(self) -> Path:
        return self.store / "import.lock"

    @property
    def erased(self) -> Path:
        """Which erasures this copy has applied. In a release's copy it only says that one has."""
        return self.store / "erased.json"

    @property
    def erasing(self) -> Path:
        """The words of an erasure, until it is applied."""
        return self.store / "erasing.json"

    @property
    def running(self) -> Path:
        """A locked file for each run. A mirror has none of its own."""
        return self.root / "store" / "running"

    @property
    def prefect(self) -> Path:
        return self.store / "prefect"

    @property
    def up_lock(self) -> Path:
        return self.prefect / "up.lock"

    @property
    def seen(self) -> Path:
        return self.store / "seen.json"

    @property
    def joined(self) -> Path:
        return self.store / "joined.json"

    @property
    def remote(self) -> Path:
        """What this copy remembers of its remote."""
        return self.store / "remote"

    @property
    def pull_plan(self) -> Path:
        return self.remote / "plan.json"

    @property
    def removed_blobs(self) -> Path:
        """An empty file under the SHA-256 of each that was removed here, until it has left the remote."""
        return self.remote / "removed"

    @property
    def conflicts(self) -> Path:
        return self.store / "conflicts"

    @property
    def outside(self) -> Path:
        """Pulled copies of files that the settings name outside the workspace."""
        return self.store / "outside"

    @property
    def lock(self) -> Path:
        return self.store / "writer.lock"

    def check_path(self) -> None:
        """Refuses a place from which the views could not be read."""
        if re.search(r"[\\\ud800-\udfff]", str(self.root)):
            raise InputError(
                f"DuckDB cannot read from {str(self.root)!r}. "
                "Move the workspace to a path that is UTF-8 and has no backslash."
            )

    def ensure(self) -> None:
        """Claims the folders on first use, and upgrades format 1. Refuses a format that is not known."""
        marker = self.store / "format.json"
        if not marker.exists():
            self._claim(marker)
        try:
            version = json.loads(marker.read_bytes())["version"]
        except (ValueError, KeyError, TypeError):
            version = None
        if version in (None, 1):
            # One rename is the whole upgrade. A table's first file is written before views read it.
            write_text(marker, json.dumps({"version": FORMAT_VERSION}))
        elif version != FORMAT_VERSION:
            raise InputError(
                f"This workspace has format {version}, and this release reads format {FORMAT_VERSION}. "
                "Upgrade meta-harness to open it."
            )

    def _claim(self, marker: Path) -> None:
        for folder in (self.store, self.view):
            taken = folder.is_file() or any(not entry.match(TEMPORARY_GLOB) for entry in folder.glob("*"))
            # Another command may have claimed the folders meanwhile.
            if taken and not marker.exists():
                raise InputError(
                    f"{folder} holds files that meta-harness did not write, and it needs that name. "
                    "Rename it, or move meta-harness.toml to a folder of its own."
                )
        with writing(self.store):
            self.store.mkdir(exist_ok=True)
        write_text(marker, json.dumps({"version": FORMAT_VERSION}))


class BusyError(MetaHarnessError):
    """Another command is writing to the workspace."""


@contextmanager
def writer_lock(layout: Layout, wait_s: float = 0) -> Iterator[None]:
    """The lock of a workspace's only writer, which the system releases when its holder dies.

    Raises BusyError if another still holds it after `wait_s`.
    """
    from filelock import FileLock, Timeout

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
        if layout.pull_plan.exists():
            from meta_harness.store.remote.state import finish_killed_pull

            finish_killed_pull(layout)
        yield


def for_reading(layout: Layout) -> Layout:
    """The layout itself if it is writable; else a mirror, which takes views, edits and repairs."""
    folders = (layout.root, layout.store)
    if layout.mirror or all(os.access(folder, os.W_OK) for folder in folders if folder.exists()):
        return layout
    tables = Generations(layout.store).current
    # Files are only added to a table. These are replaced, or could take a name that the mirror has used.
    replaced = [layout.joined, layout.sources, layout.images, tables / "candidates"]
    state = tuple(path.stat().st_mtime_ns for path in replaced if path.exists())
    return mirror_of(layout, *_mirror_folder(tables, state))


def mirror_of(layout: Layout, folder: Path, linked: set[Path]) -> Layout:
    """Fills `folder` with links to all that is stored by now, but for the files in `linked`."""
    mirror, tables = Layout(layout.root, folder), Generations(layout.store).current
    files = [*layout.store.glob("*.json"), *layout.store.glob("calls.sqlite"), *tables.glob("*/*")]
    if not mirror.history.exists():
        files += filter(Path.is_file, layout.history.rglob("*"))
        for name in ("objects/pack", "refs/heads") if layout.history.exists() else ():
            (mirror.history / name).mkdir(parents=True, exist_ok=True)
    # Each is linked once, so that one which was set aside stays so.
    for file in set(files) - linked:
        link = mirror.store / file.relative_to(layout.store)
        link.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(file)
        linked.add(file)
    return mirror


@cache
def _mirror_folder(_tables: Path, _state: tuple[int, ...]) -> tuple[Path, set[Path]]:
    folder = tempfile.mkdtemp(prefix="meta-harness-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder).resolve(), set()

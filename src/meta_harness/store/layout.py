"""Where a workspace keeps things, and the version of that format."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from meta_harness.errors import InputError
from meta_harness.store.files import TEMPORARY_GLOB, write_text, writing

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
    def history(self) -> Path:
        return self.store / "history.git"

    @property
    def blobs(self) -> Path:
        return self.store / "blobs"

    @property
    def journal(self) -> Path:
        return self.store / "iteration.json"

    @property
    def shown_files(self) -> Path:
        """One copy of each candidate's file that the proposer's folder shows, by hard links."""
        return self.store / "shown" / "files"

    @property
    def ledger(self) -> Path:
        return self.store / "calls.sqlite"

    @property
    def sources(self) -> Path:
        return self.store / "sources.json"

    @property
    def images(self) -> Path:
        return self.store / "images.json"

    @property
    def damaged(self) -> Path:
        return self.store / "damaged"

    @property
    def live(self) -> Path:
        return self.store / "live.json"

    @property
    def frozen(self) -> Path:
        return self.store / "frozen"

    @property
    def servers(self) -> Path:
        return self.store / "servers"

    @property
    def prefect(self) -> Path:
        return self.store / "prefect"

    @property
    def up_lock(self) -> Path:
        return self.prefect / "up.lock"

    @property
    def joined(self) -> Path:
        return self.store / "joined.json"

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

"""Content that is stored once, under its SHA-256: `store/blobs/AB/CDEF…`. A blob never changes."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from meta_harness.errors import MetaHarnessError
from meta_harness.records import Tree
from meta_harness.store.files import staging, sync, writing
from meta_harness.store.layout import Layout


class Blobs:
    """Usable from any thread or process, with no lock. Store a blob before the row that names it."""

    def __init__(self, layout: Layout) -> None:
        self._own, self._removed = layout.blobs, layout.removed_blobs
        self._original = Layout(layout.root).blobs

    def path(self, sha256: str) -> Path:
        """Where the blob is, or would be written. The mirror of a read-only workspace has only new ones."""
        own, original = (Path(folder, sha256[:2], sha256[2:]) for folder in (self._own, self._original))
        return original if own != original and not own.exists() and original.exists() else own

    def __contains__(self, sha256: str) -> bool:
        return self.path(sha256).exists()

    def put(self, data: bytes) -> str:
        """Returns its SHA-256."""
        sha256 = hashlib.sha256(data).hexdigest()
        if not (path := self.path(sha256)).exists():
            # Staged in the top folder, where `Store.sweep` finds what a killed process left.
            with writing(path), staging(self._own) as temporary:
                path.parent.mkdir(parents=True, exist_ok=True)
                temporary.write_bytes(data)
                sync(temporary)
                temporary.replace(path)
        return sha256

    def put_files(self, tree: Tree, paths: Iterable[str]) -> None:
        """Reads only those of these files that are not stored yet."""
        for path in paths:
            if path in tree.files and tree.files[path].sha256 not in self:
                self.put(tree.read(path))

    def remove(self, path: Path) -> None:
        """For good: a pull brings back a blob that is merely missing."""
        if self._removed.parent.exists():
            self._removed.mkdir(exist_ok=True)
            (self._removed / (path.parent.name + path.name)).touch()
        path.unlink(missing_ok=True)

    def damaged(self) -> Iterator[Path]:
        """Reads every blob, and yields those whose content no longer has their digest."""
        for path in self._own.glob("??/*"):
            if hashlib.sha256(path.read_bytes()).hexdigest() != path.parent.name + path.name:
                yield path

    def get(self, sha256: str) -> bytes:
        """Raises MetaHarnessError if the blob is missing or damaged."""
        path = self.path(sha256)
        try:
            data = path.read_bytes()
        except OSError as error:
            problem = f"cannot be read: {error.strerror}"
        else:
            if hashlib.sha256(data).hexdigest() == sha256:
                return data
            problem = "is damaged"
        raise MetaHarnessError(f"{path} {problem}. `meta-harness doctor` finds and repairs damaged files.")

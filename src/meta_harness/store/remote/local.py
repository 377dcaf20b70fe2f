"""The workspace's side: which files travel, and what they hold."""

import os
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import orjson

from meta_harness.store.files import atomic, read_index
from meta_harness.store.generations import Generations
from meta_harness.store.layout import Layout
from meta_harness.store.remote import paths
from meta_harness.store.remote.manifest import Content
from meta_harness.store.remote.transfer import Source, sha256_of
from meta_harness.store.schema import SCHEMAS
from meta_harness.store.tables import EMPTY

# A file that changed this lately could change again and keep its times.
_SETTLED_NS = 2_000_000_000


@dataclass(frozen=True)
class Listing:
    """The user's files and empty folders, by their paths in a manifest."""

    files: Mapping[str, Path] = field(default_factory=dict)
    is_whole: bool = True
    """If not, what the remote has stays there too."""
    notes: tuple[str, ...] = ()
    problem: str | None = None
    """Why the files could not be listed."""


@dataclass(frozen=True)
class UserFiles:
    """What the store cannot know by itself."""

    listing: Callable[[], Listing] = Listing
    is_private: Callable[[str], bool] = lambda _path: False
    """By its path in a release's copy."""
    checked: Callable[[str, Path], Path] = lambda _path, file: file
    """What to send for a file of the user's or of a release. Raises InputError if it holds a secret."""
    original: Callable[[str], Path | None] = lambda _path: None
    """This machine's own file, if it has one, for a path outside the workspace."""
    merge_settings: Callable[[bytes, bytes, bytes], bytes | None] = lambda _base, _mine, _theirs: None
    apply_erasures: Callable[[], object] = lambda: None
    """Called after each merge, and so before anything is sent."""


class Hasher:
    """Reads a file only if it has changed since it was last read."""

    def __init__(self, layout: Layout) -> None:
        self._file = layout.remote / "hashes.json"
        self._known = read_index(self._file)
        self._used: dict[str, list[object]] = {}

    def content(self, path: str, file: Path) -> Content | None:
        try:
            status = file.stat()
            if not stat.S_ISREG(status.st_mode):
                return None
            stamp, known = _stamp(path, status), self._known.get(path)
            sha256 = known[1] if isinstance(known, list) and known[:1] == [stamp] else sha256_of(file)
        except (FileNotFoundError, NotADirectoryError):
            return None
        self.note(path, status, sha256)
        is_users = path.startswith((paths.FILES, paths.OUTSIDE, paths.FROZEN))
        return Content(sha256, is_users and bool(status.st_mode & stat.S_IXUSR))

    def note(self, path: str, status: os.stat_result, sha256: str) -> None:
        if _never_changes(path) or time.time_ns() - status.st_ctime_ns > _SETTLED_NS:
            self._known[path] = self._used[path] = [_stamp(path, status), sha256]

    def save(self) -> None:
        data = orjson.dumps(self._used, option=orjson.OPT_SORT_KEYS)
        if self._used and not (self._file.exists() and self._file.read_bytes() == data):
            with atomic(self._file) as temporary:
                temporary.write_bytes(data)


def _never_changes(path: str) -> bool:
    return path.startswith((paths.TABLES, paths.ROWS)) or paths.is_immutable(path)


def _stamp(path: str, status: os.stat_result) -> str:
    # Each new generation links a table's files, which changes their ctime.
    changed = 0 if _never_changes(path) else status.st_ctime_ns
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {changed}"


def scan_store(layout: Layout, part: paths.Part, hasher: Hasher, user: UserFiles) -> dict[str, Source]:
    """The tables at one moment, and then all that their rows name. Needs `Generations.rewriting`."""
    generations = Generations(layout.store)
    with generations.locked():
        current = generations.current
        files = {
            f"{paths.TABLES}{table}/{name}": current / table / name
            for table in SCHEMAS
            for name in os.listdir(current / table)
            if name != f"{EMPTY}.parquet"
        }
    for pattern in paths.STORE_PATTERNS:
        for file in layout.store.glob(pattern):
            files[paths.STORE + str(file).removeprefix(f"{layout.store}/")] = file
    files |= {path: file for path, file in _frozen(layout) if not user.is_private(path)}
    found = {}
    for path, file in files.items():
        if not (part.has(path) and paths.travels(path) and (content := hasher.content(path, file))):
            continue
        # A damaged blob counts as lost, and a pull brings it back.
        if not path.startswith(paths.BLOBS) or content.sha256 == file.parent.name + file.name:
            found[path] = Source(content, file)
    return found


def _frozen(layout: Layout) -> Iterator[tuple[str, Path]]:
    """Without what was built in a copy after it was made."""
    for folder, folders, names in os.walk(layout.frozen):
        relative = Path(folder).relative_to(layout.store)
        if relative.parts[2:] == (layout.store.name,):
            folders[:] = {*folders} & {layout.outside.name}
        with suppress(ValueError):
            folders.remove("__pycache__")
        for name in names:
            if not name.endswith((".tmp", ".duckdb.wal")) and name != layout.catalog.name:
                yield f"{paths.STORE}{relative}/{name}", Path(folder, name)

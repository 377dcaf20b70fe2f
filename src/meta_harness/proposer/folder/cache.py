"""The cache of rendered files: each is rewritten only if its inputs changed, or someone else changed it.

No proposer runs during a render, so `lstat` finds any link or special file that one left behind.
"""

import hashlib
import json
import os
import secrets
import shutil
import stat
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cached_property, partial
from operator import attrgetter
from pathlib import Path

from meta_harness.records import HARNESS_FILE, Tree, digest, folders_of
from meta_harness.store.files import read_index, write_text
from meta_harness.store.generations import link

_MARKS = (attrgetter("st_ino"), attrgetter("st_ctime_ns"), attrgetter("st_size"))


def remove(path: Path) -> None:
    """Removes anything, following no link, whatever its permissions or depth."""
    if not os.path.lexists(path):
        return
    if not stat.S_ISDIR(path.lstat().st_mode):
        path.unlink()
        return
    path.chmod(0o700)
    pending = [path]
    while pending:
        folder = pending.pop()
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                # Moved up first: folders can be nested deeper than the longest path that the system allows.
                os.chmod(entry, 0o700)
                pending.append(Path(entry).rename(path / secrets.token_hex(8)))
            else:
                os.unlink(entry)
        if folder != path:
            folder.rmdir()
    path.rmdir()


def make_folder(path: Path, only: Collection[str] | None = None) -> None:
    """Makes `path` a real, usable folder, holding no names but `only` if that is given."""
    if path.is_symlink() or not path.is_dir():
        remove(path)
        path.mkdir()
    elif (mode := path.stat().st_mode) & 0o700 != 0o700:
        path.chmod(stat.S_IMODE(mode) | 0o700)
    if only is not None:
        for name in set(os.listdir(path)).difference(only):
            remove(path / name)


def _fingerprint(path: Path) -> tuple[str, int]:
    """A summary of a file's or a flat folder's metadata, and its size in bytes.

    Every write changes `ctime`, and unlike `mtime` a process cannot set it back. So a sum of them shows a
    change to any file, and the folder's own shows one to the names.
    """
    try:
        found = [own := os.lstat(path)]
        if stat.S_ISDIR(own.st_mode):
            # By descriptor, so that the system does not follow the whole path again for each file.
            descriptor = os.open(path, os.O_RDONLY)
            try:
                found += [os.lstat(name, dir_fd=descriptor) for name in os.listdir(descriptor)]
            finally:
                os.close(descriptor)
    except OSError:
        return "", 0
    inodes, times, size = (sum(map(field, found)) for field in _MARKS)
    return f"{inodes:x} {times:x} {size:x}", size


def measure_folders(names: Collection[str], path: Path) -> tuple[str, int]:
    """As `_fingerprint`, for a folder whose files have these relative paths."""
    found = [_fingerprint(path / each) for each in ["", *sorted(folders_of(names))]]
    return digest(found), sum(size for _, size in found)


class FileCache:
    """For each path, a key for the inputs that it was written from, and its fingerprint just afterwards.

    `index` must be out of the proposer's reach. A file that a crash cut short has no entry there, and so is
    written again.
    """

    def __init__(self, index: Path) -> None:
        self._index = index
        self._saved: dict[str, list[str]] = read_index(index)
        self._entries: dict[str, list[str]] = {}
        self.sizes: dict[Path, int] = {}
        """In bytes, for each path that was recorded."""

    def is_current(self, path: Path, key: str) -> bool:
        self.record(path, key)
        return self._saved.get(str(path)) == self._entries[str(path)]

    def record(self, path: Path, key: str) -> None:
        """Notes that `path`, as it is now, was written from the inputs that `key` stands for."""
        fingerprint, self.sizes[path] = _fingerprint(path)
        self._entries[str(path)] = [key, fingerprint]

    def ensure(
        self,
        path: Path,
        key: str,
        write: Callable[[Path], object],
        measure: Callable[[Path], tuple[str, int]] = _fingerprint,
    ) -> int:
        """Unless `path` is current, removes it and has `write` create it. Returns its size in bytes."""
        fingerprint, size = measure(path)
        if self._saved.get(str(path)) != [key, fingerprint]:
            remove(path)
            write(path)
            fingerprint, size = measure(path)
        self._entries[str(path)] = [key, fingerprint]
        return size

    def text(self, path: Path, text: str) -> None:
        data = text.encode()
        self.ensure(path, hashlib.sha256(data).hexdigest()[:16], lambda target: target.write_bytes(data))

    def copy(self, source: Path, path: Path) -> None:
        """`source` is a file that this render has already brought up to date."""
        self.ensure(path, self._entries[str(source)][0], partial(shutil.copyfile, source))

    def changed(self, name: str, key: str) -> bool:
        """Whether the last render gave another key for `name`."""
        self._entries[name] = [key]
        return self._saved.get(name) != [key]

    def save(self) -> None:
        """Call it once the render is complete. Entries that the render did not use are dropped."""
        if self._entries != self._saved:
            write_text(self._index, json.dumps(self._entries))


_COPIES_KEY = "copies"


class LinkedFiles:
    """Shows candidates' files as hard links to one copy of each, in the folder `copies`.

    So a render writes only new content, and checks each distinct file and each folder once: a write through
    any link shows in the copy's fingerprint, and any other change in that of a folder. Blobs are not linked,
    since the proposer can write to what it is shown.
    `prefix` is the folder that an app's files go in, and is empty for a harness.
    """

    def __init__(self, cache: FileCache, copies: Path, prefix: str) -> None:
        self._cache, self._copies, self._prefix = cache, copies, prefix

    def show(self, tree: Tree, version: str, folder: Path) -> list[str]:
        """Brings all but a harness's harness.py up to date in `folder`, and returns the names there."""
        groups: dict[str, list[str]] = defaultdict(list)
        prefix = self._prefix
        for path in tree.files:
            if prefix + path != HARNESS_FILE:
                groups[(prefix + path).partition("/")[0]].append(path)
        for name, paths in groups.items():
            folders = sorted(folders_of(prefix + path for path in paths))
            write = partial(self._link, tree, paths, folder, folders)
            self._cache.ensure(folder / name, f"{version} {self._id}", write, partial(_shape, folders))
        return list(groups)

    def finish(self) -> None:
        """Records the copies as they are now, since making or removing a link changes their fingerprint."""
        if "_id" in vars(self):
            self._cache.record(self._copies, _COPIES_KEY)

    @cached_property
    def _id(self) -> str:
        """Changes when the copies are made anew, after which every link to the old ones is out of date."""
        if not self._cache.is_current(self._copies, _COPIES_KEY):
            remove(self._copies)
            self._copies.mkdir()
            (self._copies / "id").write_text(secrets.token_hex(8))
        return (self._copies / "id").read_text()

    def _link(self, tree: Tree, paths: list[str], folder: Path, folders: list[str], _: Path) -> None:
        for name in folders:
            (folder / name).mkdir()
        for path in paths:
            file = tree.files[path]
            copy = self._copies / (file.sha256 + "x" * file.executable)
            if not copy.exists():
                copy.write_bytes(tree.read(path))
                if file.executable:
                    copy.chmod(0o755)
            link(copy, folder / (self._prefix + path))


def _shape(folders: list[str], path: Path) -> tuple[str, int]:
    """A fingerprint of which files lie at `path`, but not of their content. `folders` are all that it has."""
    try:
        found = [os.lstat(f"{path.parent}/{name}") for name in folders]
        return digest(str(path.lstat().st_ino), [f"{each.st_ino} {each.st_ctime_ns}" for each in found]), 0
    except OSError:
        return "", 0

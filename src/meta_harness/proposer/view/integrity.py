"""Keeps the files of a folder that someone else can write as they should be, rewriting only what must be.

No confined proposer runs meanwhile, so whatever it planted is found by `lstat` and removed before use.
"""

import hashlib
import json
import os
import secrets
import stat
from collections.abc import Callable, Collection
from pathlib import Path

from meta_harness.store.files import write_text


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
                # Moved to the top, since a nest can be deeper than any path may be long.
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
    """A digest that any change to a file, or to a flat folder, alters; and their size.

    It rests on the time of the last change of status, which a process cannot set.
    """
    try:
        found = [("", path.lstat())]
        if stat.S_ISDIR(found[0][1].st_mode):
            found += [(entry.name, entry.stat(follow_symlinks=False)) for entry in os.scandir(path)]
    except OSError:
        return "", 0
    marks = sorted((name, each.st_ino, each.st_size, each.st_ctime_ns) for name, each in found)
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:16], sum(mark[2] for mark in marks)


class Seals:
    """What each path was last written from, and how it looked then. Kept out of the proposer's reach.

    A write that a crash cut short leaves a path that matches no seal, so it is written again.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        self._old: dict[str, list[str]] = json.loads(file.read_bytes()) if file.exists() else {}
        self._new: dict[str, list[str]] = {}

    def ensure(self, path: Path, key: str, write: Callable[[Path], object]) -> int:
        """Calls `write` on a free path, unless it is untouched since `key` was written. Returns its bytes."""
        fingerprint, size = _fingerprint(path)
        if self._old.get(str(path)) != [key, fingerprint]:
            remove(path)
            write(path)
            fingerprint, size = _fingerprint(path)
        self._new[str(path)] = [key, fingerprint]
        return size

    def text(self, path: Path, text: str) -> None:
        data = text.encode()
        self.ensure(path, hashlib.sha256(data).hexdigest()[:16], lambda free: free.write_bytes(data))

    def changed(self, topic: str, key: str) -> bool:
        """Whether `key` differs from the one given for this topic last time."""
        self._new[topic] = [key]
        return self._old.get(topic) != [key]

    def save(self) -> None:
        if self._new != self._old:
            write_text(self._file, json.dumps(self._new))

"""Files that appear whole or not at all, and what other processes can tell from them."""

import errno
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from meta_harness.errors import InputError, MetaHarnessError

# Exact, since it is also matched against the user's own folder.
TEMPORARY_GLOB = f".{'[0-9a-f]' * 16}.tmp"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write under `path` into a message."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise MetaHarnessError(
                f"The disk is full, so {path} could not be written. All that was stored is intact: "
                "free some space and run the command again."
            ) from error
        raise MetaHarnessError(f"Could not write {path}: {error.strerror or error}.") from error


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yields a temporary name, and removes any file that still has it afterwards."""
    temporary = folder / f".{secrets.token_hex(8)}.tmp"
    try:
        yield temporary
    finally:
        with suppress(OSError):
            temporary.unlink()


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic(path: Path, *, replace: bool = True) -> Iterator[Path]:
    """Yields a temporary name, and on success syncs that file and renames it to `path`."""
    with staging(path.parent) as temporary, writing(path):
        yield temporary
        sync(temporary)
        if replace or not path.exists():
            temporary.replace(path)


def require_new(path: Path) -> None:
    """For a path that the user has named as an output."""
    if os.path.lexists(path):
        raise InputError(f"{path} exists already, and is never overwritten. Choose another name.")


@contextmanager
def new_output(path: Path) -> Iterator[Path]:
    """Yields a temporary name for a file or a folder, which becomes the new `path` if the block ends well."""
    import tempfile

    require_new(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export-") as scratch:
            yield (draft := Path(scratch, "export"))
            draft.rename(path)


def read_index(path: Path) -> dict[str, Any]:
    """A small JSON object that a later command writes again: empty if it is absent or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def changed_before(path: Path, time_s: float) -> bool:
    """False if it is gone."""
    try:
        return path.lstat().st_mtime <= time_s
    except FileNotFoundError:
        return False


def is_locked(path: Path) -> bool:
    """Whether a live process holds this lock file. The system frees the lock of one that was killed."""
    from filelock import FileLock, Timeout

    try:
        with FileLock(path, timeout=0):
            return False
    except Timeout:
        return True
